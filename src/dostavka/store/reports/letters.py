"""Rows that are still in an outbox or an inbox: reading them, and an operator's repairs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from dostavka.store.holds import QueueTable
from dostavka.store.records import State
from dostavka.store.reports.counts import entered, is_outbox
from dostavka.store.sql import Row, Sql

_PAGE = 1000

# The key of a queue table has the state before the number, so a lookup by number must name the states.
_ANY_STATE = f"state IN ({', '.join(f'{state:d}' for state in State)})"
_DEAD = f"state = {State.DEAD:d}"
_WAITING = f"state = {State.WAITING:d}"
# A retry that has fallen due is ready again, and keeps its reason until that attempt has ended.
_RETRYING = f"state IN ({State.READY:d}, {State.WAITING:d}) AND reason IS NOT NULL"


@dataclass(frozen=True, slots=True)
class Pending:
    seq: int
    state: int
    id: str
    source: str | None
    type: str
    key: str | None
    attempts: int
    entered_at: float
    failed_at: float | None
    due_at: float | None
    reason: str | None
    error: str | None


def _columns(queue_table: QueueTable) -> str:
    return f"seq, state, id, source, type, message_key, attempts, {entered(queue_table)}, failed_at, due_at, reason, error"


def pending(sql: Sql, queue_table: QueueTable, seqs: list[int]) -> dict[int, Pending]:
    """Those of these rows that are still there, in whatever state."""
    return _by_number(sql, queue_table, _ANY_STATE, seqs)


def _by_number(sql: Sql, queue_table: QueueTable, condition: str, seqs: list[int]) -> dict[int, Pending]:
    found: dict[int, Pending] = {}
    # Given only a list, a planner without statistics reads the whole queue. So each statement has a short range.
    for _, near in groupby(sorted(seqs), lambda seq: seq // _PAGE):
        these, values = sql.dialect.among(list(near))
        rows = sql.rows(
            f"SELECT {_columns(queue_table)} FROM {queue_table.table} WHERE {queue_table.rows} AND {condition} AND {these}",
            name=queue_table.name,
            **values,
        )
        found |= {row[0]: Pending(*row) for row in rows}
    return found


def dead(sql: Sql, queue_table: QueueTable, seqs: range) -> Iterator[tuple[Pending, str | None]]:
    """The dead letters with these numbers in order, each with its last traceback, read a page at a time."""
    traceback = f"(SELECT j.detail FROM {{journal}} j WHERE j.seq = m.seq ORDER BY j.entry + 0 DESC {sql.dialect.limit(1)})"
    start = seqs.start
    while rows := sql.rows(
        f"SELECT {_columns(queue_table)}, {'NULL' if is_outbox(queue_table) else traceback} FROM {queue_table.table} m"
        f" WHERE {queue_table.rows} AND {_DEAD} AND seq >= :start AND seq < :stop ORDER BY seq {sql.dialect.first(_PAGE)}",
        name=queue_table.name,
        start=start,
        stop=seqs.stop,
    ):
        yield from ((Pending(*row[:-1]), row[-1]) for row in rows)
        start = rows[-1][0] + 1


def retrying(sql: Sql, queue_table: QueueTable, seqs: range) -> list[Pending]:
    """The rows with these numbers that have failed and will be tried again, in order.

    Those that are due lie among the whole backlog, so they are found through the holds on their keys.
    """
    within = "seq >= :start AND seq < :stop"
    bounds = {"start": seqs.start, "stop": seqs.stop}
    waiting = sql.column(
        f"SELECT seq FROM {queue_table.table} WHERE {queue_table.rows} AND {_WAITING} AND {within}",
        name=queue_table.name,
        **bounds,
    )
    holding = sql.column(
        f"SELECT seq FROM {{holds}} WHERE owner = :owner AND {within}", owner=queue_table.owner, **bounds
    )
    found = _by_number(sql, queue_table, _RETRYING, sorted({*waiting, *holding}))
    return [found[seq] for seq in sorted(found)]


def content(sql: Sql, queue_table: QueueTable, seq: int) -> tuple[bytes, Any] | None:
    """A row's body, with the JSON of its headers (outbox) or its properties (inbox)."""
    row = sql.row(
        f"SELECT body, {'headers' if is_outbox(queue_table) else 'properties'} FROM {queue_table.table}"
        f" WHERE {queue_table.rows} AND {_ANY_STATE} AND seq = :seq",
        name=queue_table.name,
        seq=seq,
    )
    return None if row is None else (as_bytes(row[0]), row[1])


def as_bytes(body: Any) -> bytes:
    """SQLite keeps a hand-written row's body as the text that it was given."""
    return body.encode() if isinstance(body, str) else bytes(body)


def journal(sql: Sql, seq: int, limit: int = 200) -> list[Row]:
    """The time, attempt, event, error and traceback of a message's latest entries, oldest first."""
    return sql.rows(
        f"SELECT at, attempt, event, error, detail FROM {{journal}} WHERE seq = :seq"
        f" ORDER BY entry DESC {sql.dialect.limit(limit)}",
        seq=seq,
    )[::-1]


def repairs_since(sql: Sql, seqs: range, since: float) -> set[str]:
    """The journal's events other than failures, for the inbox messages with these numbers."""
    events = sql.column(
        "SELECT DISTINCT event FROM {journal} WHERE seq >= :start AND seq < :stop AND at >= :since AND error IS NULL",
        start=seqs.start,
        stop=seqs.stop,
        since=since,
    )
    return set(events)


def was_seen(sql: Sql, message_id: str) -> bool:
    """Whether a message with this id has been received or sent here, or waits to be sent again."""
    return any(
        sql.exists(f"{table} WHERE id = :id", id=message_id) for table in ("{receipts}", "{sent}", "{outbox}")
    )


def revive_outgoing(sql: Sql, service: str, seq: int) -> bool:
    """It keeps its number and its hold, so its key's later messages still follow it."""
    return bool(
        sql.run(
            f"UPDATE {{outbox}} {{by_key}} SET state = {State.READY:d}, attempts = 0, due_at = NULL,"
            " reason = NULL, error = NULL"
            f" WHERE service = :service AND {_DEAD} AND seq = :seq",
            service=service,
            seq=seq,
        )
    )


def remove_outgoing(sql: Sql, service: str, seq: int) -> bool:
    """Then call `holds.release`."""
    return bool(
        sql.run(
            f"DELETE FROM {{outbox}} WHERE service = :service AND {_DEAD} AND seq = :seq",
            service=service,
            seq=seq,
        )
    )


def make_due(sql: Sql, queue_table: QueueTable, seq: int) -> bool:
    """End a retry's pause. It keeps its hold, so its key's later messages still follow it."""
    return bool(
        sql.run(
            f"UPDATE {queue_table.table} {{by_key}} SET state = {State.READY:d}, due_at = NULL"
            f" WHERE {queue_table.rows} AND {_WAITING} AND seq = :seq",
            name=queue_table.name,
            seq=seq,
        )
    )


def remove_retrying(sql: Sql, queue_table: QueueTable, seq: int) -> bool:
    """An attempt that is running cannot commit once the row is gone. Then call `holds.release`."""
    statement = f"DELETE FROM {queue_table.table} WHERE {queue_table.rows} AND {_RETRYING} AND seq = :seq"
    return bool(sql.run(statement, name=queue_table.name, seq=seq))
