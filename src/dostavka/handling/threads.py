"""How many threads a process's handlers can use.

One thread keeps the interpreter busy unless jobs wait. So there is one more for each job that fits into
another's wait. But a wait may be for the interpreter or a core, and more threads would only lengthen
that. So only the waits that contention cannot explain are counted.
"""

import time
from collections import deque
from typing import NamedTuple

from dostavka.handling.scheduler import Job

_FEWEST = 4
_SAMPLE = 32
_REMEMBERED = 256
"""Many, so that the shortest wait among them comes from a moment without contention."""
_SURELY_WAITING = 0.005
_BLOCKED_AFTER = 0.1
_ESTIMATE_LASTS = 0.1
"""Making an estimate takes as long as a quick handler, so a settled one is kept for this many seconds."""


class _Timing(NamedTuple):
    handler: object
    computing: float
    waiting: float
    calling_out: float
    """The part of a long wait that came before any use of the database."""


class UsefulThreads:
    def __init__(self) -> None:
        self.wanted = 1
        self._for_waits = 1
        self._blocked = 0
        self._timings: deque[_Timing] = deque(maxlen=_REMEMBERED)
        self._noted = 0
        self._estimate_lasts_until = 0.0

    def note(self, job: Job, computing: float) -> None:
        transaction, now = job.transaction, time.monotonic()
        if job.is_throttled:
            return
        if transaction is None or transaction.has_new_connection:
            return  # a new connection is slow at first, and more threads would only open more of them
        waiting = now - job.started_at - transaction.waited - computing
        calling_out = (transaction.first_used_at or now) - job.started_at - computing - _SURELY_WAITING
        self._timings.append(_Timing(job.handler, computing, max(0.0, waiting), max(0.0, calling_out)))
        self._noted += 1
        has_news = self._noted % _SAMPLE == 0 or waiting > _SURELY_WAITING
        if has_news and now >= self._estimate_lasts_until:
            self._estimate(self._timings.copy())

    def _estimate(self, timings: deque[_Timing]) -> None:
        shortest: dict[object, float] = {}
        for timing in timings:
            shortest[timing.handler] = min(timing.waiting, shortest.get(timing.handler, timing.waiting))
        if len(timings) < _FEWEST:
            shortest.clear()
        waiting = sum(max(shortest.get(timing.handler, 0.0), timing.calling_out) for timing in timings)
        computing = sum(max(timing.computing, 1e-4) for timing in timings)
        useful = 1 + round(waiting / computing)
        self._for_waits = min(useful, 2 * self._for_waits)
        self.wanted = self._for_waits + 2 * self._blocked
        is_settled = self._for_waits == useful and len(timings) >= _SAMPLE
        self._estimate_lasts_until = time.monotonic() + _ESTIMATE_LASTS if is_settled else 0.0

    def count_blocked(self, running: list[Job]) -> None:
        """A job that has been running for long is waiting for something, and may never end to say so."""
        long_ago = time.monotonic() - _BLOCKED_AFTER
        self._blocked = sum(job.started_at < long_ago and not job.waits_for_library for job in running)
        self.wanted = self._for_waits + 2 * self._blocked  # twice, so that many are soon reached
