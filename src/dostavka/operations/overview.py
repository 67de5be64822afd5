"""The wider picture: who sends what to whom, rates and lag over time, and held keys."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime

from dostavka.contracts import spec_of
from dostavka.declarations.declaration import Declaration
from dostavka.operations.common import (
    OperationError,
    has_limits,
    moment,
    queue_tables,
    run,
    subscription_name,
)
from dostavka.operations.letters import DeadLetter, RetryingMessage, as_failed
from dostavka.operations.waits import Snapshot, Wait
from dostavka.store.records import split_key
from dostavka.store.reports import counts, letters, progress
from dostavka.store.sql import Row, Sql

_SAMPLE = 5000
_ALL_ROWS = 2**62


@dataclass(frozen=True)
class MappedService:
    """One service on the map.

    Attributes:
        name: Its name.
        namespace: Its namespace.
        declared: The types in its `publishes=`.
        seen: The types among its latest messages.
        subscriptions: The types that each subscription handles.
    """

    name: str
    namespace: str
    declared: tuple[str, ...]
    seen: tuple[str, ...]
    subscriptions: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Flow:
    """One type's way from a producer to a subscription. An end is None if it is none of the services mapped.

    Attributes:
        type: The message type.
        producer: The service that sends it.
        service: The service that takes it.
        subscription: The subscription in which it does.
    """

    type: str
    producer: str | None
    service: str | None
    subscription: str | None


@dataclass(frozen=True)
class ServiceMap:
    """Who sends what to whom.

    Attributes:
        services: Each service, in the order given.
        flows: Every pair of a type's producer and subscription, within a namespace.
    """

    services: tuple[MappedService, ...]
    flows: tuple[Flow, ...]


@dataclass(frozen=True)
class Point:
    """One interval of an outbox's or a subscription's history.

    Attributes:
        at: The end of the interval.
        messages: How many were confirmed, or handled, in it.
        rate: The same, per second.
        lag: The longest wait among them, in seconds since the producer wrote the message. None if there were none.
        backlog: How many had been written and were not done at its end. For a subscription, a message is
            counted once it has arrived, back to when it was written.
    """

    at: datetime
    messages: int
    rate: float
    lag: float | None
    backlog: int = 0


@dataclass(frozen=True)
class HeldKey:
    """A key whose later messages wait for an earlier one.

    Attributes:
        service: The service in whose database it is held.
        subscription: None for the outbox.
        key: The key.
        key_space: Its space, if any.
        id: The id of the message that holds it.
        type: That message's type.
        since: When that message came to this inbox or outbox.
        behind: How many messages wait behind it.
        wait: Why that message waits.
        message: That message, if it has failed and has not been replayed since.
    """

    service: str
    subscription: str | None
    key: str | None
    key_space: str | None
    id: str
    type: str
    since: datetime
    behind: int
    wait: Wait
    message: DeadLetter | RetryingMessage | None


def service_map(*services: Declaration, offline: Collection[Declaration] = ()) -> ServiceMap:
    """Map which service sends which types to which subscriptions.

    Args:
        *services: The services to map.
        offline: Those of them to map from their code alone, without reading their databases.
    """
    mapped = tuple(
        MappedService(
            service.name,
            service.namespace,
            tuple(sorted({spec_of(contract).type for contract in service.publishes})),
            () if service in offline else _seen(service),
            {one.name: tuple(sorted(one.reader.types - one.internal)) for one in service.handled},
        )
        for service in services
    )
    flows = []
    for namespace in dict.fromkeys(one.namespace for one in mapped):
        here = [one for one in mapped if one.namespace == namespace]
        sent = [(kind, one.name) for one in here for kind in sorted({*one.declared, *one.seen})]
        taken = [
            (kind, one.name, name)
            for one in here
            for name, kinds in one.subscriptions.items()
            for kind in kinds
        ]
        for kind in sorted({row[0] for row in (*sent, *taken)}):
            producers: list[str | None] = [name for each, name in sent if each == kind]
            takers: list[tuple[str | None, str | None]] = [
                (one, name) for each, one, name in taken if each == kind
            ]
            flows += [
                Flow(kind, one, *taker) for one in producers or [None] for taker in takers or [(None, None)]
            ]
    return ServiceMap(mapped, tuple(flows))


def _seen(service: Declaration) -> tuple[str, ...]:
    """Without what its processors send to themselves."""
    internal = {kind for one in service.handled for kind in one.internal}
    return tuple(sorted(set(run(service, counts.recent_types, service.full_name, _SAMPLE)) - internal))


def series(
    service: Declaration, subscription: str | None = None, *, window: float = 900.0, points: int = 60
) -> list[Point]:
    """The recent rate, lag and backlog of a subscription or of the outbox, oldest first.

    They come from the history, so they need no running process and reach back as far as retention.

    Args:
        service: The service.
        subscription: One of its subscriptions, or None for its outbox.
        window: How many seconds to look back.
        points: Into how many equal intervals to divide them, up to 1,000.
    """
    if not 0 < window <= 1e9 or not 1 <= points <= 1000:
        raise OperationError("window must be seconds above zero, and points from 1 to 1000")

    def read(sql: Sql) -> list[Point]:
        name = None if subscription is None else subscription_name(sql, service, subscription)
        start, step = counts.now(sql) - window, window / points
        queue_table = queue_tables(sql, service)[name]
        moved = counts.moved(sql, queue_table, start, step, points)
        backlogs = progress.backlog_history(sql, queue_table, start, step, points)
        return [
            Point(moment(start + number * step), messages, messages / step, lag, backlog)
            for number, ((messages, lag), backlog) in enumerate(zip(moved, backlogs, strict=True), 1)
        ]

    return run(service, read)


def held_keys(
    service: Declaration,
    subscription: str | None = None,
    *,
    containing: str = "",
    limit: int = 100,
    offset: int = 0,
) -> list[HeldKey]:
    """List the keys that wait for a retrying or dead message, oldest first.

    Args:
        service: The service.
        subscription: Only this one's. By default the outbox's, and then every subscription's.
        containing: Only keys that have this text in them, in any case.
        limit: The most to return.
        offset: How many to skip first.
    """
    text = containing.casefold()

    def read(sql: Sql) -> list[HeldKey]:
        snapshot, end = Snapshot(sql, service), offset + limit
        names = list(snapshot.queue_tables)
        if subscription is not None:
            names = [subscription_name(sql, service, subscription)]

        def holds_in(name: str | None, limit: int) -> list[Row]:
            if has_limits(service, name):
                return counts.holds_of_failures(sql, snapshot.queue_tables[name].name, limit)
            return counts.holds(sql, snapshot.queue_tables[name], limit)

        # Filtered here, because each database has its own idea of case.
        matches: list[tuple[str | None, str, int]] = [
            (name, key, seq)
            for name in names
            for key, seq in holds_in(name, _ALL_ROWS if text else end)
            if text in split_key(key)[0].casefold()
        ]
        found: list[HeldKey] = []
        for name in names:
            if holds := {key: seq for place, key, seq in matches[offset:end] if place == name}:
                found += _held_in(sql, snapshot, name, holds)
        return found

    return run(service, read)


def _held_in(
    sql: Sql, snapshot: Snapshot, subscription: str | None, holds: dict[str, int]
) -> Iterator[HeldKey]:
    """`holds` has the number of the message that each stored key waits for."""
    service, queue_table = snapshot.service, snapshot.queue_tables[subscription]
    holders = letters.pending(sql, queue_table, list(holds.values()))
    behind = counts.behind(sql, queue_table, list(holds))
    for stored, seq in holds.items():
        if (holder := holders.get(seq)) is None:
            continue  # it is done, and its hold about to be lifted
        key, key_space = split_key(stored)
        yield HeldKey(
            service=service.name,
            subscription=subscription,
            key=key,
            key_space=key_space,
            id=holder.id,
            type=holder.type,
            since=moment(holder.entered_at),
            behind=behind[stored],
            wait=snapshot.pending(sql, subscription, holder),
            message=as_failed(sql, service, subscription, queue_table, holder),
        )
