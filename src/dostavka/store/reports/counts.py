"""How much waits, for how long, and how fast it moves. Every query stays within one index range."""

from dostavka.store.holds import QueueTable
from dostavka.store.inbox import WRITTEN_AT
from dostavka.store.records import State
from dostavka.store.sql import Row, Sql

BACKLOG_STATES = (State.READY, State.WAITING, State.PARKED, State.THROTTLED)
_READ_FOR_AGE = 20_000


def now(sql: Sql) -> float:
    return float(sql.value("SELECT {now}"))


def is_outbox(queue_table: QueueTable) -> bool:
    return queue_table.table == "{outbox}"


def entered(queue_table: QueueTable) -> str:
    """The column that says when a row joined the line."""
    return "created_at" if is_outbox(queue_table) else "received_at"


def subscriptions(sql: Sql, service: str) -> list[Row]:
    """Each one's name, and when it was created, paused, slowed down and found its queue deleted."""
    return sql.rows(
        "SELECT name, created_at, paused_at, (SELECT min(began_at) FROM {slowdowns} d"
        " WHERE d.subscription = s.name AND d.ends_at > {now}), gap_at FROM {subscriptions} s"
        " WHERE service = :service ORDER BY name",
        service=service,
    )


def by_state(sql: Sql, queue_table: QueueTable) -> dict[State, tuple[int, float]]:
    """For each state that has rows, their number and when the oldest of them was written."""
    written = "created_at" if is_outbox(queue_table) else WRITTEN_AT
    found = {}
    for state in State:
        rows = f"FROM {queue_table.table} WHERE {queue_table.rows} AND state = {state:d}"
        # Rows are nearly in the order of writing. Only the first are read, so that the index alone can count the rest.
        first = f"SELECT {written} AS written {rows} ORDER BY seq {sql.dialect.first(_READ_FOR_AGE)}"
        count, oldest = sql.rows(f"SELECT count(*), min(written) FROM ({first}) m", name=queue_table.name)[0]
        if count == _READ_FOR_AGE:
            count = sql.value(f"SELECT count(*) {rows}", name=queue_table.name)
        if count:
            found[state] = int(count), float(oldest)
    return found


def held_keys(sql: Sql, queue_table: QueueTable) -> int:
    return int(
        sql.value(
            "SELECT count(DISTINCT message_key) FROM {holds} WHERE owner = :owner", owner=queue_table.owner
        )
    )


def holds(sql: Sql, queue_table: QueueTable, limit: int) -> list[Row]:
    """The held keys and the number of the message that each waits for, oldest first."""
    return sql.rows(
        "SELECT message_key, min(seq) FROM {holds} WHERE owner = :owner GROUP BY message_key"
        f" ORDER BY min(seq) {sql.dialect.limit(limit)}",
        owner=queue_table.owner,
    )


# Under a limit most holds are for throttled messages, which are no trouble. These find the others.
_FAILED_AND_HOLDING = (
    f"{{inbox}} WHERE subscription = :name AND state IN ({State.WAITING:d}, {State.DEAD:d})"
    " AND passed = 0 AND message_key IS NOT NULL"
)


def holds_of_failures(sql: Sql, subscription: str, limit: int) -> list[Row]:
    """As `holds`, for the keys that wait for a retrying or dead message."""
    return sql.rows(
        f"SELECT message_key, min(seq) FROM {_FAILED_AND_HOLDING} GROUP BY message_key"
        f" ORDER BY min(seq) {sql.dialect.limit(limit)}",
        name=subscription,
    )


def held_by_failures(sql: Sql, subscription: str) -> tuple[int, int]:
    """How many such keys there are, and how many messages are parked in them."""
    keys = int(sql.value(f"SELECT count(DISTINCT message_key) FROM {_FAILED_AND_HOLDING}", name=subscription))
    if not keys:
        return 0, 0
    parked = sql.value(
        f"SELECT count(*) FROM {{inbox}} WHERE subscription = :name AND state = {State.PARKED:d}"
        f" AND (message_key IN (SELECT message_key FROM {_FAILED_AND_HOLDING})) {{as_filter}}",
        name=subscription,
    )
    return keys, int(parked)


def behind(sql: Sql, queue_table: QueueTable, keys: list[str]) -> dict[str, int]:
    """How many messages of each of these keys wait behind a hold, whether or not they are parked yet."""
    found = dict.fromkeys(keys, 0)
    for state in (State.READY, State.PARKED):
        for key, count in sql.rows(
            f"SELECT message_key, count(*) FROM {queue_table.table} m WHERE {queue_table.rows} AND state = {state:d}"
            " AND message_key IN :keys AND seq > (SELECT min(h.seq) FROM {holds} h"
            " WHERE h.owner = :owner AND h.message_key = m.message_key) GROUP BY message_key",
            name=queue_table.name,
            owner=queue_table.owner,
            keys=keys,
        ):
            found[key] += int(count)
    return found


def scheduled(sql: Sql, service: str, now: float) -> int:
    """The number of delayed messages that are not due yet."""
    statement = "SELECT count(*) FROM {scheduled} WHERE service = :service AND due_at > :now"
    return int(sql.value(statement, service=service, now=now))


def overdue(sql: Sql, service: str, now: float) -> tuple[int, float] | None:
    """The number of delayed messages that are due and wait for a relay, and when the first fell due."""
    count, since = sql.rows(
        "SELECT count(*), min(due_at) FROM {scheduled} WHERE service = :service AND due_at <= :now",
        service=service,
        now=now,
    )[0]
    return (int(count), float(since)) if count else None


def skipped(sql: Sql, subscription: str) -> int:
    statement = "SELECT sum(skipped) FROM {revisions} WHERE subscription = :name AND skipped > 0"
    return int(sql.value(statement, name=subscription) or 0)


def last_received(sql: Sql, subscription: str) -> Row | None:
    """When a subscription's latest message arrived, and when that was written."""
    return sql.row(
        "SELECT at, coalesce(written_at, at) FROM {receipts} WHERE subscription = :name"
        f" ORDER BY at DESC, seq DESC {sql.dialect.first(1)}",
        name=subscription,
    )


def moved(
    sql: Sql, queue_table: QueueTable, start: float, step: float, steps: int = 1
) -> list[tuple[int, float | None]]:
    """For each step of time after `start`: how many messages left the line, and the longest wait among them."""
    measures = (
        "count(*), max(at - created_at) FROM {sent}"
        if is_outbox(queue_table)
        else "sum(messages), max(waited) FROM {handled}"
    )
    counts, waits = [0] * steps, dict[int, float]()
    # SQLite may have no floor(). Rounding differs from it only on a boundary, where either side will do.
    for number, count, waited in sql.rows(
        f"SELECT round((at - :start) / :step - 0.5), {measures}"
        f" WHERE {queue_table.rows} AND at > :start AND at <= :end GROUP BY 1",
        name=queue_table.name,
        start=start,
        step=step,
        end=start + step * steps,
    ):
        index = min(max(int(number), 0), steps - 1)
        counts[index] += int(count)
        waits[index] = max(waits.get(index, 0.0), float(waited))
    return [(count, waits.get(index)) for index, count in enumerate(counts)]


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
