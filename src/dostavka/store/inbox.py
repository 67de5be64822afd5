"""The inbox: messages that a subscription has received and not yet handled.

A message gets its receipt when it arrives, and the receipt's unique identity turns away repeats. It
counts as handled once its inbox row is gone, which happens only in its handler's transaction.
"""

from collections.abc import Sequence

from dostavka.store import holds
from dostavka.store.holds import among, inbox_line
from dostavka.store.records import INLINE_BYTES, Arrival, Delivery, Failure, State
from dostavka.store.sql import Row, Sql

READY = "subscription = :subscription AND state = 0"


class Superseded(Exception):
    """Another process has dealt with one of these messages, so this transaction must not commit."""


def receive(sql: Sql, subscription: str, arrivals: Sequence[Arrival]) -> int:
    """Store the messages that are new, in order, and return how many were."""
    distinct: dict[tuple[str, str], Arrival] = {}
    for arrival in arrivals:
        distinct.setdefault((arrival.id, arrival.source), arrival)
    return sql.dialect.receive(sql, subscription, list(distinct.values())) if distinct else 0


def runnable(sql: Sql, subscription: str, limit: int) -> int:
    """Count the ready messages, up to a limit."""
    rows = f"SELECT 1 FROM {{inbox}} WHERE {READY} ORDER BY seq {sql.dialect.first(limit)}"
    return int(sql.value(f"SELECT count(*) FROM ({rows}) m", subscription=subscription))


def _ready_query(sql: Sql, limit: int, but_keys: bool, but_seqs: bool) -> str:
    # No cursor is kept between claims: a transaction that commits late has a lower number.
    start = sql.dialect.claiming(sql)
    return (
        f"{'' if but_keys or but_seqs else start}SELECT seq, message_key, {holds.EARLIEST}, attempts, size,"
        f" CASE WHEN size <= {INLINE_BYTES} THEN body END AS body,"
        f" CASE WHEN length(properties) <= {INLINE_BYTES} THEN properties END AS properties,"
        f" id, source, type, suspicion, received_at FROM {{inbox}} m WHERE {READY}"
        + (" AND (message_key IS NULL OR message_key NOT IN :keys)" if but_keys else "")
        + (" AND seq + 0 NOT IN :seqs" if but_seqs else "")  # `+ 0` keeps a long list out of the planning
        + f" ORDER BY seq {sql.dialect.first(limit)}"
    )


def ready(
    sql: Sql, subscription: str, limit: int, keys: list[str], seqs: list[int]
) -> tuple[list[Delivery], bool]:
    """The oldest messages that can run, leaving out these keys and numbers, and whether there may be more."""
    line = inbox_line(subscription)
    query = _ready_query(sql, limit, bool(keys), bool(seqs))
    rows = sql.rows(query, subscription=subscription, owner=line.owner, keys=keys, seqs=seqs)
    return holds.unblocked(sql, line, [Delivery(*row) for row in rows]), len(rows) == limit


def content(sql: Sql, subscription: str, seq: int, state: State = State.READY) -> Row:
    """A message's body and properties."""
    row = sql.row(
        "SELECT body, properties FROM {inbox} WHERE subscription = :subscription AND state = :state AND seq = :seq",
        subscription=subscription,
        state=int(state),
        seq=seq,
    )
    if row is None:
        raise Superseded
    return row


def finish(sql: Sql, subscription: str, done: Sequence[Delivery]) -> None:
    """Record the messages as handled. Of two transactions that ran one message, only one deletes its row."""
    seqs = [delivery.seq for delivery in done]
    these, values = among(sql, seqs)
    deleted = sql.run(f"DELETE FROM {{inbox}} WHERE {READY} AND {these}", subscription=subscription, **values)
    if deleted != len(seqs):
        raise Superseded
    sql.run(
        "{one_plan} INSERT INTO {handled} (subscription, at, seq, first_seq, messages, waited, seqs)"
        " VALUES (:subscription, {now}, :high, :low, :messages, {now} - :received, :numbers)",
        subscription=subscription,
        messages=len(seqs),
        received=done[0].received_at,
        numbers=f",{','.join(map(str, seqs))},",
        **values,
    )


def fail(sql: Sql, subscription: str, failure: Failure) -> None:
    """Record a failed attempt and hold the message's key, in the caller's transaction or a new one."""
    with sql.transaction():
        if not sql.run(
            "UPDATE {inbox} SET state = :state, attempts = :attempts, due_at = {now} + :delay, failed_at = {now},"
            " reason = :reason, error = :error, passed = :passed,"
            f" suspicion = :suspicion WHERE {READY} AND seq = :seq",
            state=int(State.DEAD if failure.delay is None else State.WAITING),
            attempts=failure.attempts,
            delay=failure.delay,
            reason=str(failure.reason),
            error=failure.error,
            passed=int(failure.passed),
            suspicion=int(failure.suspicion),
            subscription=subscription,
            seq=failure.seq,
        ):
            raise Superseded
        if not failure.passed:
            holds.hold(sql, inbox_line(subscription), failure.key, failure.seq)
        note(sql, subscription, failure.seq, failure.attempts, failure.reason, failure.error, failure.detail)


def note(
    sql: Sql,
    subscription: str,
    seq: int,
    attempt: int,
    event: str,
    error: str | None = None,
    detail: str = "",
) -> None:
    """Add to a message's journal."""
    sql.run(
        "INSERT INTO {journal} (subscription, at, seq, attempt, event, error, detail)"
        " VALUES (:subscription, {now}, :seq, :attempt, :event, :error, :detail)",
        subscription=subscription,
        seq=seq,
        attempt=attempt,
        event=str(event),
        error=error,
        detail=detail or None,
    )


def suspect(sql: Sql, subscription: str, seqs: list[int]) -> list[Row]:
    """Raise the suspicion on a dead process's messages. Return those that were alone in it when it died."""
    these, values = among(sql, seqs)
    claimed, values["subscription"] = f"{READY} AND {these}", subscription
    sql.run(
        f"UPDATE {{inbox}} SET suspicion = suspicion + 1 WHERE {claimed} AND suspicion IN (0, 2)", **values
    )
    return sql.rows(
        f"SELECT seq, message_key, attempts, id, type FROM {{inbox}} WHERE {claimed} AND suspicion = 4",
        **values,
    )


def begin_trial(sql: Sql, subscription: str, seq: int) -> None:
    """Commit the fact that a suspect is about to run, where it will outlive the process."""
    sql.run(
        f"UPDATE {{inbox}} SET suspicion = suspicion + 1 WHERE {READY} AND seq = :seq AND suspicion IN (1, 3)",
        subscription=subscription,
        seq=seq,
    )


def hasten(sql: Sql, subscription: str) -> None:
    """Make the next retry ready ahead of its time."""
    waiting = "subscription = :subscription AND state = 1"
    seq = sql.value(
        f"SELECT seq FROM {{inbox}} WHERE {waiting} AND due_at IS NOT NULL ORDER BY due_at LIMIT 1",
        subscription=subscription,
    )
    if seq is not None:
        sql.run(
            f"UPDATE {{inbox}} SET state = 0, due_at = NULL WHERE {waiting} AND seq = :seq",
            subscription=subscription,
            seq=seq,
        )


def refused(sql: Sql, subscription: str) -> list[Row]:
    """The number and reason of each dead letter that a reader refused."""
    return sql.rows(
        "SELECT seq, reason FROM {inbox} WHERE subscription = :subscription AND state = 2"
        " AND reason IN ('contract', 'unreadable') ORDER BY seq",
        subscription=subscription,
    )


def revive(sql: Sql, subscription: str, seq: int, event: str) -> bool:
    """Give a dead letter a fresh set of attempts. It keeps its number, and so its place in its key."""
    with sql.transaction():
        revived = sql.run(
            "UPDATE {inbox} SET state = 0, attempts = 0, passed = 0, reason = NULL, error = NULL"
            " WHERE subscription = :subscription AND state = 2 AND seq = :seq",
            subscription=subscription,
            seq=seq,
        )
        if revived:
            note(sql, subscription, seq, 0, event)
    return bool(revived)


def remove_dead(sql: Sql, subscription: str, seq: int, event: str) -> bool:
    """Delete a dead letter. Its receipt stays, so a repeat does not bring it back. Then call `holds.release`."""
    with sql.transaction():
        removed = sql.run(
            "DELETE FROM {inbox} WHERE subscription = :subscription AND state = 2 AND seq = :seq",
            subscription=subscription,
            seq=seq,
        )
        if removed:
            note(sql, subscription, seq, 0, event)
    return bool(removed)
