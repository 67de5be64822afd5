"""Messages that wait in the inbox for a limit.

Such a message is not ready, so no read walks over it and intake does not count it. It holds its key as a
retry does. The `throttled` table is the index by which a bucket's oldest messages are found again.
"""

from collections.abc import Mapping, Sequence

from dostavka.store import inbox
from dostavka.store.records import Delivery, State
from dostavka.store.sql import Sql

_THROTTLED = f"subscription = :subscription AND state = {State.THROTTLED:d}"
_OF_BUCKET = "subscription = :subscription AND bucket = :bucket"


def put(sql: Sql, subscription: str, by_bucket: Mapping[str, Sequence[Sequence[Delivery]]]) -> None:
    """Each sequence has one key's next messages. Its first is throttled, and the others are parked behind that."""
    with sql.transaction():
        numbers = _numbers_of_intact_keys(sql, subscription, by_bucket)
        if not numbers:
            return
        firsts = [key[0] for keys in numbers.values() for key in keys]
        followers = [seq for keys in numbers.values() for key in keys for seq in key[1:]]
        changed = _set_state(sql, subscription, firsts, State.READY, State.THROTTLED)
        # The derived tables rename the columns, which MySQL's upsert would otherwise find ambiguous.
        for bucket, keys in numbers.items():
            these, values = sql.dialect.among([key[0] for key in keys])
            sql.run(
                "INSERT INTO {throttled} (subscription, bucket, seq, part) SELECT :subscription, :bucket, n, p"
                f" FROM (SELECT seq AS n, {{partition}} AS p FROM {{inbox}} WHERE {_THROTTLED} AND {these}) m"
                " WHERE n IS NOT NULL " + sql.dialect.upsert(["subscription", "bucket", "seq"]),
                subscription=subscription,
                bucket=bucket,
                **values,
            )
        these, values = sql.dialect.among(firsts)
        sql.run(
            "INSERT INTO {holds} (owner, message_key, seq) SELECT :subscription, k, n"
            f" FROM (SELECT message_key AS k, seq AS n FROM {{inbox}} WHERE {_THROTTLED} AND {these}) m"
            " WHERE k IS NOT NULL " + sql.dialect.upsert(["owner", "message_key", "seq"]),
            subscription=subscription,
            **values,
        )
        # If one of the first has gone meanwhile, its key has no hold, and nothing may be parked behind it.
        if followers and changed == len(firsts):
            _set_state(sql, subscription, followers, State.READY, State.PARKED)


def _numbers_of_intact_keys(
    sql: Sql, subscription: str, by_bucket: Mapping[str, Sequence[Sequence[Delivery]]]
) -> dict[str, list[list[int]]]:
    """A key is left out if any of its messages has gone since it was read. The rest of it is read again."""
    deliveries = [delivery for keys in by_bucket.values() for key in keys for delivery in key]
    ready = inbox.still_ready(sql, subscription, deliveries)
    numbers: dict[str, list[list[int]]] = {}
    for bucket, keys in by_bucket.items():
        for key in keys:
            seqs = [delivery.seq for delivery in key]
            if ready.issuperset(seqs):
                numbers.setdefault(bucket, []).append(seqs)
    return numbers


def _set_state(sql: Sql, subscription: str, seqs: list[int], old: State, new: State) -> int:
    these, values = sql.dialect.among(seqs)
    # A woken message is old, but has been work only from now on. So it does not look like a stall.
    due_at = "{now}" if new is State.READY else "NULL"
    return sql.run(
        f"UPDATE {{inbox}} {{by_key}} SET state = {new:d}, due_at = {due_at}"
        f" WHERE subscription = :subscription AND state = {old:d} AND {these}",
        subscription=subscription,
        **values,
    )


def first_of_each(sql: Sql, subscription: str, partitions: list[int]) -> dict[str, int]:
    """The buckets that have messages in these partitions, each with the number of its oldest."""
    rows = sql.rows(
        "SELECT bucket, min(seq) FROM {throttled} WHERE subscription = :subscription AND part IN :partitions"
        " GROUP BY bucket",
        subscription=subscription,
        partitions=partitions,
    )
    return {bucket: seq for bucket, seq in rows}  # noqa: C416


def oldest(sql: Sql, subscription: str, bucket: str, partitions: list[int], count: int) -> list[int]:
    return sql.column(
        f"SELECT seq FROM {{throttled}} WHERE {_OF_BUCKET} AND part IN :partitions"
        f" ORDER BY seq {sql.dialect.first(count)}",
        subscription=subscription,
        bucket=bucket,
        partitions=partitions,
    )


def bucket_among(sql: Sql, subscription: str, seq: int, buckets: list[str]) -> str | None:
    """The one of these buckets in which a message waits, if any."""
    bucket: str | None = sql.value(
        "SELECT bucket FROM {throttled} WHERE subscription = :subscription AND bucket IN :buckets AND seq = :seq",
        subscription=subscription,
        buckets=buckets,
        seq=seq,
    )
    return bucket


def wake(sql: Sql, subscription: str, by_bucket: Mapping[str, list[int]]) -> list[Delivery]:
    """Make these messages ready again, and return them in order."""
    seqs = [seq for group in by_bucket.values() for seq in group]
    with sql.transaction():
        for bucket, group in by_bucket.items():
            these, values = sql.dialect.among(group)
            sql.run(
                f"DELETE FROM {{throttled}} WHERE {_OF_BUCKET} AND {these}",
                subscription=subscription,
                bucket=bucket,
                **values,
            )
        _set_state(sql, subscription, seqs, State.THROTTLED, State.READY)
        woken = inbox.ready_among(sql, subscription, seqs)
        _lift_idle_holds(sql, subscription, [one for one in woken if one.hold == one.seq])
    return woken


def _lift_idle_holds(sql: Sql, subscription: str, woken: list[Delivery]) -> None:
    """A hold with nothing parked behind it can go now, which saves a transaction after each message."""
    if not woken:
        return
    of_keys, keys = sql.dialect.among_keys([one.key for one in woken if one.key])
    values = {"subscription": subscription, "seqs": [one.seq for one in woken]}
    these = f"owner = :subscription AND {of_keys} AND seq + 0 IN :seqs"
    # Parking takes this lock too, so the next statement sees all that has been parked.
    sql.rows(f"SELECT seq FROM {{holds}} WHERE {these} {{lock}}", keys=keys, **values)
    idle = sql.column(
        f"SELECT message_key FROM {{holds}} h WHERE {these} AND (SELECT m.seq FROM {{inbox}} m"
        f" WHERE m.message_key = h.message_key AND m.subscription = :subscription AND m.state = {State.PARKED:d}"
        f" {sql.dialect.limit(1)}) IS NULL",
        keys=keys,
        **values,
    )
    if idle:
        sql.run(f"DELETE FROM {{holds}} WHERE {these}", keys=sql.dialect.among_keys(idle)[1], **values)
    lifted = set(idle)
    for delivery in woken:
        if delivery.key in lifted:
            delivery.hold = None
