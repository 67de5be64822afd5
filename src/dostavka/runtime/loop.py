"""A thread that repeats steps until it is stopped, and outlasts their errors."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from dostavka.errors import DostavkaError, summary

log = logging.getLogger("dostavka")

_LONGEST_PAUSE = 2.0
_REMIND = 60.0


class Step:
    """One duty of a loop. `function` returns the seconds until its next turn, or None if it has ended."""

    def __init__(self, name: str, function: Callable[[], float | None]) -> None:
        self.name = name
        self.problem: str | None = None
        self.wake_loop: Callable[[], object] = lambda: None
        self._function = function
        self._is_woken = False
        self._due_at = 0.0
        self._pause = 0.0
        self._logged_at = 0.0

    def set(self) -> None:
        """From any thread, cut its wait short. After an error it waits all the same."""
        self._is_woken = True
        self.wake_loop()

    @property
    def due_at(self) -> float:
        return 0.0 if self._is_woken and not self._pause else self._due_at

    def take_turn(self, is_stopping: Callable[[], bool]) -> None:
        self._is_woken = False  # before the step, so that a wake-up during it is not missed
        try:
            wait = self._function()
        except Exception as error:
            if not is_stopping():
                self._failed(error)
            wait = self._pause = min(max(self._pause * 2, 0.05), _LONGEST_PAUSE)
        else:
            if self.problem is not None:
                log.info("%s: working again", self.name)
            self.problem, self._pause = None, 0.0
        self._due_at = math.inf if wait is None else time.monotonic() + wait

    def _failed(self, error: Exception) -> None:
        known, self.problem = self.problem, summary(error)
        if known is None or time.monotonic() - self._logged_at > _REMIND:
            self._logged_at = time.monotonic()
            log.warning(
                "%s: %s (retrying)", self.name, self.problem, exc_info=not isinstance(error, DostavkaError)
            )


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
