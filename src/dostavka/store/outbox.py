"""The outbox: messages written by the application and not yet confirmed by the broker."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from dostavka.store import holds
from dostavka.store.holds import among_near, outbox_table
from dostavka.store.records import INLINE_BYTES, Failure, Outgoing, State
from dostavka.store.sql import Row, Sql

CLOUDEVENTS = "application/cloudevents+json"

WRITTEN = (
    "service, id, source, type, message_key, route, content_type, correlation_id, causation_id, headers,"
    " body, command"
)
_VALUES = ", ".join(f":{column}" for column in WRITTEN.split(", "))
_READY = f"service = :service AND state = {State.READY:d}"
# A database that has failed over gives the numbers that it forgot to newer messages, and behind a pooler
# the relay does not even lose its connection. Those messages must not pass for the ones that were sent.
_CLAIMED = f"{_READY} AND created_at <= coalesce(:latest, created_at)"
_WAITING = f"service = :service AND state = {State.WAITING:d}"
_UNROUTED = f"service = :service AND state = {State.UNROUTED:d}"
_CLAIM_BYTES = 16 << 20
_ADMITTED_AT_ONCE = 1000


class Claim(NamedTuple):
    """The oldest messages that can be sent."""

    messages: list[Outgoing]
    is_full: bool
    """Whether it reached its limit in rows or bytes, so that more may be ready."""
    blocked: int
    """How many of the rows that it read wait behind a hold."""

    @property
    def has_more(self) -> bool:
        return self.is_full or self.blocked > 0


class Place(NamedTuple):
    """Where a message stands in the order of its key and of its route."""

    seq: int
    key: str | None
    route: str


class Waiting(NamedTuple):
    seq: int
    route: str
    due_in: float


_PLACE = "seq, message_key, coalesce(route, type)"


def add(sql: Sql, rows: Sequence[dict[str, Any]]) -> None:
    """Each row has the `WRITTEN` columns."""
    # Most columns of most messages are empty, and each value costs the application's transaction time.
    if len(rows) == 1:
        filled = tuple([name for name, value in rows[0].items() if value or name == "body"])
        sql.run(_insert(filled), **rows[0])
    else:
        sql.insert(f"{{outbox}} ({WRITTEN}, created_at)", f"({_VALUES}, {{now}})", rows)


@cache
def _insert(columns: tuple[str, ...]) -> str:
    values = ", ".join(f":{column}" for column in columns)
    # The mark comes last, since the application's listeners may tell statements apart by their first word.
    return (
        f"INSERT INTO {{outbox}} ({', '.join(columns)}, created_at) VALUES ({values}, {{now}}) {{one_plan}}"
    )


def schedule(sql: Sql, rows: Sequence[dict[str, Any]], delay: float | None, at: float | None) -> None:
    due = ":due" if delay is None else "{now} + :due"
    sql.insert(
        f"{{scheduled}} ({WRITTEN}, created_at, due_at)",
        f"({_VALUES}, {{now}}, {due})",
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
    """Move scheduled messages that are due to the end of the outbox.

    Return the seconds until the next is due: 0 if any were moved, None if none is scheduled.
    """
    seconds = sql.value(
        "SELECT min(due_at) - {now} FROM {scheduled} WHERE service = :service", service=service
    )
    if seconds is None or seconds > 0:
        return None if seconds is None else float(seconds)
    due = "service = :service AND due_at <= {now}"
    with sql.transaction():
        # The lock settles a race with `cancel`: a message is either cancelled or sent.
        rows = sql.rows(
            f"SELECT seq, due_at FROM {{scheduled}} WHERE {due}"
            f" ORDER BY due_at, seq {sql.dialect.first(_ADMITTED_AT_ONCE)} {{skip_locked}}",
            service=service,
        )
        if not rows:
            return 0.25
        taken = "service = :service AND due_at <= :last"
        values = {"service": service, "last": rows[-1][1]}
        seqs = [row[0] for row in rows]
        # A message that fell due while no relay ran has been waiting since then, and keeps that age.
        waits_since = "CASE WHEN due_at > created_at THEN due_at ELSE created_at END"
        sql.run(
            f"INSERT INTO {{outbox}} ({WRITTEN}, created_at) SELECT {WRITTEN}, {waits_since} FROM {{scheduled}}"
            f" WHERE {taken} AND seq IN :seqs ORDER BY due_at, seq",
            seqs=seqs,
            **values,
        )
        sql.dialect.delete(sql, "{scheduled}", taken, seqs, **values)
    return 0.0


def _columns(body: str) -> str:
    return (
        f"seq, message_key, {holds.EARLIEST}, attempts, length(body), {body} AS body, id, source, type,"
        " coalesce(route, type), content_type, correlation_id, headers,"
        # Plain SQL may have put anything here, and AMQP can carry only a plausible number of seconds.
        " CASE WHEN created_at BETWEEN 1 AND 1e10 THEN created_at END"
    )


def _outgoing(rows: list[Row], source: str) -> list[Outgoing]:
    messages = [Outgoing(*row) for row in rows]
    for message in messages:
        message.source = message.source or source
        message.content_type = message.content_type or CLOUDEVENTS
    return messages


def _all_ready(sql: Sql) -> str:
    """As `_READY`, for a statement that has no range of numbers to go by."""
    return _READY + sql.dialect.from_head("outbox", ":service")


def claim(sql: Sql, service: str, source: str, limit: int) -> Claim:
    """Read the oldest ready messages, and park those that wait behind a hold. It locks none of the others."""
    queue_table = outbox_table(service)
    columns = _columns(f"CASE WHEN length(body) <= {INLINE_BYTES} THEN {{body}} END")
    # A claim does not go on from where the last one ended: a transaction that commits late has a lower number.
    rows = sql.rows(
        f"{sql.dialect.claiming(sql)}SELECT {columns} FROM {{outbox}} m WHERE {_all_ready(sql)}"
        f" ORDER BY seq {sql.dialect.first(limit)}",
        service=service,
        owner=queue_table.owner,
    )
    messages = holds.unblocked(sql, queue_table, _outgoing(rows, source))
    blocked = len(rows) - len(messages)
    messages = _within_bytes(messages)
    if not _load_large_bodies(sql, service, messages):
        return Claim([], True, 0)  # another relay has moved on, so what was read is stale
    return Claim(messages, len(rows) == limit or len(messages) + blocked < len(rows), blocked)


def _within_bytes(messages: list[Outgoing]) -> list[Outgoing]:
    total = 0
    for count, message in enumerate(messages):
        total += message.size
        if total > _CLAIM_BYTES and count:
            return messages[:count]
    return messages


def _load_large_bodies(sql: Sql, service: str, messages: list[Outgoing]) -> bool:
    """False if some of them are no longer ready."""
    large = {message.seq: message for message in messages if message.size > INLINE_BYTES}
    if not large:
        return True
    these, values = sql.dialect.among(list(large))
    found = sql.rows(
        f"SELECT seq, {{body}} FROM {{outbox}} WHERE {_READY} AND {these}", service=service, **values
    )
    for seq, body in found:
        large[seq].body = body
    return len(found) == len(large)


def ready_before(sql: Sql, service: str, seq: int, limit: int) -> list[Place]:
    rows = sql.rows(
        f"SELECT {_PLACE} FROM {{outbox}} WHERE {_all_ready(sql)} AND seq < :seq"
        f" ORDER BY seq {sql.dialect.first(limit)}",
        service=service,
        seq=seq,
    )
    return [Place(*row) for row in rows]


def archive(sql: Sql, service: str, messages: list[Outgoing]) -> None:
    """Move confirmed messages to the history."""
    seqs, latest = [message.seq for message in messages], _latest_written(messages)
    columns = f"seq, {WRITTEN}, created_at"
    sql.dialect.move(sql, "{outbox}", "{sent}", columns, _CLAIMED, seqs, service=service, latest=latest)


def forget(sql: Sql, service: str, messages: list[Outgoing]) -> None:
    """Drop confirmed copies of messages that are in the history already."""
    seqs, latest = [message.seq for message in messages], _latest_written(messages)
    sql.dialect.delete(sql, "{outbox}", _CLAIMED, seqs, service=service, latest=latest)


def _latest_written(messages: list[Outgoing]) -> float | None:
    """None if the time of any is unknown."""
    times = [message.written_at for message in messages if message.written_at is not None]
    return max(times) if len(times) == len(messages) else None


def fail(sql: Sql, service: str, *failures: Failure) -> None:
    """Record failed attempts, and hold their messages' keys."""
    alike = defaultdict(list)
    for failure in failures:
        alike[failure.attempts, failure.reason, failure.error, failure.delay].append(failure.seq)
    with sql.transaction():
        for (attempt, reason, error, delay), seqs in alike.items():
            _fail(sql, service, seqs, attempt, reason, error, delay)


def _fail(
    sql: Sql, service: str, seqs: list[int], attempt: int, reason: str, error: str, delay: float | None
) -> None:
    these, values = sql.dialect.among(seqs)
    sql.run(
        "INSERT INTO {holds} (owner, message_key, seq) SELECT :owner, message_key, seq FROM {outbox}"
        f" WHERE {_READY} AND message_key IS NOT NULL AND {these} "
        + sql.dialect.upsert(["owner", "message_key", "seq"]),
        owner=outbox_table(service).owner,
        service=service,
        **values,
    )
    sql.run(
        "UPDATE {outbox} {by_key} SET state = :state, attempts = :attempt, due_at = {now} + :delay, failed_at = {now},"
        f" reason = :reason, error = :error, announce_at = NULL WHERE {_READY} AND {these}",
        state=int(State.DEAD if delay is None else State.WAITING),
        attempt=attempt,
        delay=delay,
        reason=str(reason),
        error=error,
        service=service,
        **values,
    )


def waiting(sql: Sql, service: str, after: int, limit: int) -> list[Waiting]:
    """A page of the messages that wait for another attempt."""
    rows = sql.rows(
        f"SELECT seq, coalesce(route, type), coalesce(due_at - {{now}}, 0) FROM {{outbox}} WHERE {_WAITING}"
        f" AND seq > :after ORDER BY seq {sql.dialect.first(limit)}",
        service=service,
        after=after,
    )
    return [Waiting(*row) for row in rows]


def wake(sql: Sql, service: str, seqs: list[int]) -> None:
    for these, values in among_near(sql, seqs):
        sql.run(
            f"UPDATE {{outbox}} {{by_key}} SET state = {State.READY:d}, due_at = NULL WHERE {_WAITING} AND {these}",
            service=service,
            **values,
        )


def rename(sql: Sql, service: str, messages: list[Outgoing]) -> None:
    for message in messages:
        sql.run(
            f"UPDATE {{outbox}} {{by_key}} SET id = :id, type = :type, message_key = :key WHERE {_READY} AND seq = :seq",
            id=message.id,
            type=message.type,
            key=message.key,
            service=service,
            seq=message.seq,
        )


def set_unrouted(sql: Sql, service: str, seqs: list[int]) -> None:
    these, values = sql.dialect.among(seqs)
    sql.run(
        f"UPDATE {{outbox}} {{by_key}} SET state = {State.UNROUTED:d}, route = coalesce(route, type)"
        f" WHERE {_READY} AND {these}",
        service=service,
        **values,
    )


def unrouted_heads(sql: Sql, service: str) -> list[Place]:
    """The oldest unrouted message of each route, oldest first."""
    heads: list[Place] = []
    # One step through the index for each route. A GROUP BY would read every message.
    with sql.transaction(None, *sql.dialect.by_index):
        while row := sql.row(
            f"SELECT {_PLACE} FROM {{outbox}} WHERE {_UNROUTED} AND route > :after"
            f" ORDER BY route, state, seq {sql.dialect.first(1)}",
            service=service,
            after=heads[-1].route if heads else "",
        ):
            heads.append(Place(*row))
    return sorted(heads)


def oldest_unrouted(sql: Sql, service: str, limit: int) -> list[Place]:
    rows = sql.rows(
        f"SELECT {_PLACE} FROM {{outbox}} WHERE {_UNROUTED} ORDER BY seq {sql.dialect.first(limit)}",
        service=service,
    )
    return [Place(*row) for row in rows]


def unrouted(sql: Sql, service: str, source: str, seqs: list[int]) -> list[Outgoing]:
    """Those of these messages that are still unrouted, oldest first."""
    rows = []
    for these, values in among_near(sql, seqs):
        rows += sql.rows(
            f"SELECT {_columns('{body}')} FROM {{outbox}} m WHERE {_UNROUTED} AND {these} ORDER BY seq",
            service=service,
            owner=outbox_table(service).owner,
            **values,
        )
    return _outgoing(rows, source)


def reopen_route(sql: Sql, service: str, route: str, limit: int) -> None:
    """Make a route's oldest unrouted messages ready. They keep their numbers, so they go ahead of newer ones."""
    with sql.transaction(None, *sql.dialect.by_index):
        # With `route = :route` the primary key would give this order too, by reading every route.
        seqs = sql.column(
            f"SELECT seq FROM {{outbox}} WHERE {_UNROUTED} AND route BETWEEN :route AND :route"
            f" ORDER BY route, state, seq {sql.dialect.first(limit)}",
            service=service,
            route=route,
        )
        for these, values in among_near(sql, seqs):
            sql.run(
                f"UPDATE {{outbox}} {{by_key}} SET state = {State.READY:d} WHERE {_UNROUTED} AND {these}",
                service=service,
                **values,
            )
