"""How much waits, for how long, and how fast it moves. Every query stays within one index range."""

from dostavka.store.holds import Line
from dostavka.store.records import State
from dostavka.store.sql import Row, Sql


def now(sql: Sql) -> float:
    return float(sql.value("SELECT {now}"))


def is_outbox(line: Line) -> bool:
    return line.table == "{outbox}"


def entered(line: Line) -> str:
    """The column that says when a row joined the line."""
    return "created_at" if is_outbox(line) else "received_at"


def subscriptions(sql: Sql, service: str) -> list[Row]:
    """Each one's name, and when it was created, paused, slowed down and found its queue deleted."""
    return sql.rows(
        "SELECT name, created_at, paused_at, (SELECT min(began_at) FROM {slowdowns} d"
        " WHERE d.subscription = s.name AND d.ends_at > {now}), gap_at FROM {subscriptions} s"
        " WHERE service = :service ORDER BY name",
        service=service,
    )


def by_state(sql: Sql, line: Line) -> dict[State, tuple[int, float]]:
    """For each state that has rows, their number and when the first of them joined the line."""
    found = {}
    for state in State:
        rows = f"FROM {line.table} WHERE {line.rows} AND state = {state:d}"
        first = sql.value(
            f"SELECT {entered(line)} {rows} ORDER BY seq {sql.dialect.first(1)}", name=line.name
        )
        if first is not None:
            found[state] = int(sql.value(f"SELECT count(*) {rows}", name=line.name)), float(first)
    return found


def held_keys(sql: Sql, line: Line) -> int:
    return int(
        sql.value("SELECT count(DISTINCT message_key) FROM {holds} WHERE owner = :owner", owner=line.owner)
    )


def holds(sql: Sql, line: Line, limit: int) -> list[Row]:
    """The held keys and the number of the message that each waits for, oldest first."""
    return sql.rows(
        "SELECT message_key, min(seq) FROM {holds} WHERE owner = :owner GROUP BY message_key"
        f" ORDER BY min(seq) {sql.dialect.limit(limit)}",
        owner=line.owner,
    )


def behind(sql: Sql, line: Line, keys: list[str]) -> dict[str, int]:
    """How many messages of each of these keys wait behind a hold, whether or not they are parked yet."""
    found = dict.fromkeys(keys, 0)
    for state in (State.READY, State.PARKED):
        for key, count in sql.rows(
            f"SELECT message_key, count(*) FROM {line.table} m WHERE {line.rows} AND state = {state:d}"
            " AND message_key IN :keys AND seq > (SELECT min(h.seq) FROM {holds} h"
            " WHERE h.owner = :owner AND h.message_key = m.message_key) GROUP BY message_key",
            name=line.name,
            owner=line.owner,
            keys=keys,
        ):
            found[key] += int(count)
    return found


def scheduled(sql: Sql, service: str) -> tuple[int, float | None]:
    """The number of delayed messages, and when the first is due."""
    count, due = sql.rows(
        "SELECT count(*), min(due_at) FROM {scheduled} WHERE service = :service", service=service
    )[0]
    return int(count), due


def skipped(sql: Sql, subscription: str) -> int:
    statement = "SELECT sum(skipped) FROM {revisions} WHERE subscription = :name AND skipped > 0"
    return int(sql.value(statement, name=subscription) or 0)


def last_received(sql: Sql, subscription: str) -> float | None:
    at: float | None = sql.value(
        "SELECT max(at) FROM {receipts} WHERE subscription = :name", name=subscription
    )
    return at


def moved(sql: Sql, line: Line, start: float, end: float) -> tuple[int, float | None]:
    """How many messages left the line in a span of time, and the longest that one had been in it."""
    measures = (
        "count(*), max(at - created_at) FROM {sent}"
        if is_outbox(line)
        else "sum(messages), max(waited) FROM {handled}"
    )
    count, waited = sql.rows(
        f"SELECT {measures} WHERE {line.rows} AND at > :start AND at <= :end",
        name=line.name,
        start=start,
        end=end,
    )[0]
    return int(count or 0), None if waited is None else max(0.0, float(waited))


def recent_types(sql: Sql, service: str, sample: int) -> set[str]:
    """The types among the latest messages that a service has sent, and the next that it will."""
    first = sql.dialect.first(sample)
    parts = [f"SELECT type FROM {{sent}} WHERE service = :service ORDER BY at DESC {first}"] + [
        f"SELECT type FROM {{outbox}} WHERE service = :service AND state = {state:d} ORDER BY seq {first}"
        for state in State
    ]
    return {
        kind
        for part in parts
        for kind in sql.column(f"SELECT DISTINCT type FROM ({part}) m", service=service)
    }
