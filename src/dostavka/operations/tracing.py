"""`trace`: follows messages through the databases of one or several services."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

from dostavka.contracts import stored_key
from dostavka.declarations.declaration import Declaration
from dostavka.operations.common import (
    OperationError,
    command,
    maybe_moment,
    moment,
    run,
    short_name,
    split_key,
    subscription_name,
)
from dostavka.operations.journeys import Caused, Journey, Reception, Trace, timeline
from dostavka.operations.letters import Entry, history
from dostavka.operations.waits import Scene, Wait
from dostavka.store import holds, inbox
from dostavka.store.records import State, route_to, split_route
from dostavka.store.reports import letters, search
from dostavka.store.reports.search import Receipt, Written
from dostavka.store.sql import Sql

MAX_LIMIT = 1000
_CAUSED = 1000


@dataclass
class _Facts:
    producer: Declaration | None = None
    rows: list[Written] = field(default_factory=list)
    wait: Wait | None = None
    receipts: list[Receipt] = field(default_factory=list)
    receptions: dict[str, Reception] = field(default_factory=dict)

    @property
    def first(self) -> Written | Receipt:
        """The original rather than a resent copy, which is written later and routed to one queue."""
        return min(self.rows, key=lambda row: row.created_at) if self.rows else self.receipts[0]

    @property
    def began(self) -> tuple[float, int]:
        first = self.first
        return first.created_at if isinstance(first, Written) else first.at, first.seq

    @property
    def sent_at(self) -> float | None:
        return min((row.sent_at for row in self.rows if row.sent_at is not None), default=None)


_Found = defaultdict[tuple[str, str], _Facts]


def trace(
    term: object,
    *services: Declaration,
    by: Literal["id", "key", "correlation"] | None = None,
    limit: int = 50,
) -> Trace:
    """The latest messages whose id, key (in any key space) or correlation id is `term`."""
    if not services:
        raise OperationError("name the services to look in, as in trace(message_id, shop, catalog)")
    if by not in (None, *search.KINDS) or not 1 <= limit <= MAX_LIMIT:
        raise OperationError(f"by must be one of {', '.join(search.KINDS)}, and limit from 1 to {MAX_LIMIT}")
    text = stored_key(term)
    scenes = [run(service, Scene, service) for service in dict.fromkeys(services)]
    times: dict[str, float] = {}
    for scene in scenes:
        service, kinds = scene.service, [by] if by else search.KINDS
        for message_id, at in run(
            service, search.find, service.full_name, scene.queues, text, kinds, limit + 1
        ):
            times[message_id] = min(at, times.get(message_id, at))
    if not times:
        return Trace(text, (), False)
    # A chain's first message is what a search for its id is after, however long the chain has grown.
    ids = sorted(times, key=lambda one: (one != text, -times[one]))[:limit]

    # Producers first: a message that moves on meanwhile is then found further along, never nowhere.
    found: _Found = defaultdict(_Facts)
    for read in (_read_written, _read_received):
        for scene in scenes:
            run(scene.service, read, scene, ids, found)
    chains = sorted({facts.first.correlation_id or facts.first.id for facts in found.values()})
    caused: dict[str | None, dict[str, Caused]] = defaultdict(dict)
    for service in (scene.service for scene in scenes if scene.queues and chains):
        for row in run(service, search.caused, service.full_name, ids, chains, _CAUSED):
            caused[row.causation_id][row.id] = Caused(row.id, row.type, service.name, moment(row.created_at))
    journeys = [
        _journey(source, facts, scenes, sorted(caused[message_id].values(), key=lambda one: one.at))
        for (source, message_id), facts in sorted(found.items(), key=lambda item: item[1].began)
    ]
    return Trace(text, tuple(journeys), len(times) > limit)


def has_handled(
    service: Declaration, message_id: str, *, subscription: str | None = None, source: str | None = None
) -> bool:
    """Whether a subscription, by default the one named after the service, has committed a message's effect."""

    def read(sql: Sql) -> bool:
        queue = f"{service.namespace}.{subscription_name(sql, service, subscription or service.name)}"
        receipts = search.receipts(sql, [queue], [stored_key(message_id)])
        return any(
            not letters.pending(sql, holds.inbox_line(queue), [receipt.seq])
            and _end(sql, receipt, history(sql, receipt.seq))[0] == "handled"
            for receipt in receipts
            if source in (None, receipt.source)
        )

    return run(service, read)


def _read_written(sql: Sql, scene: Scene, ids: list[str], found: _Found) -> None:
    service = scene.service
    rows = search.written(sql, service.full_name, ids)
    unsent = [row.seq for row in rows if row.sent_at is None and row.due_at is None]
    pending = letters.pending(sql, scene.lines[None], unsent)
    for row in rows:
        facts = found[row.source or service.name, row.id]
        facts.producer = service
        facts.rows.append(row)
        if row.due_at is not None:
            facts.wait = scene.scheduled(row.due_at)
        elif row.sent_at is None and row.seq in pending:
            facts.wait = scene.pending(sql, None, pending[row.seq])


def _read_received(sql: Sql, scene: Scene, ids: list[str], found: _Found) -> None:
    for receipt in search.receipts(sql, scene.queues, ids):
        name = short_name(scene.service, receipt.subscription)
        row = letters.pending(sql, scene.lines[name], [receipt.seq]).get(receipt.seq)
        entries, wait, handled_at = history(sql, receipt.seq), None, None
        if row is None and inbox.is_unflushed(sql, receipt.seq):
            state, wait = "waiting", scene.committing()
        elif row is None:
            state, handled_at = _end(sql, receipt, entries)
        else:
            state, wait = "dead" if row.state == State.DEAD else "waiting", scene.pending(sql, name, row)
        facts = found[receipt.source, receipt.id]
        facts.receipts.append(receipt)
        facts.receptions[receipt.subscription] = Reception(
            scene.service.name, name, state, moment(receipt.at), maybe_moment(handled_at), entries, wait
        )


def _end(sql: Sql, receipt: Receipt, entries: tuple[Entry, ...]) -> tuple[str, float | None]:
    """How a message left the inbox. Only the record that its handler's transaction wrote proves it handled."""
    if entries and entries[-1].event == "discarded":
        return "discarded", None
    at = search.handled_at(sql, receipt)
    return "forgotten" if at is None else "handled", at


def _journey(source: str, facts: _Facts, scenes: list[Scene], caused: list[Caused]) -> Journey:
    first, producer, wait = facts.first, facts.producer, facts.wait
    written = first if isinstance(first, Written) else None
    receptions = dict(facts.receptions)
    if written and producer:
        exchange, routing_key = split_route(written.route)
        route = route_to(producer.namespace if exchange is None else exchange, routing_key)
        for scene in scenes:
            for one in scene.service.handled:
                if route not in one.routes or one.queue_name in receptions:
                    continue
                late = None
                if facts.sent_at is not None and wait is None:
                    late = scene.not_received(one.name, producer.name, written.created_at, facts.sent_at)
                elif wait is not None and wait.state == "unrouted":
                    wait = replace(wait, service=scene.service.name, fix=command("setup"))
                receptions[one.queue_name] = Reception(
                    scene.service.name, one.name, "not_received", wait=late
                )
    journey = Journey(
        first.id,
        source,
        first.type,
        *split_key(first.key),
        correlation_id=first.correlation_id,
        causation_id=written.causation_id if written else None,
        producer=producer.name if producer else None,
        committed_at=moment(written.created_at) if written else None,
        confirmed_at=maybe_moment(facts.sent_at),
        wait=wait,
        receptions=tuple(receptions[name] for name in sorted(receptions)),
        caused=tuple(caused),
        timeline=(),
    )
    return replace(journey, timeline=timeline(journey, bool(producer and producer.broker)))
