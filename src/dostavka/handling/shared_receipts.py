"""Lets quick handlers that never used the database have their receipts written together.

Such a handler has no transaction to commit, and one for its receipt alone would take longer than the handler.
Its job goes on running until the receipt has committed. So its key's next message still waits, and a crash
repeats no more than `concurrency` messages.
"""

import threading
import time
from typing import NamedTuple

from dostavka.handling.connections import ConnectionPool
from dostavka.handling.context import HandlerContext
from dostavka.handling.scheduler import Job
from dostavka.handling.transaction import HandlerTransaction
from dostavka.store import inbox
from dostavka.store.records import Receipt

QUICK = 0.001
"""A slower handler has probably called another service. Its receipt is written at once, so that a crash is
unlikely to repeat that call."""


class Finished(NamedTuple):
    """A job whose handlers have returned."""

    job: Job
    context: HandlerContext


class SharedReceipts:
    """One subscription's, in one process. Thread-safe."""

    def __init__(self, subscription: str, process: str, pool: ConnectionPool) -> None:
        self._subscription = subscription
        self._process = process
        self._pool = pool
        self._lock = threading.Lock()
        self._waiting: dict[Job, Finished] = {}

    def may_take(self, job: Job) -> bool:
        """For a job whose handlers have just returned without taking a connection."""
        is_quick = time.monotonic() - job.started_at < QUICK
        has_room = len(self._waiting) < job.handler.group - 1
        # A message that may have killed a process must be seen to end before another one can.
        return is_quick and has_room and not job.deliveries[0].suspicion

    def add(self, job: Job, context: HandlerContext) -> None:
        with self._lock:
            self._waiting[job] = Finished(job, context)

    def take_with(self, job: Job) -> list[Finished]:
        """This job, and all that can share a receipt with it. Empty if another job has taken it along."""
        with self._lock:
            if job not in self._waiting:
                return []
            alike = [other for other in self._waiting if other.claim is job.claim]
            return [self._waiting.pop(other) for other in alike]

    def write(self, finished: list[Finished]) -> Exception | None:
        """Commit one receipt for them all, and return the error if that fails."""
        now = time.monotonic()
        transaction = HandlerTransaction(self._pool, now)
        for job, _ in finished:
            # The watchdog ends a job's transaction if it hangs, and the worker looks there for its outcome.
            job.called_at = job.committing_at = now
            job.transaction = transaction
        deliveries = [context.delivery for _, context in finished]
        token = finished[0].job.claim.token
        try:
            with transaction:
                sql = transaction.sql
                checks_claim = transaction.must_check_claim(self._subscription, token)
                receipt = Receipt(self._subscription, deliveries, self._process, token, True, checks_claim)
                transaction.send_commit(inbox.finish(sql, receipt), begin_next=False)
        except Exception as error:
            return error
        return None
