"""A thread that repeats one step until it is stopped, and outlasts the step's errors."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from dostavka.errors import DostavkaError, summary

log = logging.getLogger("dostavka")

_LONGEST_PAUSE = 2.0
_REMIND = 60.0


class Loop(threading.Thread):
    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        finally_: Sequence[Callable[[], object]] = (),
        bell: threading.Event | None = None,
    ) -> None:
        """`step` returns the seconds to wait, which `bell` cuts short, or None to end the loop."""
        super().__init__(name=name, daemon=True)
        self.bell = bell or threading.Event()
        self.problem: str | None = None
        self._step = step
        self._finally = finally_
        self._stopping = threading.Event()
        self._logged_at = 0.0

    def stop(self) -> None:
        self._stopping.set()
        self.bell.set()

    def run(self) -> None:
        pause = 0.0
        while True:
            self.bell.clear()  # before the step, so that a ring during it is not missed
            if self._stopping.is_set():
                break
            try:
                wait = self._step()
            except Exception as error:
                if not self._stopping.is_set():
                    self._failed(error)
                pause = min(max(pause * 2, 0.05), _LONGEST_PAUSE)
                self._stopping.wait(pause)
                continue
            if self.problem is not None:
                log.info("%s: working again", self.name)
            self.problem, pause = None, 0.0
            if wait is None:
                break
            if wait > 0:
                self.bell.wait(wait)
        for close in self._finally:
            try:
                close()
            except Exception as error:
                log.debug("%s: while stopping: %s", self.name, summary(error))

    def _failed(self, error: Exception) -> None:
        known, self.problem = self.problem, summary(error)
        if known is None or time.monotonic() - self._logged_at > _REMIND:
            self._logged_at = time.monotonic()
            log.warning(
                "%s: %s (retrying)", self.name, self.problem, exc_info=not isinstance(error, DostavkaError)
            )
