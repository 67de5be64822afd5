"""The outbox: messages written by the application and not yet confirmed by the broker."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from dostavka.store import holds
from dostavka.store.holds import among, outbox_line
from dostavka.store.records import INLINE_BYTES, Failure, Outgoing, State
from dostavka.store.sql import Row, Sql

CLOUDEVENTS = "application/cloudevents+json"

WRITTEN = (
    "service, id, source, type, message_key, route, content_type, correlation_id, causation_id, headers,"
    " body, command"
)
_VALUES = ", ".join(f":{column}" for column in WRITTEN.split(", "))
_READY = "service = :service AND state = 0"
_CLAIM_BYTES = 16 << 20


def add(sql: Sql, rows: Sequence[dict[str, Any]]) -> None:
    """Each row has the `WRITTEN` columns."""
    # Most columns of most messages are empty, and each value costs the application's transaction time.
    if len(rows) == 1:
        sql.run(
            _insert(tuple([name for name, value in rows[0].items() if value or name == "body"])), **rows[0]
        )
    else:
        sql.many(_insert(tuple(WRITTEN.split(", "))), rows)


@cache
def _insert(columns: tuple[str, ...]) -> str:
    values = ", ".join(f":{column}" for column in columns)
    return f"INSERT INTO {{outbox}} ({', '.join(columns)}, created_at) VALUES ({values}, {{now}})"


def schedule(sql: Sql, rows: Sequence[dict[str, Any]], delay: float | None, at: float | None) -> None:
    due = ":due" if delay is None else "{now} + :due"
    sql.many(
        f"INSERT INTO {{scheduled}} ({WRITTEN}, created_at, due_at) VALUES ({_VALUES}, {{now}}, {due})",
        [row | {"due": at if delay is None else delay} for row in rows],
    )


def cancel(sql: Sql, service: str, message_id: str) -> bool:
    named = "FROM {scheduled} WHERE id = :id AND service = :service"
    # By number first, so that MySQL locks no gap. The last statement finds what an old snapshot does not show.
    cancelled = sum(
        sql.run(
            "DELETE FROM {scheduled} WHERE service = :service AND due_at = :due AND seq = :seq",
            service=service,
            due=due,
            seq=seq,
        )
        for due, seq in sql.rows(f"SELECT due_at, seq {named}", id=message_id, service=service)
    )
    return bool(cancelled or sql.run(f"DELETE {named}", id=message_id, service=service))


def admit_due(sql: Sql, service: str) -> float | None:
    """Move scheduled messages that are due to the end of the outbox. Returns as `holds.wake_due` does."""
    seconds = sql.value(
        "SELECT min(due_at) - {now} FROM {scheduled} WHERE service = :service", service=service
    )
    if seconds is None or seconds > 0:
        return None if seconds is None else float(seconds)
    due = "service = :service AND due_at <= {now}"
    with sql.transaction():
        # The lock settles a race with `cancel`: a message is either cancelled or sent.
        rows = sql.rows(
            f"SELECT seq, due_at FROM {{scheduled}} WHERE {due} ORDER BY due_at, seq LIMIT 1000 {{skip_locked}}",
            service=service,
        )
        if not rows:
            return 0.25
        taken = "service = :service AND due_at <= :last AND seq IN :seqs"
        values = {"service": service, "last": rows[-1][1], "seqs": [row[0] for row in rows]}
        sql.run(
            f"INSERT INTO {{outbox}} ({WRITTEN}, created_at) SELECT {WRITTEN}, {{now}} FROM {{scheduled}}"
            f" WHERE {taken} ORDER BY due_at, seq",
            **values,
        )
        sql.run(f"DELETE FROM {{scheduled}} WHERE {taken}", **values)
    return 0.0


def _columns(hold: str, body: str) -> str:
    return (
        f"seq, message_key, {hold}, attempts, length(body), {body} AS body, id, source, type,"
        " coalesce(route, type), content_type, correlation_id, headers"
    )


def _outgoing(rows: list[Row], source: str) -> list[Outgoing]:
    messages = [Outgoing(*row) for row in rows]
    for message in messages:
        message.source = message.source or source
        message.content_type = message.content_type or CLOUDEVENTS
    return messages


def ready(sql: Sql, service: str, source: str, limit: int) -> tuple[list[Outgoing], bool]:
    """The oldest messages that can be sent, and whether there may be more."""
    line = outbox_line(service)
    columns = _columns(holds.EARLIEST, f"CASE WHEN length(body) <= {INLINE_BYTES} THEN {{body}} END")
    # No cursor is kept between claims: a transaction that commits late has a lower number.
    rows = sql.rows(
        f"{sql.dialect.claiming(sql)}SELECT {columns} FROM {{outbox}} m WHERE {_READY}"
        f" ORDER BY seq {sql.dialect.first(limit)}",
        service=service,
        owner=line.owner,
    )
    messages = holds.unblocked(sql, line, _outgoing(rows, source))
    total = 0
    for count, message in enumerate(messages):
        total += message.size
        if total > _CLAIM_BYTES and count:
            del messages[count:]
            break
    if large := {message.seq: message for message in messages if message.size > INLINE_BYTES}:
        these, values = among(sql, list(large))
        found = sql.rows(
            f"SELECT seq, {{body}} FROM {{outbox}} WHERE {_READY} AND {these}", service=service, **values
        )
        if len(found) < len(large):
            return [], True  # another relay has moved on, so this snapshot is stale
        for seq, body in found:
            large[seq].body = body
    return messages, len(rows) == limit or len(messages) < len(rows)


def archive(sql: Sql, service: str, seqs: list[int]) -> None:
    """Move confirmed messages to the history."""
    these, values = among(sql, seqs)
    sql.dialect.move(
        sql,
        "{outbox}",
        "{sent}",
        f"seq, {WRITTEN}, created_at",
        f"{_READY} AND {these}",
        service=service,
        **values,
    )


def forget(sql: Sql, service: str, seqs: list[int]) -> None:
    """Drop confirmed copies of messages that are in the history already."""
    these, values = among(sql, seqs)
    sql.run(f"DELETE FROM {{outbox}} WHERE {_READY} AND {these}", service=service, **values)


def fail(sql: Sql, service: str, failure: Failure) -> None:
    if sql.run(
        "UPDATE {outbox} SET state = :state, attempts = :attempts, due_at = {now} + :delay, failed_at = {now},"
        f" reason = :reason, error = :error WHERE {_READY} AND seq = :seq",
        state=int(State.DEAD if failure.delay is None else State.WAITING),
        attempts=failure.attempts,
        delay=failure.delay,
        reason=str(failure.reason),
        error=failure.error,
        service=service,
        seq=failure.seq,
    ):
        holds.hold(sql, outbox_line(service), failure.key, failure.seq)


def rename(sql: Sql, service: str, messages: list[Outgoing]) -> None:
    for message in messages:
        sql.run(
            f"UPDATE {{outbox}} SET id = :id, type = :type, message_key = :key WHERE {_READY} AND seq = :seq",
            id=message.id,
            type=message.type,
            key=message.key,
            service=service,
            seq=message.seq,
        )


def set_unrouted(sql: Sql, service: str, seqs: list[int]) -> None:
    these, values = among(sql, seqs)
    sql.run(
        f"UPDATE {{outbox}} SET state = 4, route = coalesce(route, type) WHERE {_READY} AND {these}",
        service=service,
        **values,
    )


def unrouted_heads(sql: Sql, service: str, source: str) -> list[Outgoing]:
    """The oldest unrouted message of each route, oldest first."""
    rows: list[Row] = []
    while row := sql.row(
        f"SELECT {_columns('NULL', '{body}')} FROM {{outbox}} WHERE service = :service AND state = 4"
        f" AND route > :after ORDER BY route, state, seq {sql.dialect.first(1)}",
        service=service,
        after=rows[-1][9] if rows else "",
    ):
        rows.append(row)
    return _outgoing(sorted(rows), source)


def reopen_route(sql: Sql, service: str, route: str) -> None:
    """Make a route's unrouted messages ready. They keep their numbers, so they go ahead of newer ones."""
    sql.run(
        "UPDATE {outbox} SET state = 0 WHERE service = :service AND state = 4 AND route = :route",
        service=service,
        route=route,
    )
