"""Subscriptions that wait for history, and putting that history ahead of their live messages.

While a subscription has a row in `fills` it handles nothing. An inbox is handled in the order of its numbers,
which are given on arrival. So a waiting message gets its right place by arriving again, under a new number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from dostavka.errors import Superseded
from dostavka.store import gaps, inbox, owned
from dostavka.store.holds import absent
from dostavka.store.records import RESENT, Arrival, State
from dostavka.store.sql import Row, Sql

_BYTES_AT_ONCE = 16 << 20
_INBOX = f"subscription = :subscription AND state IN ({', '.join(f'{state:d}' for state in State)})"

# What has happened to an inbox message so far. It keeps these under its new number.
_STANDING = (
    "state",
    "attempts",
    "suspicion",
    "passed",
    "reason",
    "error",
    "due_at",
    "failed_at",
    "received_at",
    "written_at",
    "announce_at",
)
# The tables that name a waiting message by its number.
_REFERRING = [
    table
    for name, table in owned.OF_SUBSCRIPTIONS.items()
    if "seq" in table.columns
    and name not in ("inbox", "receipts", "handled", "unflushed", "rewinds", "throttled")
]
# What a subscription has learnt from its messages, and learns anew in a rebuild. A processor's idle clock
# runs on, so that a wake which is still on its way cannot fire a new timer early.
_LEARNT = ("states", "late", "revisions")


class Purpose(StrEnum):
    """Why a subscription waits. The words are stored."""

    NEW = "new"
    GAP = "gap"
    FILL = "fill"
    REBUILD = "rebuild"
    RENAME = "rename"


class Fill(NamedTuple):
    purpose: Purpose
    began_at: float
    live_since: float
    """A message that arrived from then on, and is no part of the history, must follow the history."""
    origin: str | None
    """For a rename, the subscription whose rows it waits for."""
    progress: dict[str, Any]
    """Empty until an operator's command has begun on it."""


def begin(
    sql: Sql,
    subscription: str,
    purpose: Purpose,
    *,
    origin: str | None = None,
    live_since: float | None = None,
) -> None:
    """Make a subscription wait, unless it does already. `live_since` is by default now."""
    sql.run(
        "INSERT INTO {fills} (subscription, purpose, began_at, live_since, origin, progress)"
        " VALUES (:subscription, :purpose, {now}, "
        + ("{now}" if live_since is None else ":live_since")
        + ", :origin, :progress) "
        + sql.dialect.upsert(["subscription"]),
        subscription=subscription,
        purpose=str(purpose),
        live_since=live_since,
        origin=origin,
        progress="{}",
    )


def read_all(sql: Sql) -> dict[str, Fill]:
    rows = sql.rows("SELECT subscription, purpose, began_at, live_since, origin, progress FROM {fills}")
    return {
        name: Fill(Purpose(purpose), began_at, live_since, origin, from_json(progress))
        for name, purpose, began_at, live_since, origin, progress in rows
    }


def being_renamed(sql: Sql) -> set[str]:
    """Both names of each subscription that is between two."""
    return {name for target, fill in read_all(sql).items() if fill.origin for name in (target, fill.origin)}


def awaits_resend(sql: Sql, subscription: str) -> bool:
    """Whether the history that it waits for may come through its queue, behind any number of live messages."""
    return sql.exists(
        "{fills} WHERE subscription = :name AND runner IS NULL AND origin IS NULL", name=subscription
    )


def is_rebuilding(sql: Sql, subscription: str) -> bool:
    rebuilds = f"{{fills}} WHERE subscription = :name AND purpose = '{Purpose.REBUILD}'"
    return sql.exists(rebuilds, name=subscription)


def take(sql: Sql, subscription: str, runner: str, purpose: Purpose, origin: str | None = None) -> None:
    """Become the one command that works on a fill. Any other stops at its next batch."""
    sql.run(
        "UPDATE {fills} SET runner = :runner, purpose = :purpose, origin = :origin WHERE subscription = :name",
        runner=runner,
        purpose=str(purpose),
        origin=origin,
        name=subscription,
    )


def save_progress(sql: Sql, subscription: str, runner: str, progress: dict[str, Any]) -> None:
    """In the transaction that makes the progress. Raises `Superseded` if another command has taken over."""
    if not sql.run(
        "UPDATE {fills} SET progress = :progress WHERE subscription = :name AND runner = :runner",
        progress=to_json(progress).decode(),
        name=subscription,
        runner=runner,
    ):
        raise Superseded


def end(sql: Sql, subscription: str) -> None:
    sql.run("DELETE FROM {fills} WHERE subscription = :name", name=subscription)


def place(sql: Sql, subscription: str, arrivals: Sequence[Arrival]) -> int:
    """Put messages at the end of the inbox, in this order. Return how many of them are new to it.

    One that waits there already is moved, and one that has been handled or discarded is left out.
    """
    if not arrivals:
        return 0
    with sql.transaction():
        sql.dialect.lock_arrivals(sql, subscription)
        receipts = _receipts(sql, subscription, arrivals)
        waiting = _standings(sql, subscription, [seq for seq, _ in receipts.values()])
        if not waiting:
            return inbox.receive(sql, subscription, arrivals)

        moving = {identity: receipt for identity, receipt in receipts.items() if receipt[0] in waiting}
        sql.dialect.delete(sql, "{inbox}", _INBOX, list(waiting), subscription=subscription)
        delete_receipts(sql, subscription, list(moving.values()))
        # However old a waiting message is, it is known not to have been handled.
        arrivals = [
            replace(one, reason=None, error=None) if (one.id, one.source) in moving else one
            for one in arrivals
        ]
        stored = inbox.receive(sql, subscription, arrivals)

        renewed = _receipts(sql, subscription, arrivals)
        _renumber(
            sql, subscription, {seq: renewed[identity][0] for identity, (seq, _) in moving.items()}, waiting
        )
    return stored - len(moving)


def _receipts(sql: Sql, subscription: str, arrivals: Sequence[Arrival]) -> dict[Row, tuple[int, float]]:
    """The number and time of each message's receipt, by its id and source."""
    identities = {(arrival.id, arrival.source) for arrival in arrivals}
    found = receipts_with_ids(sql, subscription, [arrival.id for arrival in arrivals])
    return {identity: receipt for identity, receipt in found.items() if identity in identities}


def receipts_with_ids(sql: Sql, subscription: str, ids: list[str]) -> dict[Row, tuple[int, float]]:
    # Given the subscription too, a planner with old statistics may read all of its receipts.
    rows = sql.rows("SELECT subscription, id, source, seq, at FROM {receipts} WHERE id IN :ids", ids=ids)
    return {(id, source): (seq, at) for owner, id, source, seq, at in rows if owner == subscription}


def delete_receipts(sql: Sql, subscription: str, receipts: list[tuple[int, float]]) -> None:
    """`receipts` has the number and time of each."""
    if receipts:
        gaps.note_rearranged(sql, subscription)
        these, values = sql.dialect.among([seq for seq, _ in receipts])
        sql.run(
            f"DELETE FROM {{receipts}} WHERE subscription = :subscription AND at BETWEEN :first AND :last AND {these}",
            subscription=subscription,
            first=min(at for _, at in receipts),
            last=max(at for _, at in receipts),
            **values,
        )


def _standings(sql: Sql, subscription: str, seqs: list[int]) -> dict[int, dict[str, Any]]:
    """Those of these messages that are in the inbox."""
    if not seqs:
        return {}
    these, values = sql.dialect.among(seqs)
    rows = sql.rows(
        f"SELECT seq, {', '.join(_STANDING)} FROM {{inbox}} WHERE {_INBOX} AND {these}",
        subscription=subscription,
        **values,
    )
    standings = {seq: dict(zip(_STANDING, standing, strict=True)) for seq, *standing in rows}
    for standing in standings.values():
        # A throttled message is taken to be the first of its key, which under its new number it may not be.
        if standing["state"] == State.THROTTLED:
            standing["state"] = int(State.READY)
    return standings


def waiting_among(sql: Sql, subscription: str, seqs: list[int]) -> set[int]:
    return set(_standings(sql, subscription, seqs))


def delete_waiting(sql: Sql, subscription: str, seqs: list[int]) -> None:
    """Their holds are lifted by the subscription's next sweep."""
    if seqs:
        sql.dialect.delete(sql, "{inbox}", _INBOX, seqs, subscription=subscription)


def delete_references(sql: Sql, subscription: str, seqs: list[int]) -> None:
    """Delete the journal and the steps of messages whose receipts go, since nothing could find them again."""
    for table in _REFERRING if seqs else ():
        if table is not owned.HOLDS:  # lifting one also frees the messages behind it
            these, values = sql.dialect.among(seqs)
            sql.run(
                f"DELETE FROM {table.name} WHERE {table.column} = :owner AND {these}",
                owner=subscription,
                **values,
            )


def _renumber(
    sql: Sql, subscription: str, numbers: dict[int, int], standings: dict[int, dict[str, Any]]
) -> None:
    """Give the messages that have arrived again their attempts, errors, holds and journal."""
    sql.many(
        f"UPDATE {{inbox}} {{by_key}} SET {', '.join(f'{name} = :{name}' for name in _STANDING)}"
        f" WHERE {_INBOX} AND seq = :seq",
        [
            standing | {"subscription": subscription, "seq": numbers[seq]}
            for seq, standing in standings.items()
            if standing["attempts"] or standing["suspicion"] or standing["reason"]
        ],
    )
    these, values = sql.dialect.among(list(numbers))
    for table in _REFERRING:
        mine = f"{table.column} = :owner"
        found = sql.column(
            f"SELECT DISTINCT seq FROM {table.name} WHERE {mine} AND {these}", owner=subscription, **values
        )
        sql.many(
            f"UPDATE {table.name} SET seq = :new WHERE {mine} AND seq = :old",
            [{"owner": subscription, "old": seq, "new": numbers[seq]} for seq in found],
        )


def put_live_last(sql: Sql, subscription: str, live_since: float, own_types: list[str]) -> None:
    """Move the live messages behind the history, with those that the subscription has sent to itself."""
    is_live = f"received_at >= :since AND NOT ({sql.dialect.contains('properties', ':mark')})"
    condition = f"({is_live} OR type IN :types)" if own_types else is_live
    _put_last(sql, subscription, condition, since=live_since, mark=f'"{RESENT}"'.encode(), types=own_types)


def put_all_last(sql: Sql, subscription: str) -> None:
    """Give all its waiting messages higher numbers than any other subscription's have so far."""
    _put_last(sql, subscription, "1 = 1")


def _put_last(sql: Sql, subscription: str, condition: str, **values: Any) -> None:
    # One transaction, in which nothing arrives: a newcomer would get ahead of those that are yet to be moved.
    with sql.transaction():
        sql.dialect.lock_arrivals(sql, subscription)
        newest = max(
            sql.value(
                f"SELECT max(seq) FROM {{inbox}} WHERE subscription = :subscription AND state = {state:d}",
                subscription=subscription,
            )
            or 0
            for state in State
        )
        where = f"subscription = :subscription AND seq <= :newest AND {condition}"
        for page in owned.in_order(
            sql, "{inbox}", where, "seq, size", subscription=subscription, newest=newest, **values
        ):
            step = max(1, _BYTES_AT_ONCE // max(1, *(size for _, size in page)))
            for start in range(0, len(page), step):
                place(
                    sql,
                    subscription,
                    _as_arrivals(sql, subscription, [seq for seq, _ in page[start : start + step]]),
                )


def _as_arrivals(sql: Sql, subscription: str, seqs: list[int]) -> list[Arrival]:
    these, values = sql.dialect.among(seqs)
    correlation_id = (
        "SELECT r.correlation_id FROM {receipts} r"
        " WHERE r.id = m.id AND r.subscription = m.subscription AND r.source = m.source"
    )
    rows = sql.rows(
        f"SELECT id, source, type, message_key, ({correlation_id}), body, properties, written_at FROM {{inbox}} m"
        f" WHERE {_INBOX} AND {these} ORDER BY seq",
        subscription=subscription,
        **values,
    )
    return [replace(Arrival(*row), written_at=written_at) for *row, written_at in rows]


def first_messages(sql: Sql, subscription: str, own_types: list[str]) -> dict[str, str]:
    """The id of the oldest message that the subscription remembers from each source."""
    rows = "FROM {receipts} WHERE subscription = :subscription AND type <> ''"
    if own_types:
        rows += " AND type NOT IN :types"
    firsts = sql.column(f"SELECT min(seq) {rows} GROUP BY source", subscription=subscription, types=own_types)
    if not firsts:
        return {}
    statement = "SELECT source, id FROM {receipts} WHERE subscription = :subscription AND seq IN :seqs"
    return dict(sql.rows(statement, subscription=subscription, seqs=firsts))


def reset(sql: Sql, subscription: str, own_types: list[str]) -> Iterator[int]:
    """Forget what a subscription has handled and learnt. What waits stays, and what was discarded stays so."""
    if own_types:
        where = "subscription = :subscription AND type IN :types"
        for page in owned.in_order(sql, "{inbox}", where, "seq", subscription=subscription, types=own_types):
            delete_waiting(sql, subscription, [seq for (seq,) in page])
    gaps.note_rearranged(sql, subscription)
    tables = owned.OF_SUBSCRIPTIONS
    was_discarded = "SELECT count(*) FROM {journal} j WHERE j.seq = {receipts}.seq AND j.event = 'discarded'"
    yield from owned.delete(
        sql, tables["receipts"], subscription, f"{_is_settled('{receipts}')} AND ({was_discarded}) = 0"
    )
    yield from owned.delete(
        sql, tables["journal"], subscription, f"{_is_settled('{journal}')} AND event <> 'discarded'"
    )
    yield from owned.delete(sql, tables["steps"], subscription, _is_settled("{steps}"))
    for name in _LEARNT:
        yield from owned.delete(sql, tables[name], subscription)


def _is_settled(table: str) -> str:
    return "AND " + absent("{inbox}", f"m.subscription = {table}.subscription AND m.seq = {table}.seq")
