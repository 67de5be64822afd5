"""A worker: runs a group of messages' handlers in one transaction, with their receipts.

The commit makes effects, new messages and receipts true together. If it fails, nobody is blamed until a
message fails it alone.
"""

import threading
import time

from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConnectionLost
from dostavka.handling import failures
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.floor import FLOOR
from dostavka.handling.scheduler import Group
from dostavka.handling.transaction import Transaction
from dostavka.store import holds, inbox
from dostavka.store.database import Link
from dostavka.store.records import Suspicion


class Worker:
    def __init__(self, service: Declaration, dispatcher: Dispatcher, link: Link, tag: str) -> None:
        self._service = service
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._subscription = dispatcher.subscription
        self._name = dispatcher.subscription.queue_name
        self._link = link
        self._tag = tag
        self.bell = threading.Event()
        self._group: Group | None = None

    @property
    def is_stuck(self) -> bool:
        """Whether it has been given up for overrunning a time limit."""
        return (group := self._group) is not None and group.abandoned

    def step(self) -> float | None:
        """Run one group. Return the seconds to wait before the next step, or None if it has been replaced."""
        if self.is_stuck:
            return None
        self._group = group = self._scheduler.take(self.bell, self._link, self._tag)
        if group is None:
            if self._scheduler.starved:
                self._dispatcher.bell.set()
            return 60
        started, cpu = time.monotonic(), time.thread_time()
        try:
            self._run(group)
            group.cpu_seconds = time.thread_time() - cpu
        except BaseException:
            group.lost, group.handled = True, []
            raise
        finally:
            FLOOR.leave(group)
            if not group.abandoned:
                self._dispatcher.finished(group)
        if self._service.database.dialect.single_writer:
            # Its lock has no queue, so leave it free for long enough that other writers find it so.
            time.sleep(min((time.monotonic() - started) / 4, 0.15))
        return 0

    def _run(self, group: Group) -> None:
        first = group.deliveries[0]
        FLOOR.enter(group, alone=first.suspicion >= Suspicion.LIKELY)
        if not self._dispatcher.presence.holds(group.epoch):
            group.lost = True
            return
        if first.suspicion:
            self._link.run(inbox.begin_trial, self._name, first.seq)
        run = Transaction(self._service, self._dispatcher, group)
        try:
            self._link.handle(run)
        except Exception as error:
            group.running = None
            if not self._lost(group, run, error):
                return
        for delivery, failure in group.failed:
            failures.report(self._name, delivery, failure)
        if run.wrote:
            self._service.wake_relay()
        passed = [delivery for delivery, failure in group.failed if failure.passed]
        if keys := [one.key for one in group.handled + passed if one.hold is not None and one.key]:
            self._link.run(holds.release, holds.inbox_line(self._name), keys)
            self._dispatcher.bell.set()

    def _lost(self, group: Group, run: Transaction, error: Exception) -> bool:
        """Deal with a transaction that did not commit. True if one message has taken the blame."""
        if group.abandoned:
            return False
        group.lost, group.handled, group.failed = True, [], []
        if isinstance(error, inbox.Superseded):
            return False
        if not run.started:
            raise error
        group.conflict = self._service.database.dialect.is_conflict(error)
        group.struck = run.started
        delivery = run.started[0]
        blameless = group.conflict or isinstance(error, ConnectionLost)
        if len(run.started) > 1 or (blameless and self._scheduler.is_spared(delivery)):
            if isinstance(error, ConnectionLost):
                raise error
            return False
        failure = failures.of_error(
            delivery, run.handler or self._subscription.handler_of(delivery.type), run.error or error
        )
        try:
            self._link.run(inbox.fail, self._name, failure)
        except inbox.Superseded:
            return False
        group.lost, group.struck, group.failed = False, [], [(delivery, failure)]
        return True
