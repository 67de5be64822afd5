"""The inbox: messages that a subscription has received and not yet handled.

A message gets its receipt when it arrives, and the receipt's unique identity turns away repeats. It
counts as handled once its inbox row is gone, which happens only in its handler's transaction.

After a failover to a lagging replica, a number that a process remembers may belong to another message. So a
function that acts on a message which was read earlier takes the whole `Delivery`, and checks its identity.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dostavka.errors import DatabaseError, Superseded
from dostavka.store import erasure, holds
from dostavka.store.holds import inbox_table
from dostavka.store.records import (
    INLINE_BYTES,
    PARTITIONS,
    Arrival,
    Delivery,
    Failure,
    Lane,
    Reason,
    Receipt,
    State,
)
from dostavka.store.sql import Row, Sql

READY = f"subscription = :subscription AND state = {State.READY:d}"
WAITING = f"subscription = :subscription AND state = {State.WAITING:d}"
DEAD = f"subscription = :subscription AND state = {State.DEAD:d}"
THE_MESSAGE = f"{READY} AND seq = :seq AND id = :id AND source = :source"
"""The condition that a row is still the message that was read. `identity` gives its values."""
WRITTEN_AT = "coalesce(written_at, received_at)"
"""When a message was written. One that an earlier release stored counts from its arrival."""
_DELIVERIES = (
    f"SELECT seq, message_key, {holds.EARLIEST}, attempts, size,"
    f" CASE WHEN size <= {INLINE_BYTES} THEN body END AS body,"
    f" CASE WHEN length(properties) <= {INLINE_BYTES} THEN properties END AS properties,"
    f" id, source, type, suspicion, {WRITTEN_AT}, {{partition}} FROM {{inbox}} m"
)


def all_ready(sql: Sql) -> str:
    """As `READY`, for a statement that has no range of numbers to go by."""
    return READY + sql.dialect.from_head("inbox", ":subscription")


def receive(sql: Sql, subscription: str, arrivals: Sequence[Arrival]) -> int:
    """Store the messages that are new, in order, and return how many were."""
    distinct: dict[tuple[str, str], Arrival] = {}
    for arrival in arrivals:
        distinct.setdefault((arrival.id, arrival.source), arrival)
    batch = list(distinct.values())
    if not any(erasure.id_reveals_key(arrival.id, arrival.key) for arrival in batch):
        return sql.dialect.receive(sql, subscription, batch) if batch else 0
    # `forget` replaces such an id in its receipt, so the unique index alone would let a repeat in.
    with sql.transaction(None, *sql.dialect.by_index):
        batch = erasure.without_erased_repeats(sql, subscription, batch)
        return sql.dialect.receive(sql, subscription, batch) if batch else 0


def receive_piecewise(sql: Sql, subscription: str, letter: Arrival, piece_bytes: int) -> None:
    """Store a dead letter whose body is too large for one statement."""
    with sql.transaction():
        if not receive(sql, subscription, [replace(letter, body=b"")]):
            return
        values = {"subscription": subscription, "id": letter.id, "source": letter.source}
        seq = sql.value(
            "SELECT seq FROM {receipts} WHERE id = :id AND subscription = :subscription AND source = :source",
            **values,
        )
        for start in range(0, len(letter.body), piece_bytes):
            sql.run(
                f"UPDATE {{inbox}} {{by_key}} SET body = {sql.dialect.concatenated('body', ':piece')}, size = :size"
                f" WHERE {DEAD} AND seq = :seq",
                piece=letter.body[start : start + piece_bytes],
                size=len(letter.body),
                seq=seq,
                **values,
            )
        # Outside strict mode, MySQL empties a value that outgrows its packet size, and only warns.
        size = sql.value(f"SELECT length(body) FROM {{inbox}} WHERE {DEAD} AND seq = :seq", seq=seq, **values)
        if size != len(letter.body):
            raise DatabaseError(f"the database kept {size} of a message's {len(letter.body)} bytes")


def runnable(sql: Sql, subscription: str, limit: int) -> int:
    """Count the ready messages, up to a limit."""
    rows = f"SELECT 1 FROM {{inbox}} WHERE {all_ready(sql)} ORDER BY seq {sql.dialect.first(limit)}"
    return int(sql.value(f"SELECT count(*) FROM ({rows}) m", subscription=subscription))


def ready(
    sql: Sql, subscription: str, limit: int, partitions: list[int], but_keys: list[str], but_seqs: list[int]
) -> tuple[list[Delivery], bool]:
    """The oldest messages of these partitions that can run, and whether there may be more."""
    conditions, lists = all_ready(sql), {}
    if len(partitions) < PARTITIONS:
        is_wanted, lists["partitions"] = sql.dialect.is_listed("{partition}", "partitions", partitions)
        conditions += f" AND {is_wanted}"
    if but_keys:
        is_busy, lists["keys"] = sql.dialect.is_listed("message_key", "keys", but_keys)
        conditions += f" AND (message_key IS NULL OR NOT ({is_busy}))"
    if but_seqs:
        # `+ 0` keeps a long list out of the planning.
        is_read, lists["seqs"] = sql.dialect.is_listed("seq + 0", "seqs", but_seqs)
        conditions += f" AND NOT ({is_read})"
    queue_table = inbox_table(subscription)
    # A read does not go on from where the last one ended: a transaction that commits late has a lower number.
    rows = sql.rows(
        f"{sql.dialect.claiming(sql)}{_DELIVERIES} WHERE {conditions} ORDER BY seq {sql.dialect.first(limit)}",
        subscription=subscription,
        owner=queue_table.owner,
        **lists,
    )
    return holds.unblocked(sql, queue_table, [Delivery(*row) for row in rows]), len(rows) == limit


def ready_among(sql: Sql, subscription: str, seqs: list[int]) -> list[Delivery]:
    """Those of these messages that can run, in order. Each must be the first that is ready in its key."""
    these, values = sql.dialect.among(seqs)
    queue_table = inbox_table(subscription)
    rows = sql.rows(
        f"{_DELIVERIES} WHERE {READY} AND {these} ORDER BY seq",
        subscription=subscription,
        owner=queue_table.owner,
        **values,
    )
    return holds.unblocked(sql, queue_table, [Delivery(*row) for row in rows])


def newest_ready(
    sql: Sql, subscription: str, limit: int, partitions: list[int], but_lanes: Container[Lane]
) -> list[Delivery]:
    """For the keys of the newest ready messages, the first that can run. It reads the whole backlog once."""
    newest = sql.rows(
        f"SELECT seq, message_key FROM {{inbox}} WHERE {all_ready(sql)} AND {{partition}} IN :partitions"
        f" ORDER BY seq DESC {sql.dialect.first(limit)}",
        subscription=subscription,
        partitions=partitions,
    )
    seqs = [seq for seq, key in newest if not key and seq not in but_lanes]
    if keys := sorted({key for _, key in newest if key and key not in but_lanes}):
        seqs += sql.column(
            f"SELECT min(seq) FROM {{inbox}} WHERE {all_ready(sql)} AND (message_key IN :keys) {{as_filter}}"
            " GROUP BY message_key",
            subscription=subscription,
            keys=keys,
        )
    return ready_among(sql, subscription, seqs) if seqs else []


def identity(delivery: Delivery) -> dict[str, Any]:
    return {"seq": delivery.seq, "id": delivery.id, "source": delivery.source}


def still_ready(sql: Sql, subscription: str, deliveries: Sequence[Delivery]) -> set[int]:
    """`THE_MESSAGE` for many: the numbers that are still these messages'. Change them in the same transaction."""
    these, values = sql.dialect.among([delivery.seq for delivery in deliveries])
    rows = sql.rows(
        f"SELECT seq, id, source FROM {{inbox}} WHERE {READY} AND {these}",
        subscription=subscription,
        **values,
    )
    stored = {tuple(row) for row in rows}
    return {one.seq for one in deliveries if (one.seq, one.id, one.source) in stored}


def contents(sql: Sql, subscription: str, deliveries: Sequence[Delivery]) -> dict[int, Row]:
    """The body and properties of each of these messages that is still ready, by its number."""
    wanted = {(one.seq, one.id, one.source) for one in deliveries}
    found = {}
    for these, values in holds.among_near(sql, [one.seq for one in deliveries]):
        rows = sql.rows(
            f"SELECT seq, id, source, body, properties FROM {{inbox}} WHERE {READY} AND {these}",
            subscription=subscription,
            **values,
        )
        for seq, id, source, body, properties in rows:
            if (seq, id, source) in wanted:
                found[seq] = body, properties
    return found


def content(sql: Sql, subscription: str, delivery: Delivery) -> Row:
    """A ready message's body and properties."""
    row = contents(sql, subscription, [delivery]).get(delivery.seq)
    if row is None:
        raise Superseded
    return row


def dead_content(sql: Sql, subscription: str, seq: int) -> Row:
    """A dead letter's body and properties."""
    row = sql.row(
        f"SELECT body, properties FROM {{inbox}} WHERE {DEAD} AND seq = :seq",
        subscription=subscription,
        seq=seq,
    )
    if row is None:
        raise Superseded
    return row


def finish(sql: Sql, receipt: Receipt) -> list[str]:
    """Record messages as handled. Of two transactions that ran one message, only one deletes its row.

    Returns the statements that are left to send, in one round trip with the commit.
    """
    if statements := sql.dialect.receipt_statements(sql, receipt):
        return statements
    done = receipt.deliveries
    seqs = [delivery.seq for delivery in done]
    with sql.dialect.own_rights(sql):
        sql.dialect.require_claim(sql, receipt)
        # By id too, since after a failover a number may belong to another message.
        deleted = sql.dialect.delete(
            sql,
            "{inbox}",
            f"{READY} AND (coalesce(id, '') IN :ids) {{as_filter}}",
            seqs,
            subscription=receipt.subscription,
            ids=[delivery.id for delivery in done],
        )
        if deleted != len(seqs):
            raise Superseded
        sql.run(
            "{one_plan} INSERT INTO {handled} (subscription, at, seq, first_seq, messages, waited, seqs)"
            " VALUES (:subscription, {now}, :high, :low, :messages, {now} - :written, :numbers)",
            subscription=receipt.subscription,
            messages=len(seqs),
            written=min(delivery.written_at for delivery in done),
            numbers=f",{','.join(map(str, seqs))},",
            low=min(seqs),
            high=max(seqs),
        )
    return []


def is_unflushed(sql: Sql, seq: int) -> bool:
    """Whether a message's handler has committed, and the commit is not yet known to be on disk."""
    return bool(sql.rows("SELECT 1 FROM {unflushed} WHERE seq = :seq", seq=seq))


def fail(sql: Sql, subscription: str, delivery: Delivery, failure: Failure) -> None:
    """Record a failed attempt and hold the message's key, in the caller's transaction or a new one."""
    with sql.transaction():
        if not sql.run(
            "UPDATE {inbox} {by_key} SET state = :state, attempts = :attempts, due_at = {now} + :delay, failed_at = {now},"
            " reason = :reason, error = :error, passed = :passed, announce_at = NULL,"
            f" suspicion = :suspicion WHERE {THE_MESSAGE}",
            state=int(State.DEAD if failure.delay is None else State.WAITING),
            attempts=failure.attempts,
            delay=failure.delay,
            reason=str(failure.reason),
            error=failure.error,
            passed=int(failure.releases_key),
            suspicion=int(failure.suspicion),
            subscription=subscription,
            **identity(delivery),
        ):
            raise Superseded
        if not failure.releases_key:
            holds.hold(sql, inbox_table(subscription), failure.key, failure.seq)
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
        "{one_plan} INSERT INTO {journal} (subscription, at, seq, attempt, event, error, detail)"
        " VALUES (:subscription, {now}, :seq, :attempt, :event, :error, :detail)",
        subscription=subscription,
        seq=seq,
        attempt=attempt,
        event=str(event),
        error=error,
        detail=detail or None,
    )


def postpone(sql: Sql, subscription: str, deliveries: Sequence[Delivery]) -> None:
    """Make messages wait like retries that are due, with no attempt spent. At most one of each key."""
    these, values = sql.dialect.among([delivery.seq for delivery in deliveries])
    with sql.transaction():
        if len(still_ready(sql, subscription, deliveries)) != len(deliveries):
            raise Superseded
        changed = sql.run(
            f"UPDATE {{inbox}} {{by_key}} SET state = {State.WAITING:d}, due_at = {{now}},"
            " reason = coalesce(reason, :reason)"
            f" WHERE {READY} AND {these}",
            subscription=subscription,
            reason=str(Reason.PROBE),
            **values,
        )
        if changed != len(deliveries):
            raise Superseded
        for delivery in deliveries:
            holds.hold(sql, inbox_table(subscription), delivery.key, delivery.seq)


def set_suspicion(sql: Sql, subscription: str, deliveries: Sequence[Delivery], suspicion: int) -> None:
    """Mark those of these messages that are still ready."""
    with sql.transaction():
        if seqs := still_ready(sql, subscription, deliveries):
            these, values = sql.dialect.among(sorted(seqs))
            sql.run(
                f"UPDATE {{inbox}} {{by_key}} SET suspicion = :suspicion WHERE {READY} AND {these}",
                subscription=subscription,
                suspicion=int(suspicion),
                **values,
            )


def wake_probe(sql: Sql, subscription: str, type: str, partitions: list[int], newest: bool) -> int | None:
    """Make one waiting message of a type ready ahead of its time: the newest, or the one due first."""
    seq: int | None = sql.value(
        f"SELECT seq FROM {{inbox}} WHERE {WAITING} AND due_at IS NOT NULL AND type = :type"
        f" AND (reason <> '{Reason.DEFERRED}' OR due_at <= {{now}})"  # its handler has said how long to wait
        f" AND {{partition}} IN :partitions ORDER BY {'seq DESC' if newest else 'due_at'} {sql.dialect.first(1)}",
        subscription=subscription,
        type=type,
        partitions=partitions,
    )
    if seq is not None:
        sql.run(
            f"UPDATE {{inbox}} {{by_key}} SET state = {State.READY:d}, due_at = NULL WHERE {WAITING} AND seq = :seq",
            subscription=subscription,
            seq=seq,
        )
    return seq


class Refused(NamedTuple):
    """A dead letter that a reader refused."""

    seq: int
    id: str
    reason: str
    partition: int
    type: str
    key: str | None
    releases_key: bool


def refused(sql: Sql, subscription: str, after: int, limit: int) -> tuple[list[Refused], int | None]:
    """The refused among the next `limit` dead letters. If more may follow those, also the last one's number."""
    page = f"SELECT seq FROM {{inbox}} WHERE {DEAD} AND seq > :after ORDER BY seq {sql.dialect.first(limit)}"
    [(count, last)] = sql.rows(
        f"SELECT count(*), max(seq) FROM ({page}) m", subscription=subscription, after=after
    )
    if not count:
        return [], None
    rows = sql.rows(
        f"SELECT seq, id, reason, {{partition}}, type, message_key, passed FROM {{inbox}} WHERE {DEAD}"
        f" AND seq > :after AND seq <= :last AND reason IN ('{Reason.CONTRACT}', '{Reason.UNREADABLE}')"
        f" ORDER BY seq {sql.dialect.first(limit)}",
        subscription=subscription,
        after=after,
        last=last,
    )
    return [Refused(*row) for row in rows], last if count == limit else None


def release_keys_of(sql: Sql, subscription: str, letters: list[Refused]) -> None:
    """Let the keys of these dead letters go on past them."""
    these, values = sql.dialect.among([letter.seq for letter in letters])
    sql.run(
        f"UPDATE {{inbox}} {{by_key}} SET passed = 1 WHERE {DEAD} AND {these}",
        subscription=subscription,
        **values,
    )
    if keys := {letter.key for letter in letters if letter.key is not None}:
        holds.release(sql, inbox_table(subscription), list(keys))


def revive(sql: Sql, subscription: str, seq: int, event: str) -> bool:
    """Give a dead letter a fresh set of attempts. It keeps its number, and so its place in its key."""
    with sql.transaction():
        revived = sql.run(
            f"UPDATE {{inbox}} {{by_key}} SET state = {State.READY:d}, attempts = 0, passed = 0, reason = NULL, error = NULL"
            f" WHERE {DEAD} AND seq = :seq",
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
            f"DELETE FROM {{inbox}} WHERE {DEAD} AND seq = :seq",
            subscription=subscription,
            seq=seq,
        )
        if removed:
            note(sql, subscription, seq, 0, event)
    return bool(removed)
