"""Who handles what: the partitions that each process has leased, and how far it has read in them.

A message's partition is a hash of its key, which the database computes. So a key has one owner at a
time, whoever stored its messages.
"""

from dataclasses import dataclass

from dostavka.store.inbox import READY, WRITTEN_AT
from dostavka.store.records import PARTITIONS, Delivery
from dostavka.store.sql import Sql

_OF_PROCESS = "subscription = :subscription AND process = :process"
_EVERY_PARTITION = " UNION ALL ".join(f"SELECT {partition} AS n" for partition in range(PARTITIONS))


@dataclass(frozen=True, slots=True)
class Lease:
    process: str
    wanted_by: str | None = None


def read(sql: Sql, subscription: str) -> dict[int, Lease]:
    """The lease of each partition that has one."""
    rows = sql.rows(
        "SELECT part, process, wanted_by FROM {leases} WHERE subscription = :subscription",
        subscription=subscription,
    )
    return {partition: Lease(process, wanted_by) for partition, process, wanted_by in rows}


def take(sql: Sql, subscription: str, process: str, partitions: list[int]) -> None:
    """Lease those of these partitions that are still free."""
    sql.run(
        "INSERT INTO {leases} (subscription, part, process)"
        f" SELECT :subscription, n, :process FROM ({_EVERY_PARTITION}) every_one WHERE n IN :partitions ORDER BY n "
        + sql.dialect.upsert(["subscription", "part"]),
        subscription=subscription,
        process=process,
        partitions=partitions,
    )


def ask(sql: Sql, subscription: str, process: str, partitions: list[int]) -> None:
    """Ask the owners to hand these partitions over, unless another process has asked first."""
    sql.run(
        "UPDATE {leases} SET wanted_by = :process WHERE subscription = :subscription"
        " AND part IN :partitions AND wanted_by IS NULL AND process <> :process",
        subscription=subscription,
        process=process,
        partitions=partitions,
    )


def answer(sql: Sql, subscription: str, process: str, partitions: list[int], *, hand_over: bool) -> None:
    """Give these partitions to the processes that have asked for them, or decline to."""
    new_owner = "wanted_by" if hand_over else "process"
    sql.run(
        f"UPDATE {{leases}} SET process = {new_owner}, wanted_by = NULL"
        f" WHERE {_OF_PROCESS} AND part IN :partitions AND wanted_by IS NOT NULL",
        subscription=subscription,
        process=process,
        partitions=partitions,
    )


def release(sql: Sql, subscription: str, process: str, partitions: list[int]) -> int:
    """Free those of these partitions that a process still has. Return how many that were."""
    return sql.run(
        f"DELETE FROM {{leases}} WHERE {_OF_PROCESS} AND part IN :partitions",
        subscription=subscription,
        process=process,
        partitions=partitions,
    )


def open_claim(sql: Sql, subscription: str, process: str, token: str) -> None:
    """Start afresh: only what is read from now on, under this token, can commit."""
    sql.run(
        "INSERT INTO {claims} (subscription, process, token, server)"
        " VALUES (:subscription, :process, :token, {server}) "
        + sql.dialect.upsert(["subscription", "process"], ["token", "server"]),
        subscription=subscription,
        process=process,
        token=token,
    )


def move_horizon(sql: Sql, subscription: str, process: str, token: str, horizon: int) -> bool:
    """Note how far a process has read, before it runs any of it. False if its claim is gone."""
    return bool(
        sql.run(
            f"{{one_plan}} UPDATE {{claims}} SET horizon = :horizon"
            f" WHERE {_OF_PROCESS} AND token = :token AND server = {{server}}",
            subscription=subscription,
            process=process,
            token=token,
            horizon=horizon,
        )
    )


def claim_of(sql: Sql, subscription: str, process: str) -> tuple[str | None, int]:
    """A process's token and horizon."""
    row = sql.row(
        f"SELECT token, horizon FROM {{claims}} WHERE {_OF_PROCESS} AND server = {{server}}",
        subscription=subscription,
        process=process,
    )
    return (row[0], row[1]) if row else (None, 0)


def close_claim(sql: Sql, subscription: str, process: str) -> None:
    """Forget a process that has stopped or died, and what it had asked for."""
    names = {"subscription": subscription, "process": process}
    sql.run(f"DELETE FROM {{claims}} WHERE {_OF_PROCESS}", **names)
    sql.run(
        "UPDATE {leases} SET wanted_by = NULL WHERE subscription = :subscription AND wanted_by = :process",
        **names,
    )


def maybe_running(sql: Sql, subscription: str, process: str, partitions: list[int]) -> list[Delivery]:
    """The messages that a silent process may have begun: each key's first, up to its horizon. No bodies."""
    rows = sql.rows(
        "SELECT seq, message_key, NULL, attempts, size, NULL, NULL, id, source, type, suspicion,"
        f" {WRITTEN_AT}, {{partition}} FROM {{inbox}} WHERE {READY} AND seq IN (SELECT min(seq) FROM {{inbox}} WHERE {READY}"
        " AND seq <= :horizon AND {partition} IN :partitions"
        " GROUP BY message_key, CASE WHEN message_key IS NULL THEN seq END)",
        subscription=subscription,
        horizon=claim_of(sql, subscription, process)[1],
        partitions=partitions,
    )
    return [Delivery(*row) for row in rows]


def is_claimed(sql: Sql, subscription: str, seq: int) -> bool:
    """Whether the owner of a ready message's partition has read as far as the message."""
    partition = f"SELECT {{partition}} FROM {{inbox}} WHERE {READY} AND seq = :seq"
    return bool(
        sql.rows(
            "SELECT 1 FROM {leases} l JOIN {claims} c ON c.subscription = l.subscription AND c.process = l.process"
            f" WHERE l.subscription = :subscription AND c.horizon >= :seq AND l.part = ({partition})",
            subscription=subscription,
            seq=seq,
        )
    )
