"""Enforces time limits, which cover a whole attempt: decoding, each handler's call, the commit and its hooks."""

import logging
import threading
import time

from dostavka.errors import summary
from dostavka.handling.executor import Executor
from dostavka.handling.policy import Outcome
from dostavka.handling.scheduler import Job
from dostavka.handling.worker import Worker
from dostavka.store.database import LibraryConnection

log = logging.getLogger("dostavka")

_TICK = 0.1
_END_AGAIN = 1.0
STUCK_AFTER = 2.0
"""How long a job's code may take to return once it is given up."""


class Watchdog:
    """One thread steps it."""

    def __init__(self, executor: Executor, connection: LibraryConnection) -> None:
        self.got_stuck = threading.Event()
        """Set once a job has overrun its time limit in code that cannot be ended."""
        self.give_up_all_at = float("inf")
        """The deadline of a process that is stopping."""
        self._executor = executor
        self._connection = connection
        self._to_end: set[str] = set()
        """The tags of the connections of jobs that were given up, until the database has ended them."""
        self._end_again_at = 0.0

    @property
    def has_stuck_jobs(self) -> bool:
        long_ago = time.monotonic() - STUCK_AFTER
        return any(
            job.is_given_up and (job.ended_at or 0.0) < long_ago for job in list(self._executor.running)
        )

    def step(self) -> float:
        executor, now = self._executor, time.monotonic()
        for job, worker in list(executor.running.items()):
            is_overdue = job.seconds_used(now) > job.handler.timeout
            if (is_overdue or now >= self.give_up_all_at) and self._give_up(worker, job):
                self._settle(worker, job, is_overdue)
                # The next time may be hours away. By then a server or a firewall may have dropped an idle one.
                self._connection.close()
        if self._to_end and now >= self._end_again_at:
            self._end_transactions()
            self._connection.close()
        if self.has_stuck_jobs:
            self.got_stuck.set()
        executor.count_blocked_threads()
        executor.start_jobs()
        return _TICK

    def _settle(self, worker: Worker, job: Job, is_overdue: bool) -> None:
        name = job.handler.name
        if job.transaction is not None and job.transaction.is_committed:
            log.error("a commit hook of %s has not finished in time; its message stays handled", name)
            worker.failures.read_again(job)
        elif is_overdue:
            error = f"{name} ran past its time limit of {job.handler.timeout:g} s"
            worker.failures.settle(self._connection.run, job, job.deliveries, Outcome.TIMED_OUT, error)
        else:
            log.warning("%s is still running; its work is undone and will run again", name)
            worker.failures.read_again(job)

    def _give_up(self, worker: Worker, job: Job) -> bool:
        """Python cannot kill a thread, so end the job's transaction. False if the job has just ended by itself."""
        if not worker.scheduler.end(job):
            return False
        job.is_given_up = True
        job.is_excused |= worker.dispatcher.was_cut_off(job.claim)
        if job.transaction is not None and (tag := job.transaction.abort()):
            self._to_end.add(tag)
            self._end_transactions()
        return True

    def _end_transactions(self) -> None:
        """The database may be out of reach for new connections only, while those keep their locks."""
        try:
            for tag in list(self._to_end):
                self._connection.run(lambda sql, tag: sql.dialect.terminate(sql, tag), tag)
                self._to_end.remove(tag)
        except Exception as error:
            log.debug("a handler's transaction could not be ended yet: %s", summary(error))
            self._end_again_at = time.monotonic() + _END_AGAIN
