"""Lets a message that may have killed its process run with no other handler, so that blame is certain."""

import threading
import time

from dostavka import forks

_ASKS_AGAIN_WITHIN = 1.0
"""A message that waits to run alone keeps asking. One that has stopped asking has gone elsewhere."""


class ExclusiveLock:
    """Most jobs share it. It never blocks, since an event loop may be the caller."""

    def __init__(self) -> None:
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._is_exclusive = False
        self._wanted_until = 0.0

    def try_acquire(self, alone: bool) -> bool:
        with self._lock:
            if alone and self._holders:
                self._wanted_until = time.monotonic() + _ASKS_AGAIN_WITHIN
                return False
            if alone:
                self._is_exclusive, self._wanted_until = True, 0.0
            elif self._is_exclusive or (self._wanted_until and time.monotonic() < self._wanted_until):
                return False
            self._holders += 1
            return True

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            self._is_exclusive = False


PROCESS_LOCK = ExclusiveLock()
"""One for the process, since a crash takes every subscription and service in it."""
