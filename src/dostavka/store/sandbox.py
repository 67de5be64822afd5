"""What a test harness asks of the tables. Every statement keeps to the names that it is given."""

from collections.abc import Sequence
from typing import Literal

from dostavka.store import holds, processors
from dostavka.store.holds import QueueTable
from dostavka.store.outbox import CLOUDEVENTS
from dostavka.store.records import Outgoing, State
from dostavka.store.schema import TABLES
from dostavka.store.sql import Sql


def unsent(sql: Sql, table: Literal["outbox", "scheduled"], service: str) -> list[Outgoing]:
    rows = sql.rows(
        "SELECT seq, message_key, NULL, 0, length(body), {body}, id, source, type, coalesce(route, type),"
        f" coalesce(content_type, '{CLOUDEVENTS}'), correlation_id, headers"
        f" FROM {{{table}}} WHERE service = :service ORDER BY seq",
        service=service,
    )
    return [Outgoing(*row) for row in rows]


def has_ready(sql: Sql, queue_table: QueueTable) -> bool:
    return sql.exists(
        f"{queue_table.table} WHERE {queue_table.rows} AND state = {State.READY:d}", name=queue_table.name
    )


def next_due(sql: Sql, service: str, subscriptions: Sequence[str]) -> float | None:
    """The seconds until the next delayed message, retry or timer."""
    first = "SELECT min(due_at) - {now} FROM "
    waits = [sql.value(first + "{scheduled} WHERE service = :name", name=service)]
    for name in subscriptions:
        retries = f"{{inbox}} WHERE subscription = :name AND state = {State.WAITING:d} AND due_at > {{now}}"
        waits.append(sql.value(first + retries, name=name))
        waits.append(
            sql.value("SELECT min(ends_at) - {now} FROM {slowdowns} WHERE subscription = :name", name=name)
        )
        if (due := processors.next_due(sql, name)) is not None:
            idle, checked_at, now = processors.read_clock(sql, name)
            waits.append((due - idle - (now - checked_at)) / processors.SECOND)
    return min((float(wait) for wait in waits if wait is not None and wait > 0), default=None)


def erase(sql: Sql, service: str, subscriptions: list[str]) -> None:
    """Delete every row of a service and its subscriptions."""
    owners = {
        "service": [service],
        "subscription": subscriptions,
        "owner": [holds.outbox_table(service).owner, *subscriptions],
    }
    for table in TABLES:
        for column, _, _ in table.parsed_columns():
            for name in owners.get(column, ()):
                sql.run(f"DELETE FROM {{{table.name}}} WHERE {column} = :name", name=name)
    sql.run("DELETE FROM {services} WHERE name = :name", name=service)
