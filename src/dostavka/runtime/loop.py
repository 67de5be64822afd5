"""A thread that repeats steps until it is stopped, and outlasts their errors."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from dostavka.backoff import Backoff
from dostavka.errors import summary

log = logging.getLogger("dostavka")


class Step:
    """One duty of a loop. `function` returns the seconds until its next turn, or None if it has ended."""

    def __init__(self, name: str, function: Callable[[], float | None]) -> None:
        self.name = name
        self.backoff = Backoff(name)
        self.wake_loop: Callable[[], object] = lambda: None
        self._function = function
        self._is_woken = False
        self._due_at = 0.0
        self._has_failed = False

    def set(self) -> None:
        """From any thread, cut its wait short. After an error it waits all the same."""
        self._is_woken = True
        self.wake_loop()

    @property
    def due_at(self) -> float:
        return 0.0 if self._is_woken and not self._has_failed else self._due_at

    def take_turn(self, is_stopping: Callable[[], bool]) -> None:
        self._is_woken = False  # before the step, so that a wake-up during it is not missed
        try:
            wait = self._function()
        except Exception as error:
            wait, self._has_failed = 0.0 if is_stopping() else self.backoff.failed(error), True
        else:
            self._has_failed = False
            self.backoff.worked()
        self._due_at = math.inf if wait is None else time.monotonic() + wait


class Loop(threading.Thread):
    """Several steps may share one loop, and with it one connection."""

    def __init__(
        self,
        name: str,
        steps: Sequence[Step],
        finally_: Sequence[Callable[[], object]] = (),
        wake_event: threading.Event | None = None,
    ) -> None:
        """A `wake_event` wakes all the steps."""
        super().__init__(name=name, daemon=True)
        self.steps = steps
        self._wakes_all = wake_event is not None
        self._wake_event = wake_event or threading.Event()
        self._finally = finally_
        self._is_stopping = False
        for step in steps:
            step.wake_loop = self._wake_event.set

    def stop(self) -> None:
        self._is_stopping = True
        self._wake_event.set()

    def run(self) -> None:
        while True:
            if self._wakes_all and self._wake_event.is_set():
                for step in self.steps:
                    step.set()
            self._wake_event.clear()
            for step in self.steps:
                if not self._is_stopping and step.due_at <= time.monotonic():
                    step.take_turn(lambda: self._is_stopping)
            due_at = min(step.due_at for step in self.steps)
            if self._is_stopping or due_at == math.inf:
                break
            self._wake_event.wait(max(0.0, due_at - time.monotonic()))
        for close in self._finally:
            try:
                close()
            except Exception as error:
                log.debug("%s: while stopping: %s", self.name, summary(error))
