"""Lets commits skip the wait for the disk while a backlog drains, and makes them durable soon afterwards.

A message's inbox row is durable before its handler runs. So if the server crashes and loses such a
commit, it loses the effect and the receipt together, and the message runs again. A commit that anything
would act on, such as one that publishes or has hooks, always waits.
"""

import threading
import time

from dostavka.store.database import LibraryConnection
from dostavka.store.sql import Sql

LONGEST_WAIT = 0.05
_FLUSH_ALL_EVERY = 60.0
"""A commit whose connection was lost may land after the flush that was meant for it."""


class Flusher:
    """Workers report to it from any thread. One thread steps it."""

    def __init__(self, process: str, connection: LibraryConnection) -> None:
        self.wake_event = threading.Event()
        self._process = process
        self._connection = connection
        self._lock = threading.Lock()
        # Counts of lazy commits.
        self._begun = self._ended = self._flushed = 0
        self._flush_at: float | None = None
        self._seqs: list[int] = []
        """The messages of the commits that have ended and are not flushed."""
        self._flush_all_at = 0.0

    def begin_lazy_commit(self, group: int) -> bool:
        """False if this commit must wait for the disk, because it is the last of `group` since the last wait."""
        with self._lock:
            if self._begun - self._flushed >= group - 1:
                return False
            self._begun += 1
            return True

    def end_lazy_commit(self, group: int, seq: int) -> None:
        with self._lock:
            self._ended += 1
            self._seqs.append(seq)
            # Early enough that the flush is over before any worker has to wait.
            if self._ended - self._flushed >= 2 * group // 3:
                self._flush_by(0.0)
            elif self._flush_at is None:
                self._flush_by(time.monotonic() + LONGEST_WAIT)

    def hurry(self) -> None:
        """The backlog has run dry."""
        with self._lock:
            if self._ended > self._flushed:
                self._flush_by(0.0)

    def _flush_by(self, moment: float) -> None:
        if self._flush_at is None or moment < self._flush_at:
            self._flush_at = moment
            self.wake_event.set()

    def step(self) -> float:
        if self._flush_at is None:
            return 60
        if (left := self._flush_at - time.monotonic()) > 0:
            return left
        self.flush()
        return 0

    def flush(self) -> None:
        with self._lock:
            started, ended, seqs = time.monotonic(), self._ended, self._seqs.copy()
        if seqs:
            self._connection.run(self._flush, min(seqs))
        with self._lock:
            del self._seqs[: len(seqs)]
            self._flushed = ended
            self._flush_at = started + LONGEST_WAIT if self._ended > ended else None

    def _flush(self, sql: Sql, lowest_seq: int) -> None:
        sql.dialect.claiming(sql)
        if time.monotonic() < self._flush_all_at:
            # The notes of earlier flushes are deleted, but an open transaction keeps them in a search's way.
            sql.dialect.flush(sql, self._process, lowest_seq)
        else:
            sql.dialect.flush(sql, self._process)
            self._flush_all_at = time.monotonic() + _FLUSH_ALL_EVERY
