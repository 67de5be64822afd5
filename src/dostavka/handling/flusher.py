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

    def begin_lazy_commit(self, group: int) -> bool:
        """False if this commit must wait for the disk, because it is the last of `group` since the last wait."""
        with self._lock:
            if self._begun - self._flushed >= group - 1:
                return False
            self._begun += 1
            return True

    def end_lazy_commit(self, group: int) -> None:
        with self._lock:
            self._ended += 1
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
        started, ended = time.monotonic(), self._ended
        if ended > self._flushed:
            self._connection.run(self._flush)
        with self._lock:
            self._flushed = ended
            self._flush_at = started + LONGEST_WAIT if self._ended > ended else None

    def _flush(self, sql: Sql) -> None:
        sql.dialect.claiming(sql)
        sql.dialect.flush(sql, self._process)
