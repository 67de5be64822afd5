"""Enforces time limits, which cover a whole attempt: decoding, each handler's call, the commit and its hooks."""

import logging
import threading
import time

from dostavka.handling.executor import Executor
from dostavka.handling.policy import Outcome
from dostavka.handling.scheduler import Job
from dostavka.handling.worker import Worker
from dostavka.store.database import LibraryConnection

log = logging.getLogger("dostavka")

_TICK = 0.1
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
            try:
                self._connection.run(lambda sql: sql.dialect.terminate(sql, tag))
            except Exception:
                self._connection.close()  # the database is away, and so that connection is lost too
        return True
