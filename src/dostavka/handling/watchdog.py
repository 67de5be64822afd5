"""Enforces handlers' time limits, and keeps a slow handler from holding up other keys."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from dostavka.declarations.subscription import Handler
from dostavka.handling import failures
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.floor import FLOOR
from dostavka.handling.scheduler import OVERDUE, Group
from dostavka.store import inbox
from dostavka.store.database import Link
from dostavka.store.records import Delivery, Failure, Reason, Suspicion
from dostavka.store.sql import Sql


class Watchdog:
    def __init__(
        self, dispatchers: Sequence[Dispatcher], link: Link, abandoned: Callable[[Dispatcher, bool], None]
    ) -> None:
        """`abandoned` is told of each worker that is given up, and whether its thread is stuck for good."""
        self._dispatchers = dispatchers
        self._link = link
        self._abandoned = abandoned

    def step(self) -> float:
        for dispatcher in self._dispatchers:
            if not (groups := list(dispatcher.scheduler.groups)):
                continue
            dispatcher.scheduler.rescue()
            for group in groups:
                running = group.running
                if running and not group.abandoned and time.monotonic() - running[0] > running[1].timeout:
                    self._end(dispatcher, group, running[1], running[2])
        return OVERDUE

    def _end(
        self, dispatcher: Dispatcher, group: Group, handler: Handler, deliveries: list[Delivery]
    ) -> None:
        """Python cannot kill a thread. So end its transaction, count the attempt and replace the worker."""
        group.abandoned = True
        ended = group.link.abort()
        failed = []
        # A lapse in the heartbeat means that the time went to the database's outage, or to a frozen process.
        excused = not dispatcher.presence.holds(group.epoch) and not deliveries[0].suspicion
        try:
            with contextlib.suppress(inbox.Superseded):
                failed = self._link.run(
                    self._blame, dispatcher.subscription.queue_name, group, handler, deliveries, excused
                )
        finally:
            FLOOR.leave(group)
            group.lost, group.handled, group.failed = True, [], failed
            dispatcher.finished(group)
            self._abandoned(dispatcher, not ended)

    def _blame(
        self, sql: Sql, name: str, group: Group, handler: Handler, deliveries: list[Delivery], excused: bool
    ) -> list[tuple[Delivery, Failure]]:
        sql.dialect.terminate(sql, group.tag)
        if len(deliveries) > 1 or (excused and not sql.dialect.single_writer):
            # No message of a batch is known to be guilty, and this process may not live to remember them.
            inbox.suspect(sql, name, [delivery.seq for delivery in deliveries])
            return []
        one = deliveries[0]
        error = f"{handler.name} ran past its time limit of {handler.timeout:g} s"
        failure = failures.counted(one.seq, one.key, one.attempts, handler, Reason.TIMEOUT, error)
        if one.probe:
            failure = replace(failure, attempts=one.attempts, reason=Reason.PROBE, delay=1.0, passed=False)
        # Its next run gets a transaction of its own, so that it undoes no neighbour's work again.
        inbox.fail(sql, name, replace(failure, suspicion=Suspicion.CLAIMED))
        failures.report(name, one, failure)
        return [(one, failure)]
