"""One pass over a group of messages, inside its open transaction.

1. Each handler runs behind a savepoint, so its failure undoes its own work and nothing else.
2. Passing the savepoint proves that the transaction is still the one that began.
3. Failures are recorded and the handled messages' inbox rows deleted. If another process got to a row
   first, nothing commits.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json

from dostavka.contracts import Refusal
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Handler
from dostavka.errors import ContractError
from dostavka.handling import failures
from dostavka.handling.context import Context, Refused
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.scheduler import Group, Lane
from dostavka.publishing.drafts import current_cause, current_service
from dostavka.store import inbox, revisions
from dostavka.store.database import BACK_TO_FENCE, FENCE, PASS_FENCE, Unit
from dostavka.store.records import Delivery, Failure

Handlers = tuple[Handler, ...]


class Transaction:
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
        group, began, holds_claim = self._group, time.monotonic(), self._dispatcher.presence.holds
        service = current_service.set(self._service)
        try:
            for handlers, contexts in self._calls(unit):
                self._attempt(unit, handlers, contexts)
                if time.monotonic() - began > group.budget or group.conflict or not holds_claim(group.epoch):
                    break
        finally:
            current_service.reset(service)
        group.seconds = time.monotonic() - began
        for _, failure in group.failed:
            inbox.fail(unit.sql, self._name, failure)
        if group.handled:
            inbox.finish(unit.sql, self._name, group.handled)
        self.wrote = unit.wrote

    def _calls(self, unit: Unit) -> Iterator[tuple[Handlers, list[Context]]]:
        """Each message alone, or a run of them for a batch handler. The watchdog may take the rest away."""
        pending, by_contract = self._group.pending, self._subscription.by_contract
        # Decoding them all in one go takes half the time that it does between handlers.
        read = {delivery.seq: self._read(unit, delivery) for delivery in self._group.deliveries}
        batch: list[Context] = []
        batched: Handlers = ()
        while True:
            try:
                delivery = pending.popleft()
            except IndexError:
                break
            if self._stopped and self._is_stopped(delivery):
                continue
            self.started.append(delivery)
            context = read[delivery.seq]
            if isinstance(context, ContractError):
                self._fail(delivery, failures.of_refusal(delivery, context))
                continue
            handlers = by_contract[type(context.decoded.message)]
            if batch and handlers != batched:
                yield batched, batch
                batch = []
            if handlers[0].batch:
                batch.append(context)
                batched = handlers
            else:
                yield handlers, [context]
        if batch:
            yield batched, batch

    def _read(self, unit: Unit, delivery: Delivery) -> Context | ContractError:
        body, stored = delivery.body, delivery.properties
        if body is None or stored is None:
            body, stored = inbox.content(unit.sql, self._name, delivery.seq)
        properties = from_json(stored)
        try:
            decoded = self._subscription.reader.decode(body, properties)
        except ContractError as error:
            return error
        return Context(self._service, self._subscription, unit, delivery, decoded, body, properties)

    def _is_stopped(self, delivery: Delivery) -> bool:
        return self._stopped.get(delivery.lane, delivery.seq) < delivery.seq

    def _fail(self, delivery: Delivery, failure: Failure) -> None:
        self._group.failed.append((delivery, failure))
        self._stopped[delivery.lane] = min(delivery.seq, self._stopped.get(delivery.lane, delivery.seq))

    def _attempt(self, unit: Unit, handlers: Handlers, contexts: list[Context]) -> None:
        group = self._group
        if self._stopped:
            contexts = [context for context in contexts if not self._is_stopped(context.delivery)]
        if not contexts or group.conflict:
            return
        first = contexts[0].delivery
        deliveries = [first] if len(contexts) == 1 else [context.delivery for context in contexts]
        error = self._fenced(unit, self._call, unit, handlers, contexts, deliveries)
        if isinstance(error, Refused) and len(contexts) == 1:
            error = self._fenced(unit, unit.call, error.context.reply, error.answer)
        if error is None:
            group.handled += deliveries
        elif unit.sql.dialect.is_conflict(error) and self._dispatcher.scheduler.is_spared(first):
            # Commit what came before, which frees the locks that the other transaction waits for.
            group.conflict, group.struck = True, deliveries
        elif len(contexts) > 1:
            half = len(contexts) // 2
            self._attempt(unit, handlers, contexts[:half])
            self._attempt(unit, handlers, contexts[half:])
        else:
            self._fail(first, failures.of_error(first, self.handler or handlers[0], error))

    def _fenced(self, unit: Unit, work: Callable[..., object], *arguments: Any) -> BaseException | None:
        """Return the error that undid the work, if any. Raise if the whole transaction is gone."""
        try:
            try:
                work(*arguments)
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
        self, unit: Unit, handlers: Handlers, contexts: list[Context], deliveries: list[Delivery]
    ) -> None:
        if handlers[0].revision or Refusal in handlers[0].contracts:
            contexts = [context for context in contexts if self._is_wanted(unit, handlers[0], context)]
        observer = self._service.observer
        for handler in handlers if contexts else ():
            self.handler = handler
            context = contexts[0].for_batch(contexts) if handler.batch else contexts[0]
            argument = [one.decoded.message for one in contexts] if handler.batch else context.decoded.message
            cause = current_cause.set(context.cause)
            self._group.running = time.monotonic(), handler, deliveries
            try:
                if observer is None:
                    unit.call(handler.function, argument, context)
                else:
                    with observer.handling(self._name, contexts):
                        unit.call(handler.function, argument, context)
            finally:
                current_cause.reset(cause)

    def _is_wanted(self, unit: Unit, handler: Handler, context: Context) -> bool:
        if type(context.message) is Refusal:
            return bool(context.command_id)  # another sender's command may have the id of one of ours
        key = context.delivery.key
        if handler.revision is None or key is None:
            return True
        return revisions.advance(unit.sql, self._name, key, getattr(context.message, handler.revision))
