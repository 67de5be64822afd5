"""Finding messages by id, key or correlation id, wherever they are."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from dostavka.store.holds import QueueTable, absent
from dostavka.store.records import SEPARATOR
from dostavka.store.sql import Row, Sql

# A key's space follows its value after the separator, so all of a value's spaces lie in one range.
_MATCHES = {
    "id": ("id = :term",),
    "key": ("message_key = :term", "message_key > :low AND message_key < :high"),
    "correlation": ("id = :term", "correlation_id = :term"),  # a chain is named after its first message
}
KINDS = tuple(_MATCHES)
MOST_CAUSED = 1000

WRITTEN_COLUMNS = (
    "seq, id, source, type, message_key, coalesce(route, type), correlation_id, causation_id, created_at"
)

# The history's key begins with its owner. Wrapping the owner keeps planners from walking all its rows.
_SERVICE = "coalesce(service, '') = :service"
_SUBSCRIPTIONS = "coalesce(subscription, '') IN :subscriptions"


@dataclass(frozen=True, slots=True)
class Written:
    """A row of `scheduled` (with `due_at`), the outbox (with neither time) or `sent` (with `sent_at`)."""

    seq: int
    id: str
    source: str | None
    type: str
    key: str | None
    route: str
    correlation_id: str | None
    causation_id: str | None
    created_at: float
    due_at: float | None
    sent_at: float | None


@dataclass(frozen=True, slots=True)
class Receipt:
    seq: int
    at: float
    subscription: str
    id: str
    source: str
    type: str
    key: str | None
    correlation_id: str | None


class Match(NamedTuple):
    """A message that a search has found. Matches sort by their time."""

    at: float
    seq: int
    id: str


class Unsent(NamedTuple):
    """What a search has found among a service's delayed and unsent messages."""

    matching: list[Written]
    caused: list[Written]


def find_unsent(
    sql: Sql, service: str, term: str, kinds: Collection[str], limit: int, causes: list[str]
) -> Unsent:
    """At least the oldest `limit` matches, and what the handlers of the messages with the ids `causes` wrote.

    The queue tables have no index for this, since writers would pay for it. So each is read once, for both.
    """
    is_match = " OR ".join(f"({match})" for match in _matches(kinds))
    is_caused = "causation_id IS NOT NULL AND causation_id IN :causes" if causes else "1 = 0"
    values = {"service": service, "causes": causes, **_term_values(term)}

    def read(place: str, condition: str) -> list[Row]:
        return sql.rows(
            f"SELECT CASE WHEN {is_caused} THEN 1 ELSE 0 END, CASE WHEN {is_match} THEN 1 ELSE 0 END, {WRITTEN_COLUMNS},"
            f" {place} WHERE service = :service AND ({condition})"
            f" ORDER BY 1 DESC, created_at, seq {sql.dialect.limit(limit + MOST_CAUSED)}",
            **values,
        )

    found = Unsent([], [])
    # In the order in which a row moves, so that one on the move is seen twice rather than missed.
    for place in ("due_at, NULL FROM {scheduled}", "NULL, NULL FROM {outbox}"):
        rows = read(place, f"{is_match} OR {is_caused}")
        caused = [Written(*columns) for was_caused, _, *columns in rows if was_caused]
        if len(caused) > MOST_CAUSED:  # a handler wrote so many that they have left the matches no room
            rows = read(place, is_match)
        found.caused.extend(caused[:MOST_CAUSED])
        found.matching.extend(Written(*columns) for _, matches, *columns in rows if matches)
    return found


def find_unhandled(
    sql: Sql, subscriptions: list[str], term: str, kinds: Collection[str], limit: int
) -> list[Match]:
    """The oldest matches that are still in an inbox, up to `limit` for each way of matching."""
    is_gone = absent("{inbox}", "m.subscription = r.subscription AND m.seq = r.seq")
    places = [
        f"min(at) FROM {{receipts}} r WHERE {_SUBSCRIPTIONS} AND {match} AND NOT ({is_gone})"
        for match in _matches(kinds)
    ]
    return _find(sql, places if subscriptions else [], "ASC", term, limit, subscriptions=subscriptions)


def find_latest(
    sql: Sql, service: str, subscriptions: list[str], term: str, kinds: Collection[str], limit: int
) -> list[Match]:
    """The latest matches that have been sent or received, up to `limit` for each way of matching."""
    places = [f"min(created_at) FROM {{sent}} WHERE {_SERVICE} AND {match}" for match in _matches(kinds)]
    if subscriptions:
        places += [
            f"min(at) FROM {{receipts}} WHERE {_SUBSCRIPTIONS} AND {match}" for match in _matches(kinds)
        ]
    return _find(sql, places, "DESC", term, limit, service=service, subscriptions=subscriptions)


def _matches(kinds: Collection[str]) -> list[str]:
    return list(dict.fromkeys(match for kind in kinds for match in _MATCHES[kind]))


def _term_values(term: str) -> dict[str, str]:
    return {"term": term, "low": term + SEPARATOR, "high": term + chr(ord(SEPARATOR) + 1)}


def _find(sql: Sql, places: list[str], order: str, term: str, limit: int, **values: Any) -> list[Match]:
    values |= _term_values(term)
    return [
        Match(at, seq, message_id)
        for place in places
        for message_id, seq, at in sql.rows(
            f"SELECT coalesce(id, ''), max(seq), {place} GROUP BY coalesce(id, '')"
            f" ORDER BY 3 {order}, 2 {order} {sql.dialect.limit(limit)}",
            **values,
        )
    ]


def sent(sql: Sql, service: str, ids: list[str]) -> list[Written]:
    """The history's rows for these ids."""
    return _sent(sql, service, "id IN :ids", 10 * len(ids) + 100, ids=ids)


def written_content(sql: Sql, service: str, message_id: str) -> list[Row]:
    """The source, body and headers of what a service wrote under an id. The unindexed outbox is read last."""
    for place in (
        f"{{sent}} WHERE {_SERVICE}",
        "{scheduled} WHERE service = :service",
        "{outbox} WHERE service = :service",
    ):
        statement = (
            f"SELECT source, body, headers FROM {place} AND id = :id ORDER BY seq + 0 {sql.dialect.limit(10)}"
        )
        if rows := sql.rows(statement, service=service, id=message_id):
            return rows
    return []


def sent_because_of(sql: Sql, service: str, ids: list[str], chains: list[str]) -> list[Written]:
    """What the handlers of these messages wrote and has been sent, within the chains of these correlation ids."""
    condition = "correlation_id IN :chains AND causation_id IN :ids"
    return _sent(sql, service, condition, MOST_CAUSED, ids=ids, chains=chains)


def _sent(sql: Sql, service: str, condition: str, limit: int, **values: Any) -> list[Written]:
    rows = sql.rows(
        f"SELECT {WRITTEN_COLUMNS}, NULL, at FROM {{sent}} WHERE {_SERVICE} AND {condition}"
        f" ORDER BY seq + 0 {sql.dialect.limit(limit)}",
        service=service,
        **values,
    )
    return [Written(*row) for row in rows]


def receipts(sql: Sql, subscriptions: list[str], ids: list[str]) -> list[Receipt]:
    if not subscriptions:
        return []
    rows = sql.rows(
        "SELECT seq, at, subscription, id, source, type, message_key, correlation_id FROM {receipts}"
        f" WHERE id IN :ids AND {_SUBSCRIPTIONS} ORDER BY seq + 0",
        ids=ids,
        subscriptions=subscriptions,
    )
    return [Receipt(*row) for row in rows]


def handled_at(sql: Sql, receipt: Receipt) -> float | None:
    """When the group that held this message committed. Ask only once its inbox row is gone."""
    # Without statistics PostgreSQL reads a whole range despite the limit, so the ranges start small.
    # The first begins before the receipt, since the server's clock may step back.
    for start, end in pairwise((-5, 5, 100, 3000, 100_000, 1e10)):
        at = sql.value(
            "SELECT at FROM {handled} WHERE subscription = :subscription AND at >= :start AND at < :end"
            f" AND first_seq <= :seq AND seq >= :seq AND seqs LIKE :pattern ORDER BY at {sql.dialect.first(1)}",
            subscription=receipt.subscription,
            start=receipt.at + start,
            end=receipt.at + end,
            seq=receipt.seq,
            pattern=f"%,{receipt.seq},%",
        )
        if at is not None:
            return float(at)
    return None


def first_hold(sql: Sql, queue_table: QueueTable, key: str) -> int | None:
    seq: int | None = sql.value(
        "SELECT min(seq) FROM {holds} WHERE owner = :owner AND message_key = :key",
        owner=queue_table.owner,
        key=key,
    )
    return seq
