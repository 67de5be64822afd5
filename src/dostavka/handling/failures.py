"""Carries out what the failure policy decides."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dostavka.declarations.declaration import Declaration
from dostavka.errors import RetryAfter, Superseded, origin
from dostavka.handling import policy, reports
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.policy import Action, Decision, History, Outcome
from dostavka.handling.scheduler import Job
from dostavka.store import holds, inbox
from dostavka.store.records import Delivery, Failure
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

Run = Callable[..., Any]
"""Calls a function with a connection, as `LibraryConnection.run` does."""

_REMEMBERED = 10_000


class Failures:
    """One subscription's, in one process. Whoever calls it has the right to settle the job."""

    def __init__(self, service: Declaration, dispatcher: Dispatcher) -> None:
        self.interruptions: dict[str, int] = {}
        """By message id. They are not stored, since the database is what failed."""
        self._dispatcher = dispatcher
        self._name = dispatcher.name
        self._slowdowns = dispatcher.slowdowns
        self._service = service

    def settle(
        self, run: Run, job: Job, failed: list[Delivery], outcome: Outcome, cause: BaseException | str
    ) -> None:
        """`failed` are those of the job's messages that the attempt was for."""
        handler, first = job.handler, failed[0]
        retry = handler.retry if isinstance(cause, str) else handler.retry.for_error(cause)
        decision = policy.decide(outcome, self._history(job, failed), retry)
        if outcome is Outcome.INTERRUPTED:
            if len(self.interruptions) > _REMEMBERED:
                self.interruptions.clear()
            self.interruptions[first.id] = self.interruptions.get(first.id, 0) + 1
        elif outcome in (Outcome.RAISED, Outcome.TIMED_OUT) and decision.action is not Action.DEAD_LETTER:
            self._slowdowns.note_failure(handler, failed, time.monotonic() - job.started_at)

        if decision.action is Action.SPLIT:
            self._split(job, failed)
            return
        if decision.action is Action.DEFER and isinstance(cause, RetryAfter):
            self._defer(run, job, failed, decision, cause)
            return
        failure = None
        if decision.action in (Action.RETRY, Action.DEAD_LETTER):
            failure = reports.failure_of(first, handler, decision, cause)
            if outcome is Outcome.UNREADABLE and first.type in self._dispatcher.retired:
                failure = replace(failure, releases_key=True)
        if decision.action is Action.RUN_AGAIN:
            log.warning(
                "%s: %r %r lost the connection or its transaction, and runs again with no attempt spent: %s",
                self._name,
                first.type,
                first.id,
                cause if isinstance(cause, str) else origin(cause),
            )
            self.read_again(job)
            return
        slowdown = policy.slowdown_seconds(retry) if decision.slows_handler else None
        self._write(run, job, failed, decision, failure, slowdown)

    def postpone(self, run: Run, job: Job) -> None:
        self._write(run, job, job.deliveries, Decision(Action.POSTPONE), None, None)

    def read_again(self, job: Job) -> None:
        """The database knows what became of the job's messages, and what comes next in their keys."""
        self._dispatcher.scheduler.finish(job, time.monotonic(), forget=job.deliveries)
        self._dispatcher.hurry()

    def _history(self, job: Job, failed: list[Delivery]) -> History:
        first = failed[0]
        return History(
            attempts=first.attempts,
            interruptions=self.interruptions.get(first.id, 0),
            suspicion=first.suspicion,
            batch_size=len(failed),
            is_probe=self._slowdowns.is_probe(first),
            is_excused=job.is_excused,
            other_failing_keys=self._slowdowns.other_failing_keys(first),
            spare_splits_used=self._slowdowns.spare_splits_used(job.handler),
        )

    def _split(self, job: Job, failed: list[Delivery]) -> None:
        for delivery in failed:
            delivery.batch_limit = (len(failed) + 1) // 2
        self._dispatcher.scheduler.finish(job, time.monotonic(), put_back=job.deliveries)

    def _defer(
        self, run: Run, job: Job, failed: list[Delivery], decision: Decision, asked: RetryAfter
    ) -> None:
        """It is stored as a retry is, but nothing has failed, so no observer or log hears of it as a failure."""
        words = f"its handler asked to run again in {asked.seconds:g} s"
        if asked.pause_limit and failed[0].bucket is not None:
            words += ", and paused its limit"

        def write(sql: Sql) -> None:
            for one in _first_of_each_key(failed):
                wait = Failure(one.seq, one.key, one.attempts, decision.reason, words, delay=asked.seconds)
                inbox.fail(sql, self._name, one, wait)

        log.debug("%s: %r %r: %s", self._name, failed[0].type, failed[0].id, words)
        self._record(job, failed, lambda: run(write))
        self._dispatcher.hurry()

    def _write(
        self,
        run: Run,
        job: Job,
        failed: list[Delivery],
        decision: Decision,
        failure: Failure | None,
        slowdown: float | None,
    ) -> None:
        def write(sql: Sql) -> None:
            if failure is not None:
                inbox.fail(sql, self._name, failed[0], failure)
                if failure.releases_key and failure.key is not None:
                    holds.release(sql, holds.inbox_table(self._name), [failure.key])
            elif decision.action is Action.SUSPECT:
                inbox.set_suspicion(sql, self._name, failed, decision.suspicion)
            else:
                inbox.postpone(sql, self._name, _first_of_each_key(failed))
            if slowdown is not None:
                self._slowdowns.begin(sql, {delivery.type for delivery in failed}, slowdown)

        def write_and_report() -> None:
            run(write)
            if failure is not None:
                reports.report(self._name, failed[0], failure)
                if self._service.observer is not None:
                    self._service.observer.finished(self._name, [], [(failed[0], failure)])

        is_recorded = self._record(job, failed, write_and_report)
        if is_recorded and decision.action is Action.RETRY and slowdown is None:
            self._dispatcher.expect_retry()
        else:
            self._dispatcher.hurry()

    def _record(self, job: Job, failed: list[Delivery], write: Callable[[], object]) -> bool:
        """Return whether `write` succeeded. Either way the job ends, and the keys of `failed` are read again."""
        try:
            write()
            return True
        except Superseded:
            failed = job.deliveries
        except Exception as error:
            log.warning(
                "%s: a failure could not be recorded (%s), so it runs again", self._name, origin(error)
            )
        finally:
            self._dispatcher.scheduler.finish(job, time.monotonic(), put_back=job.deliveries, forget=failed)
        return False


def _first_of_each_key(deliveries: list[Delivery]) -> list[Delivery]:
    return list({delivery.lane: delivery for delivery in reversed(deliveries)}.values())
