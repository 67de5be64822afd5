"""`settled`: waits until some services have handled a message and all that it caused."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from dostavka.contracts import stored_key
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.retry import require_number
from dostavka.errors import DatabaseError, DostavkaError, summary
from dostavka.operations.common import OperationError, queue_tables, short_name
from dostavka.operations.outcomes import Outcome, ending_of
from dostavka.operations.tracing import trace
from dostavka.operations.waits import Wait
from dostavka.store import holds, inbox, migrations, registry
from dostavka.store.records import State
from dostavka.store.reports import chains, letters, search
from dostavka.store.reports.search import Receipt, Written
from dostavka.store.sql import Sql
from dostavka.transports.routing import Address
from dostavka.waiting.chains import WATCH_LASTS, progress_topic, token_of, watch_topic
from dostavka.waiting.listener import Patience

_IDS_AT_ONCE = 500
_LEAST_GAP = 0.005


@dataclass(frozen=True)
class Settlement:
    """How one message of a chain ended in one subscription.

    Attributes:
        id: The message's id.
        type: Its type.
        service: The name of the service that received it.
        subscription: The subscription's name.
        outcome: "handled", "refused" or "discarded"; "unknown" if the record of its end has expired.
    """

    id: str
    type: str
    service: str
    subscription: str
    outcome: Outcome


class Unsettled(DostavkaError, TimeoutError):
    """`settled` has given up. The messages stay where they are, and may still be handled.

    Attributes:
        message_id: The message that blocks the chain. It may be one that the first has caused.
        wait: Why it waits, and the command that sets it going. None if that is not known.
    """

    def __init__(self, text: str, message_id: str = "", wait: Wait | None = None) -> None:
        super().__init__(text)
        self.message_id = message_id
        self.wait = wait


def settled(
    message_id: str | UUID, *services: Declaration, timeout: float = 5, skip_delayed: bool = False
) -> list[Settlement]:
    """Wait until these services have durably handled a message, and every message that it caused.

    It blocks; in a coroutine, pass it to `asyncio.to_thread`. The services may run in any process. In a test
    harness it runs them, and moves the clock if need be.

    A message is followed to what its handlers wrote, unless they gave that a `correlation_id=` of its own, or
    wrote it for a whole batch. A processor's timers and windows are not waited for.

    Args:
        message_id: What `publish` or `send` returned. Commit its transaction first.
        *services: Its producer, and each service that the chain passes through. A message that none of them
            subscribes to is not waited for.
        timeout: The most seconds to wait.
        skip_delayed: Leave out the caused messages whose `delay=` or `at=` is still to come.

    Returns:
        How each message ended in each subscription, causes before their effects.

    Raises:
        Unsettled: The time is up, or a dead letter blocks the chain, which is reported at once.
            It is a `TimeoutError`, and names the message.
    """
    if not services or not all(isinstance(service, Declaration) for service in services):
        raise OperationError(
            "name the services to wait for, as in settled(message_id, shop, billing, timeout=5)"
        )
    if not isinstance(message_id, str | UUID) or not message_id:
        raise OperationError(
            f"settled takes the id that publish or send returned, not {type(message_id).__name__}"
        )
    require_number("timeout=, in seconds,", timeout, 0)
    services = tuple(dict.fromkeys(services))

    if driver := services[0].waiters.test_driver:
        chain = _Chain(
            stored_key(message_id), services, skip_delayed, lambda one: one.database.connection().run
        )
        driver.run_until(lambda: chain.look() or None, timeout)
    else:
        chain = _Chain(stored_key(message_id), services, skip_delayed, lambda one: one.waiting.listener.read)
        _wait(chain, timeout)
    if not chain.is_settled:
        raise _explain(chain, timeout)
    return chain.settlements


@dataclass
class _Message:
    """A message of the chain."""

    id: str
    source: str
    type: str
    chain_id: str
    producer: Declaration | None
    awaited: set[str] = field(default_factory=set)
    """The queues that are yet to finish with it."""
    finished: set[str] = field(default_factory=set)
    is_delayed: bool = False


class _Chain:
    """What is known of a message and its effects. Each look reads only what is still open."""

    def __init__(
        self,
        first_id: str,
        services: tuple[Declaration, ...],
        skip_delayed: bool,
        runner_of: Callable[[Declaration], Callable[..., Any]],
    ) -> None:
        self.first_id = first_id
        self.services = services
        self.settlements: list[Settlement] = []
        self.messages: dict[tuple[str, str], _Message] = {}
        self.dead_end: _Message | None = None
        """A message that is a dead letter, or waits behind one."""
        self.expects_silent_change = False
        """Whether the last look saw something that will change with no announcement."""
        self._skip_delayed = skip_delayed
        self._runner_of = runner_of
        self._routes: dict[Declaration, dict[str, set[str]]] = {}
        """For each service, the routes of each of its queues."""

    @property
    def open_messages(self) -> list[_Message]:
        return [message for message in self.messages.values() if message.awaited]

    @property
    def is_settled(self) -> bool:
        return bool(self.messages) and not self.open_messages

    def look(self) -> bool:
        """Read on as far as the chain has come. True if there is no use in waiting any longer."""
        self.expects_silent_change = False
        for service in self.services:
            if service not in self._routes:
                self._routes[service] = self._runner_of(service)(_routes_of, service)
        if not self.messages:
            self._find_first()
        while True:
            known = len(self.messages)
            for service in self.services:
                if self._routes[service] and self.messages:
                    self._runner_of(service)(self._read_inboxes, service)
            if len(self.messages) == known:
                self._drop_cancelled()
                return self.is_settled or self.dead_end is not None

    def _find_first(self) -> None:
        for service in self.services:
            for row in self._runner_of(service)(chains.written, service.full_name, self.first_id):
                self._add_written(service, row)
        if self.messages:
            return
        # Its producer is not named, or has forgotten it. A subscriber's receipt tells its type.
        for service in self.services:
            for receipt in self._runner_of(service)(
                search.receipts, list(self._routes[service]), [self.first_id]
            ):
                message = self._message(receipt, receipt.source, None)
                message.awaited |= {receipt.subscription, *self._queues_by_type(receipt.type)}
        self.expects_silent_change = not self.messages  # its transaction may be about to commit

    def _message(self, row: Written | Receipt, source: str, producer: Declaration | None) -> _Message:
        new = _Message(row.id, source, row.type, row.correlation_id or row.id, producer)
        return self.messages.setdefault((source, row.id), new)

    def _add_written(self, producer: Declaration, row: Written) -> None:
        message = self._message(row, row.source or producer.stored_name, producer)
        message.is_delayed = row.due_at is not None
        message.awaited |= set(self._queues_by_route(producer, row)) - message.finished

    def _queues_by_route(self, producer: Declaration, row: Written) -> Iterator[str]:
        address = Address.of(row.route, producer.namespace)
        for service, queues in self._routes.items():
            skipping = {one.queue_name for one in service.handled if one.skips(row.type)}
            for queue, routes in queues.items():
                if address.reaches(queue, routes) and queue not in skipping:
                    yield queue
        yield from self._queues_by_type(row.type, only_foreign=True)  # we cannot see those queues' bindings

    def _queues_by_type(self, type: str, only_foreign: bool = False) -> Iterator[str]:
        for service in self.services:
            for subscription in service.handled:
                is_considered = subscription.foreign_queue is not None or not only_foreign
                if is_considered and subscription.reader.takes(type) and type not in subscription.internal:
                    yield subscription.queue_name

    def _read_inboxes(self, sql: Sql, service: Declaration) -> None:
        queues = self._routes[service].keys()
        ids = list(dict.fromkeys(one.id for one in self.messages.values() if one.awaited & queues))
        for start in range(0, len(ids), _IDS_AT_ONCE):
            ended: list[tuple[_Message, Receipt, Outcome]] = []
            for receipt in search.receipts(sql, list(queues), ids[start : start + _IDS_AT_ONCE]):
                message = self.messages.get((receipt.source, receipt.id))
                is_open = message is not None and receipt.subscription in message.awaited
                if message and is_open and (outcome := self._ending(sql, message, receipt)):
                    ended.append((message, receipt, outcome))
            if not ended:
                continue
            # A handler's messages commit with its receipt, so they are all there by now. They are added
            # before their cause is ticked off, in case the database fails in between.
            self._add_effects(sql, service, [message for message, _, _ in ended])
            for message, receipt, outcome in ended:
                message.awaited.remove(receipt.subscription)
                message.finished.add(receipt.subscription)
                subscription = short_name(service, receipt.subscription)
                self.settlements.append(
                    Settlement(message.id, message.type, service.name, subscription, outcome)
                )

    def _ending(self, sql: Sql, message: _Message, receipt: Receipt) -> Outcome | None:
        """None while the subscription has not durably finished with the message."""
        queue_table = holds.inbox_table(receipt.subscription)
        row = letters.pending(sql, queue_table, [receipt.seq]).get(receipt.seq)
        if row is None:
            if inbox.is_unflushed(sql, receipt.seq):
                self.expects_silent_change = True
                return None
            return ending_of(sql, receipt)[0]
        first_seq = None if row.key is None else search.first_hold(sql, queue_table, row.key)
        if first_seq is not None and first_seq < row.seq and row.state != State.DEAD:
            row = letters.pending(sql, queue_table, [first_seq]).get(first_seq, row)
        if row.state == State.DEAD:
            self.dead_end = self.dead_end or message
        return None

    def _add_effects(self, sql: Sql, service: Declaration, causes: list[_Message]) -> None:
        ids, chain_ids = list({one.id for one in causes}), list({one.chain_id for one in causes})
        rows = chains.caused(sql, service.full_name, ids, chain_ids)
        now = sql.value("SELECT {now}") if self._skip_delayed else None
        for row in rows:
            is_skipped = now is not None and row.due_at is not None and row.due_at > now
            if not is_skipped:
                self._add_written(service, row)

    def _drop_cancelled(self) -> None:
        """A delayed message that has been cancelled is in no table any more, and nobody will handle it."""
        for message in self.open_messages:
            if message.is_delayed and (producer := message.producer):
                rows = self._runner_of(producer)(chains.written, producer.full_name, message.id)
                message.is_delayed = any(row.due_at is not None for row in rows)
                if not rows:
                    message.awaited.clear()


def _routes_of(sql: Sql, service: Declaration) -> dict[str, set[str]]:
    """From the database too, since the caller's process may not have imported the service's handlers."""
    migrations.check(sql)
    routes: dict[str, set[str]] = {
        queue_table.name: set()
        for name, queue_table in queue_tables(sql, service).items()
        if name is not None
    }
    for queue, route in registry.bindings(sql, service.full_name):
        routes.setdefault(queue, set()).add(route)
    for subscription in service.handled:
        routes.setdefault(subscription.queue_name, set()).update(subscription.routes)
    return routes


def _wait(chain: _Chain, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    woken, patience = threading.Event(), Patience()
    asked_at: dict[str, float] = {}
    """When the services were last asked to report on each token."""

    with ExitStack() as stack:
        listeners = [service.waiting.listener for service in chain.services]
        for service, listener in zip(chain.services, listeners, strict=True):
            stack.enter_context(
                listener.following(progress_topic(service.full_name), woken.set, asked_at.__contains__)
            )
        while True:
            woken.clear()  # before the look, so that a commit during it is not missed
            is_last_look, progress = time.monotonic() >= deadline, len(chain.settlements)
            try:
                if chain.look() or is_last_look:
                    return
                will_be_woken = not chain.expects_silent_change and all(one.is_listening for one in listeners)
            except DatabaseError as error:
                if is_last_look:
                    raise Unsettled(
                        f"cannot tell whether {chain.first_id!r} has settled: {summary(error)}",
                        chain.first_id,
                    ) from error
                will_be_woken = False
            _ask_for_reports(chain, asked_at)
            time.sleep(_LEAST_GAP)
            pause = min(patience.next(will_be_woken), deadline - time.monotonic())
            if woken.wait(pause) or len(chain.settlements) > progress:
                patience.reset()


def _ask_for_reports(chain: _Chain, asked_at: dict[str, float]) -> None:
    now = time.monotonic()
    for token in {token_of(message.chain_id) for message in chain.open_messages}:
        if token not in asked_at or now - asked_at[token] > WATCH_LASTS / 2:
            asked_at[token] = now
            for service in chain.services:
                service.wakeups.announce(service.database, watch_topic(service.full_name), token)


def _explain(chain: _Chain, timeout: float) -> Unsettled:
    when = "cannot settle" if chain.dead_end else f"has not settled within {timeout:g} s"
    start = f"the message {chain.first_id!r} {when}"
    if not chain.messages:
        names = ", ".join(service.name for service in chain.services)
        return Unsettled(
            f"{start}: none of {names} has written or received it; commit its transaction, and name its producer",
            chain.first_id,
        )
    blocker = chain.dead_end or chain.open_messages[0]
    what = "it" if blocker.id == chain.first_id else f"it caused {blocker.type} {blocker.id!r}, which"
    waits = [
        wait
        for journey in trace(blocker.id, *chain.services, by="id").messages
        if journey.source == blocker.source
        for wait in journey.waits
    ]
    if not waits:
        return Unsettled(f"{start}: {what} is awaited by {', '.join(sorted(blocker.awaited))}", blocker.id)
    wait = min(waits, key=lambda one: (one.state not in ("dead", "held"), one.fix is None))
    fix = f"; fix: {wait.fix}" if wait.fix else ""
    return Unsettled(f"{start}: {what} waits in {wait.service}, where {wait.why}{fix}", blocker.id, wait)
