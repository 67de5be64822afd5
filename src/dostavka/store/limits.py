"""What all processes know of a limit: its last reserved start, its pause, and who holds its places.

A bucket is one limit, or one tenant's part of it. Its row in `limits` is also the lock on its places.
"""

from collections import defaultdict
from dataclasses import dataclass

from dostavka.store.sql import Sql

_TRIMMED_AT_ONCE = 1000


@dataclass
class Pace:
    """A bucket's row. Times are by the database's clock."""

    bucket: str
    last_start: float
    paused_until: float
    expires_at: float
    """From then on the row says no more than a missing one would."""


@dataclass
class Holder:
    """One process's part in a bucket's places."""

    bucket: str
    process: str
    held: int
    wanted: int
    since: float
    """Its position in the queue for places."""


def lock(sql: Sql, service: str, buckets: list[str]) -> tuple[float, dict[str, Pace]]:
    """Within a transaction. Returns the time at which the last lock was had, and the rows."""
    # Everyone locks in the same order, so there is no deadlock. The upsert locks an existing row too.
    sql.many(
        "INSERT INTO {limits} (service, bucket, last_start, paused_until, expires_at)"
        " VALUES (:service, :bucket, :never, :never, :never) "
        + sql.dialect.upsert(["service", "bucket"], ["service"]),
        [{"service": service, "bucket": bucket, "never": 0.0} for bucket in sorted(buckets)],
    )
    rows = sql.rows(
        "SELECT {now}, bucket, last_start, paused_until, expires_at FROM {limits}"
        " WHERE service = :service AND bucket IN :buckets",
        service=service,
        buckets=buckets,
    )
    return float(rows[0][0]), {row[1]: Pace(*row[1:]) for row in rows}


def write_paces(sql: Sql, service: str, paces: list[Pace]) -> None:
    sql.many(
        "INSERT INTO {limits} (service, bucket, last_start, paused_until, expires_at)"
        " VALUES (:service, :bucket, :last_start, :paused_until, :expires_at) "
        + sql.dialect.upsert(["service", "bucket"], ["last_start", "paused_until", "expires_at"]),
        [vars(pace) | {"service": service} for pace in paces],
    )


def holders(sql: Sql, service: str, buckets: list[str]) -> defaultdict[str, list[Holder]]:
    found = defaultdict(list)
    statement = (
        "SELECT bucket, process, held, wanted, since FROM {places}"
        " WHERE service = :service AND bucket IN :buckets"
    )
    for row in sql.rows(statement, service=service, buckets=buckets) if buckets else ():
        found[row[0]].append(Holder(*row))
    return found


def write_holders(sql: Sql, service: str, changed: list[Holder]) -> None:
    sql.many(
        "INSERT INTO {places} (service, bucket, process, held, wanted, since)"
        " VALUES (:service, :bucket, :process, :held, :wanted, :since) "
        + sql.dialect.upsert(["service", "bucket", "process"], ["held", "wanted", "since"]),
        [vars(holder) | {"service": service} for holder in changed],
    )


def free_places(sql: Sql, service: str, process: str, buckets: list[str] | None = None) -> None:
    """Free a process's places in these buckets, or in all."""
    sql.run(
        "DELETE FROM {places} WHERE service = :service AND process = :process"
        + (" AND bucket IN :buckets" if buckets else ""),
        service=service,
        process=process,
        buckets=buckets,
    )


def contended(sql: Sql, service: str, process: str) -> list[str]:
    """The buckets in which another process wants more places than it has."""
    return sql.column(
        "SELECT DISTINCT bucket FROM {places} WHERE service = :service AND process <> :process AND wanted > held",
        service=service,
        process=process,
    )


def pauses(sql: Sql, service: str) -> dict[str, float]:
    """The paused buckets, and the seconds that each has left."""
    rows = sql.rows(
        "SELECT bucket, paused_until - {now} FROM {limits} WHERE service = :service AND paused_until > {now}",
        service=service,
    )
    return {bucket: float(seconds) for bucket, seconds in rows}


def end_pauses(sql: Sql, service: str, buckets: list[str]) -> None:
    sql.many(
        "UPDATE {limits} SET paused_until = 0 WHERE service = :service AND bucket = :bucket",
        [{"service": service, "bucket": bucket} for bucket in sorted(buckets)],
    )


def trim(sql: Sql, service: str) -> bool:
    """Delete some of the rows that say nothing any more. True if there may be more."""
    for process in sql.column(
        "SELECT DISTINCT process FROM {places} WHERE service = :service"
        " AND process NOT IN (SELECT id FROM {processes})",
        service=service,
    ):
        free_places(sql, service, process)
    expired = "{limits} WHERE service = :service AND expires_at < {now}"
    if not sql.exists(expired, service=service):
        return False
    with sql.transaction():
        buckets = sql.column(
            f"SELECT bucket FROM {expired} ORDER BY bucket {sql.dialect.limit(_TRIMMED_AT_ONCE)} {{skip_locked}}",
            service=service,
        )
        if buckets:
            sql.run(f"DELETE FROM {expired} AND bucket IN :buckets", service=service, buckets=buckets)
    return len(buckets) == _TRIMMED_AT_ONCE
