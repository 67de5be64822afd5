"""A worker: runs a group of messages' handlers in one transaction, with their receipts.

1. Each handler runs behind a savepoint, so its failure undoes its own work and nothing else.
2. Passing the savepoint proves that the transaction is still the one that began.
3. Failures are recorded and the handled messages' inbox rows deleted. If another process got to a row
   first, nothing commits.
4. The commit makes effects, new messages and receipts true together. If it fails, nobody is blamed
   until a message fails it alone.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from pydantic_core import from_json

from dostavka.contracts import Refusal
from dostavka.delivery import failures
from dostavka.delivery.context import Context, Refused
from dostavka.delivery.declaration import Declaration
from dostavka.delivery.dispatcher import Dispatcher
from dostavka.delivery.floor import FLOOR
from dostavka.delivery.scheduler import GROUP_SECONDS, Group, Lane
from dostavka.delivery.subscription import Handler
from dostavka.delivery.writing import current_cause, current_service
from dostavka.errors import ConnectionLost, ContractError
from dostavka.store import holds, inbox, revisions
from dostavka.store.database import BACK_TO_FENCE, FENCE, PASS_FENCE, Link, Unit
from dostavka.store.records import Delivery, Failure, Suspicion

STRIKES = 10
"""How often in a row a message may lose its transaction, alone, before that counts as an attempt."""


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
            time.sleep(
                min((time.monotonic() - started) / 4, 0.15)
            )  # the lock has no queue; let others find it free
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

    def _lost(self, group: Group, run: "Transaction", error: Exception) -> bool:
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
        if len(run.started) > 1 or (blameless and self._scheduler.strikes.get(delivery.seq, 0) < STRIKES):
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


class Transaction:
    """One pass over a group, inside its open transaction."""

    def __init__(self, service: Declaration, dispatcher: Dispatcher, group: Group) -> None:
        self._service = service
        self._dispatcher = dispatcher
        self._subscription = dispatcher.subscription
        self._name = dispatcher.subscription.queue_name
        self._group = group
        self._stopped: dict[Lane, int] = {}
        self.started: list[Delivery] = []
        self.handler: Handler | None = None
        self.error: BaseException | None = None
        self.wrote = False

    def __call__(self, unit: Unit) -> None:
        group, began = self._group, time.monotonic()
        by_contract, holds_claim = self._subscription.by_contract, self._dispatcher.presence.holds
        for handlers, contexts in itertools.groupby(
            self._contexts(unit), lambda one: by_contract[type(one.message)]
        ):
            for call in [list(contexts)] if handlers[0].batch else ([context] for context in contexts):
                self._attempt(unit, handlers, call)
                if time.monotonic() - began > GROUP_SECONDS or group.conflict or not holds_claim(group.epoch):
                    break
            else:
                continue
            break
        group.seconds = time.monotonic() - began
        for _, failure in group.failed:
            inbox.fail(unit.sql, self._name, failure)
        if group.handled:
            inbox.finish(unit.sql, self._name, group.handled)
        self.wrote = unit.wrote

    def _contexts(self, unit: Unit) -> Iterator[Context]:
        reader, pending = self._subscription.reader, self._group.pending
        while True:
            try:
                delivery = pending.popleft()
            except IndexError:
                return
            if self._stopped and self._is_stopped(delivery):
                continue
            self.started.append(delivery)
            body, stored = delivery.body, delivery.properties
            if body is None or stored is None:
                body, stored = inbox.content(unit.sql, self._name, delivery.seq)
            properties = from_json(stored)
            try:
                decoded = reader.decode(body, properties)
            except ContractError as error:
                self._fail(delivery, failures.of_refusal(delivery, error))
            else:
                yield Context(self._service, self._subscription, unit, delivery, decoded, body, properties)

    def _is_stopped(self, delivery: Delivery) -> bool:
        return self._stopped.get(delivery.lane, delivery.seq) < delivery.seq

    def _fail(self, delivery: Delivery, failure: Failure) -> None:
        self._group.failed.append((delivery, failure))
        self._stopped[delivery.lane] = min(delivery.seq, self._stopped.get(delivery.lane, delivery.seq))

    def _attempt(self, unit: Unit, handlers: tuple[Handler, ...], contexts: list[Context]) -> None:
        if self._stopped:
            contexts = [context for context in contexts if not self._is_stopped(context.delivery)]
        if not contexts or self._group.conflict:
            return
        group, deliveries = self._group, [context.delivery for context in contexts]
        error = self._fenced(unit, lambda: self._call(unit, handlers, contexts, deliveries))
        if isinstance(error, Refused) and len(contexts) == 1:
            context, answer = error.context, error.answer
            error = self._fenced(unit, lambda: unit.call(context.reply, answer))
        if error is None:
            group.handled += deliveries
        elif (
            unit.sql.dialect.is_conflict(error)
            and self._dispatcher.scheduler.strikes.get(deliveries[0].seq, 0) < STRIKES
        ):
            # Commit what came before, which frees the locks that the other transaction waits for.
            group.conflict, group.struck = True, deliveries
        elif len(contexts) > 1:
            half = len(contexts) // 2
            self._attempt(unit, handlers, contexts[:half])
            self._attempt(unit, handlers, contexts[half:])
        else:
            self._fail(deliveries[0], failures.of_error(deliveries[0], self.handler or handlers[0], error))

    def _fenced(self, unit: Unit, work: Callable[[], object]) -> BaseException | None:
        """Return the error that undid the work, if any. Raise if the whole transaction is gone."""
        try:
            try:
                work()
            finally:
                self._group.running = None
                if self._group.abandoned:
                    raise inbox.Superseded
            unit.sql.script(PASS_FENCE, FENCE)
        except (KeyboardInterrupt, inbox.Superseded):
            raise
        except BaseException as error:
            self.error = error
            unit.reset()
            try:
                unit.sql.script(BACK_TO_FENCE)
            except Exception as gone:
                raise gone from error
            return error
        return None

    def _call(
        self, unit: Unit, handlers: tuple[Handler, ...], contexts: list[Context], deliveries: list[Delivery]
    ) -> None:
        if Refusal in handlers[0].contracts:  # another sender's command may have the id of one of ours
            contexts = [one for one in contexts if one.command_id or type(one.message) is not Refusal]
        if field := handlers[0].revision:
            contexts = [
                context
                for context in contexts
                if context.delivery.key is None
                or revisions.advance(
                    unit.sql, self._name, context.delivery.key, getattr(context.message, field)
                )
            ]
        observer = self._service.observer
        for handler in handlers if contexts else ():
            self.handler = handler
            context = contexts[0].for_batch(contexts) if handler.batch else contexts[0]
            argument = [one.message for one in contexts] if handler.batch else context.message
            cause, service = current_cause.set(context.cause), current_service.set(self._service)
            self._group.running = time.monotonic(), handler, deliveries
            try:
                with nullcontext() if observer is None else observer.handling(self._name, contexts):
                    unit.call(handler.function, argument, context)
            finally:
                current_cause.reset(cause)
                current_service.reset(service)
