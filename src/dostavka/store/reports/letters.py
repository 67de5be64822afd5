"""Rows that are still in an outbox or an inbox: reading them, and repairing the outbox's dead letters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dostavka.store.holds import Line
from dostavka.store.reports.counts import entered, is_outbox
from dostavka.store.sql import Row, Sql

_PAGE = 2000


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


def _select(line: Line) -> str:
    return (
        f"SELECT seq, state, id, source, type, message_key, attempts, {entered(line)}, failed_at, due_at,"
        f" reason, error FROM {line.table} WHERE {line.rows}"
    )


def pending(sql: Sql, line: Line, seqs: list[int]) -> dict[int, Pending]:
    """Those of these rows that are still there, in whatever state."""
    if not seqs:
        return {}
    rows = sql.rows(
        f"{_select(line)} AND state IN (0, 1, 2, 3, 4) AND seq IN :seqs", name=line.name, seqs=seqs
    )
    return {row[0]: Pending(*row) for row in rows}


def dead(sql: Sql, line: Line) -> Iterator[Pending]:
    """A line's dead letters in order, read a page at a time."""
    after = -1
    while rows := sql.rows(
        f"{_select(line)} AND state = 2 AND seq > :after ORDER BY seq {sql.dialect.first(_PAGE)}",
        name=line.name,
        after=after,
    ):
        yield from (Pending(*row) for row in rows)
        after = rows[-1][0]


def content(sql: Sql, line: Line, seq: int) -> tuple[bytes, Any] | None:
    """A row's body, with the JSON of its headers (outbox) or its properties (inbox)."""
    row = sql.row(
        f"SELECT body, {'headers' if is_outbox(line) else 'properties'} FROM {line.table}"
        f" WHERE {line.rows} AND state IN (0, 1, 2, 3, 4) AND seq = :seq",
        name=line.name,
        seq=seq,
    )
    return None if row is None else (as_bytes(row[0]), row[1])


def as_bytes(body: Any) -> bytes:
    """SQLite keeps a hand-written row's body as the text that it was given."""
    return body.encode() if isinstance(body, str) else bytes(body)


def journal(sql: Sql, seq: int, limit: int = 200) -> list[Row]:
    """The time, attempt, event, error and traceback of a message's latest entries, oldest first."""
    return sql.rows(
        f"SELECT at, attempt, event, error, detail FROM {{journal}} WHERE seq = :seq ORDER BY entry DESC LIMIT {limit:d}",
        seq=seq,
    )[::-1]


def was_seen(sql: Sql, message_id: str) -> bool:
    """Whether a message with this id has been received or sent here, or waits to be sent again."""
    return any(
        sql.rows(f"SELECT 1 FROM {table} WHERE id = :id LIMIT 1", id=message_id)
        for table in ("{receipts}", "{sent}", "{outbox}")
    )


def revive_outgoing(sql: Sql, service: str, seq: int) -> bool:
    """It keeps its number and its hold, so its key's later messages still follow it."""
    return bool(
        sql.run(
            "UPDATE {outbox} SET state = 0, attempts = 0, due_at = NULL, reason = NULL, error = NULL"
            " WHERE service = :service AND state = 2 AND seq = :seq",
            service=service,
            seq=seq,
        )
    )


def remove_outgoing(sql: Sql, service: str, seq: int) -> bool:
    """Then call `holds.release`."""
    return bool(
        sql.run(
            "DELETE FROM {outbox} WHERE service = :service AND state = 2 AND seq = :seq",
            service=service,
            seq=seq,
        )
    )
