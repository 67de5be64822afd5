"""`trace`: follows messages through the databases of one or several services."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dostavka.contracts import stored_key
from dostavka.declarations.declaration import Declaration
from dostavka.errors import clean
from dostavka.operations.common import (
    OperationError,
    command,
    maybe_moment,
    moment,
    run,
    short_name,
    spellings,
)
from dostavka.operations.journeys import Caused, Journey, Reception, StoredStep, Trace, timeline
from dostavka.operations.letters import history
from dostavka.operations.outcomes import ending_of
from dostavka.operations.waits import Snapshot, Wait
from dostavka.store import inbox, steps
from dostavka.store.records import State, split_key
from dostavka.store.reports import letters, search
from dostavka.store.reports.search import Match, Receipt, Unsent, Written
from dostavka.store.sql import Sql
from dostavka.transports.routing import Address

MAX_LIMIT = 1000
# A refusal is a handler's normal outcome. The reception's history tells it apart.
_STATES = {"handled": "handled", "refused": "handled", "discarded": "discarded", "unknown": "forgotten"}
_MOST_CAUSES = 5000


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
    offset: int = 0,
) -> Trace:
    """Follow messages from their producer's commit to each subscriber's, and say why they wait.

    Those that still wait in an inbox or outbox are chosen first, from the oldest, and then the others from the latest.

    Args:
        term: A message id, a key in any key space, or a correlation id.
        *services: The producer and the subscribers. Each knows only its own part.
        by: Which of the three `term` is; by default any.
        limit: The most messages to return, up to 1,000.
        offset: How many to skip first.
    """
    if not services:
        raise OperationError("name the services to look in, as in trace(message_id, shop, catalog)")
    if by not in (None, *search.KINDS) or not 1 <= limit <= MAX_LIMIT:
        raise OperationError(f"by must be one of {', '.join(search.KINDS)}, and limit from 1 to {MAX_LIMIT}")
    if offset < 0:
        raise OperationError("offset must be 0 or more")
    text = stored_key(term)
    snapshots = [run(service, Snapshot, service) for service in dict.fromkeys(services)]
    matches, unsent = _find(snapshots, text, [by] if by else search.KINDS, offset + limit + 1)
    if not (ids := matches[offset : offset + limit]):
        return Trace(text, (), False)

    # Producers first: a message that moves on meanwhile is then found further along, never nowhere.
    found: _Found = defaultdict(_Facts)
    for snapshot in snapshots:
        run(snapshot.service, _read_written, snapshot, ids, unsent[snapshot.service].matching, found)
    for snapshot in snapshots:
        run(snapshot.service, _read_received, snapshot, ids, found)
    chains = sorted({facts.first.correlation_id or facts.first.id for facts in found.values()})
    caused: dict[str | None, dict[str, Caused]] = defaultdict(dict)
    for service in (snapshot.service for snapshot in snapshots if snapshot.queues and chains):
        sent = run(service, search.sent_because_of, service.full_name, ids, chains)
        for row in unsent[service].caused + sent:
            caused[row.causation_id][row.id] = Caused(row.id, row.type, service.name, moment(row.created_at))
    journeys = [
        _journey(source, facts, snapshots, sorted(caused[message_id].values(), key=lambda one: one.at))
        for (source, message_id), facts in sorted(found.items(), key=lambda item: item[1].began)
    ]
    return Trace(text, tuple(journeys), len(matches) > offset + limit)


def trace_pasted(term: str, *services: Declaration, **options: Any) -> Trace:
    """`trace` for text that a person has pasted, which may have gained a space or an escape on the way."""
    for spelling in spellings(term):
        if (found := trace(spelling, *services, **options)).messages:
            return found
    return Trace(stored_key(term), (), False)


def _find(
    snapshots: list[Snapshot], text: str, kinds: Collection[str], limit: int
) -> tuple[list[str], dict[Declaration, Unsent]]:
    """The ids that match, most wanted first, and what each service has yet to send of them or because of them.

    The first `limit` ids are the same whatever the limit.
    """
    # Only a message that has left its outbox can have caused others. Knowing those first lets one pass
    # over each outbox find both the matches and the messages that were caused.
    causes = _ranked(text, *_find_in_history(snapshots, text, kinds, limit))[:limit][-_MOST_CAUSES:]
    unsent = {
        one.service: run(one.service, search.find_unsent, one.service.full_name, text, kinds, limit, causes)
        for one in snapshots
    }
    waiting = [Match(row.created_at, row.seq, row.id) for one in unsent.values() for row in one.matching]
    # The history is searched again, so that a message which left its outbox meanwhile is not missed.
    return _ranked(text, *_find_in_history(snapshots, text, kinds, limit), waiting), unsent


def _find_in_history(
    snapshots: list[Snapshot], text: str, kinds: Collection[str], limit: int
) -> tuple[list[Match], list[Match]]:
    """The oldest matches that wait in an inbox, and the latest that have been sent or received."""
    unhandled: list[Match] = []
    latest: list[Match] = []
    for snapshot in snapshots:
        service, queues = snapshot.service, snapshot.queues
        unhandled += run(service, search.find_unhandled, queues, text, kinds, limit)
        latest += run(service, search.find_latest, service.full_name, queues, text, kinds, limit)
    return unhandled, latest


def _ranked(
    text: str, unhandled: list[Match], latest: list[Match], unsent: Sequence[Match] = ()
) -> list[str]:
    # The oldest message that waits is the one that holds its key up.
    ids = dict.fromkeys(
        match.id for match in (*sorted(unhandled), *sorted(unsent), *sorted(latest, reverse=True))
    )
    # A chain's first message is what a search for its id is after, however long the chain has grown.
    return sorted(ids, key=lambda message_id: message_id != text)


def _read_written(
    sql: Sql, snapshot: Snapshot, ids: list[str], not_sent: list[Written], found: _Found
) -> None:
    service, wanted = snapshot.service, set(ids)
    rows = [row for row in not_sent if row.id in wanted] + search.sent(sql, service.full_name, ids)
    unsent = [row.seq for row in rows if row.sent_at is None and row.due_at is None]
    pending = letters.pending(sql, snapshot.queue_tables[None], unsent)
    for row in rows:
        facts = found[row.source or service.stored_name, row.id]
        facts.producer = service
        facts.rows.append(row)
        if row.due_at is not None:
            facts.wait = snapshot.scheduled(row.due_at)
        elif row.sent_at is None and row.seq in pending:
            facts.wait = snapshot.pending(sql, None, pending[row.seq])


def _read_received(sql: Sql, snapshot: Snapshot, ids: list[str], found: _Found) -> None:
    for receipt in search.receipts(sql, snapshot.queues, ids):
        name = short_name(snapshot.service, receipt.subscription)
        row = letters.pending(sql, snapshot.queue_tables[name], [receipt.seq]).get(receipt.seq)
        entries, wait, handled_at = history(sql, receipt.seq), None, None
        if row is None and inbox.is_unflushed(sql, receipt.seq):
            state, wait = "waiting", snapshot.committing()
        elif row is None:
            ending, handled_at = ending_of(sql, receipt)
            state = _STATES[ending]
        else:
            state, wait = "dead" if row.state == State.DEAD else "waiting", snapshot.pending(sql, name, row)
        facts = found[receipt.source, receipt.id]
        facts.receipts.append(receipt)
        facts.receptions[receipt.subscription] = Reception(
            snapshot.service.name,
            name,
            state,
            moment(receipt.at),
            maybe_moment(handled_at),
            entries,
            wait,
            _steps(sql, receipt),
        )


def _steps(sql: Sql, receipt: Receipt) -> tuple[StoredStep, ...]:
    rows = steps.of_message(sql, receipt.seq)
    return tuple(StoredStep(row.name, moment(row.at), row.attempt, clean(row.text)) for row in rows)


def _journey(source: str, facts: _Facts, snapshots: list[Snapshot], caused: list[Caused]) -> Journey:
    first, producer, wait = facts.first, facts.producer, facts.wait
    written = first if isinstance(first, Written) else None
    receptions = dict(facts.receptions)
    if written and producer:
        address = Address.of(written.route, producer.namespace)
        for snapshot in snapshots:
            for one in snapshot.service.handled:
                if one.queue_name in receptions or not address.matches_any(one.routes):
                    continue
                late = None
                if facts.sent_at is not None and wait is None:
                    late = snapshot.not_received(one.name, producer.name, written.created_at, facts.sent_at)
                elif wait is not None and wait.state == "unrouted":
                    wait = replace(wait, service=snapshot.service.name, fix=command("setup"))
                receptions[one.queue_name] = Reception(
                    snapshot.service.name, one.name, "not_received", wait=late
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
