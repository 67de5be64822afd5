"""What processors keep: each key's state and pending work, the idle clock, and late events.

Times here are whole microseconds, so that they compare alike in Python and in every database.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dostavka.store.inbox import all_ready
from dostavka.store.schema.v1 import TABLES
from dostavka.store.sql import Row, Sql

INTERNAL_KEY_SPACE = "dostavka.processor"
"""The key space of the messages that a processor sends to itself."""
SECOND = 1_000_000
MOST_CREDIT = 10 * SECOND
"""Nobody watched a longer stretch between two checks of the idle clock, so the rest of it does not count."""

_STATES = next(table for table in TABLES if table.name == "states")
_COLUMNS = "state, pending, due"
_STAGE = "subscription = :subscription AND stage = :stage"


class Stored(NamedTuple):
    """One key in one stage. `due` is when it wants waking, by the idle clock, and is cleared once it is woken."""

    state: str | None = None
    pending: str | None = None
    due: int | None = None


NOTHING = Stored()


def load(sql: Sql, subscription: str, stage: int, keys: list[str], lock: bool = True) -> dict[str, Stored]:
    # MySQL would also lock the gaps where new keys go, and every two workers would deadlock.
    locking = "{lock}" if lock and not sql.dialect.locks_gaps else ""
    among, listed = sql.dialect.among_keys(keys)
    rows = sql.rows(
        f"SELECT message_key, {_COLUMNS} FROM {{states}} WHERE {among} AND {_STAGE} {locking}",
        keys=listed,
        subscription=subscription,
        stage=stage,
    )
    return {row[0]: Stored(*row[1:]) for row in rows}


def save(sql: Sql, subscription: str, stage: int, changes: dict[str, Stored]) -> None:
    place = {"subscription": subscription, "stage": stage}
    if gone := [key for key, stored in changes.items() if stored == NOTHING]:
        among, listed = sql.dialect.among_keys(gone)
        sql.run(f"DELETE FROM {{states}} WHERE {among} AND {_STAGE}", keys=listed, **place)
    rows = [
        {"message_key": key, **place, **stored._asdict()}
        for key, stored in sorted(changes.items())
        if stored != NOTHING
    ]
    sql.dialect.upsert_rows(sql, _STATES, rows)


def page(sql: Sql, subscription: str, after: str, limit: int) -> list[Row]:
    """The key, stage, state and pending work of the next keys in order, with all the stages of each."""
    keys = sql.column(
        "SELECT DISTINCT message_key FROM {states} WHERE message_key > :after AND subscription = :subscription"
        f" ORDER BY message_key {sql.dialect.limit(limit)}",
        after=after,
        subscription=subscription,
    )
    return of_keys(sql, subscription, keys) if keys else []


def of_keys(sql: Sql, subscription: str, keys: list[str]) -> list[Row]:
    return sql.rows(
        "SELECT message_key, stage, state, pending FROM {states} WHERE message_key IN :keys"
        " AND subscription = :subscription ORDER BY message_key, stage",
        keys=keys,
        subscription=subscription,
    )


def next_due(sql: Sql, subscription: str) -> int | None:
    due: int | None = sql.value(
        "SELECT due FROM {states} WHERE subscription = :subscription AND due IS NOT NULL"
        f" ORDER BY due {sql.dialect.first(1)}",
        subscription=subscription,
    )
    return due


def take_due(sql: Sql, subscription: str, stage: int, idle: int, limit: int) -> list[str]:
    """The keys that want waking. Wake them in the same transaction, since nothing will ask again."""
    place = {"subscription": subscription, "stage": stage}
    keys = sql.column(
        f"SELECT message_key FROM {{states}} WHERE {_STAGE} AND due <= :idle"
        f" ORDER BY due {sql.dialect.first(limit)} {{skip_locked}}",
        idle=idle,
        **place,
    )
    if keys:
        among, listed = sql.dialect.among_keys(keys)
        sql.run(f"UPDATE {{states}} SET due = NULL WHERE {among} AND {_STAGE}", keys=listed, **place)
    return keys


def read_clock(sql: Sql, subscription: str) -> tuple[int, int, int]:
    """The idle time, when it was last checked, and the time now."""
    idle, checked_at, now = sql.rows(
        "SELECT max(idle), max(checked_at), {now} FROM {clocks} WHERE subscription = :subscription",
        subscription=subscription,
    )[0]
    return idle or 0, checked_at or 0, int(now * SECOND)


def move_clock(sql: Sql, subscription: str, checked_at: int, now: int, credit: int) -> None:
    """Of the processes that checked the same stretch of time, only one counts it."""
    if not checked_at:
        sql.run(
            "INSERT INTO {clocks} (subscription, idle, checked_at) VALUES (:subscription, 0, 0) "
            + sql.dialect.upsert(["subscription"]),
            subscription=subscription,
        )
    sql.run(
        "UPDATE {clocks} SET idle = idle + :credit, checked_at = :now"
        " WHERE subscription = :subscription AND checked_at = :checked_at",
        credit=credit,
        now=now,
        subscription=subscription,
        checked_at=checked_at,
    )


class Backlog(NamedTuple):
    """What a subscription still has to handle, apart from dead letters and what waits behind them."""

    first: int | None
    """The lowest number."""
    ready: float
    """For how many seconds the first ready message has been in the inbox."""
    unhandled: float | None
    """The same with retries counted. None while a key is being released, when it is not known."""


def backlog(sql: Sql, subscription: str, internal: list[str]) -> Backlog:
    heads = [
        f"(SELECT {value} FROM {{inbox}} WHERE {where} ORDER BY seq {sql.dialect.first(1)})"
        for value in ("seq", "{now} - received_at")
        for where in (all_ready(sql), "subscription = :subscription AND state = 1 AND type NOT IN :internal")
    ]
    # One statement, so one snapshot. A hold whose row no longer waits stands for those parked behind it.
    releasing, first_ready, first_retry, ready, retry = sql.rows(
        "SELECT (SELECT min(h.seq) FROM {holds} h WHERE h.owner = :subscription"
        " AND (SELECT count(*) FROM {holds} o JOIN {inbox} m ON m.seq = o.seq WHERE o.owner = :subscription"
        " AND o.message_key = h.message_key AND m.subscription = :subscription AND m.state IN (1, 2)"
        f" AND m.passed = 0) = 0), {', '.join(heads)}",
        subscription=subscription,
        internal=internal,
    )[0]
    first = min((seq for seq in (releasing, first_ready, first_retry) if seq is not None), default=None)
    return Backlog(first, ready or 0.0, max(0.0, ready or 0.0, retry or 0.0) if releasing is None else None)


def is_unsent(sql: Sql, namespace: str, types: list[str], seconds: float) -> bool:
    """Whether a message of these types has waited that long in an outbox of this database."""
    return sql.exists(
        "{outbox} WHERE state IN (0, 1) AND type IN :types AND created_at < {now} - :seconds"
        f" AND substr(service, 1, {len(namespace) + 1}) = :prefix",
        types=types,
        seconds=seconds,
        prefix=f"{namespace}.",
    )


def add_late(sql: Sql, subscription: str, records: Sequence[str]) -> None:
    sql.insert(
        "{late} (subscription, at, record)",
        "(:subscription, {now}, :record)",
        [{"subscription": subscription, "record": record} for record in records],
    )


def late(sql: Sql, subscription: str, after: int, limit: int) -> list[Row]:
    return sql.rows(
        "SELECT entry, at, record FROM {late} WHERE subscription = :subscription AND entry > :after"
        f" ORDER BY entry {sql.dialect.limit(limit)}",
        subscription=subscription,
        after=after,
    )


def forget_late(sql: Sql, subscription: str, entries: list[int]) -> int:
    return sql.run(
        "DELETE FROM {late} WHERE subscription = :subscription AND entry IN :entries",
        subscription=subscription,
        entries=entries,
    )
