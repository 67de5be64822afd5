"""What shows that a subscription's database has gone back in time, and the record of that."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from dostavka.store import registry
from dostavka.store.erasure import erased_id
from dostavka.store.sql import Sql


class Cause(Enum):
    DELETED = auto()  # its queue, bindings or exchange at the broker
    REWOUND = auto()  # its database


class ReceiptKey(NamedTuple):
    """A database that has gone back gives a receipt's number out again, but not with the same time."""

    at: float
    seq: int


def newest_receipt(sql: Sql, subscription: str) -> ReceiptKey | None:
    row = sql.row(
        "SELECT at, seq FROM {receipts} WHERE subscription = :subscription"
        f" ORDER BY at DESC, seq DESC {sql.dialect.first(1)}",
        subscription=subscription,
    )
    return None if row is None else ReceiptKey(*row)


def receipts_by_id(sql: Sql, subscription: str, ids: Collection[str]) -> dict[str, ReceiptKey]:
    """Those of these messages that have a receipt, from any source."""
    found = _receipts_by_id(sql, subscription, ids)
    # `forget` may have replaced an id a moment ago, which is no loss.
    erased = {erased_id(id): id for id in ids if id not in found}
    return found | {erased[id]: key for id, key in _receipts_by_id(sql, subscription, erased).items()}


def _receipts_by_id(sql: Sql, subscription: str, ids: Collection[str]) -> dict[str, ReceiptKey]:
    if not ids:
        return {}
    with sql.transaction(None, *sql.dialect.by_index):
        # The subscription is left out of the query, so that no plan reads all of its receipts.
        rows = sql.rows("SELECT subscription, id, at, seq FROM {receipts} WHERE id IN :ids", ids=list(ids))
    return {id: ReceiptKey(at, seq) for owner, id, at, seq in rows if owner == subscription}


def is_newly_missing(sql: Sql, subscription: str, receipt: ReceiptKey, kept_until: float) -> bool:
    """Whether a receipt has gone before its time, and that has not been reported yet."""
    values = {"subscription": subscription, "at": receipt.at, "seq": receipt.seq}
    this = "subscription = :subscription AND at = :at AND seq = :seq"
    if sql.exists(f"{{receipts}} WHERE {this}", **values):
        return False
    if sql.exists(f"{{rewinds}} WHERE {this}", **values):
        return False
    if sql.exists("{rearranged} WHERE subscription = :subscription AND until_at >= :at", **values):
        return False
    return float(sql.value("SELECT {now}")) < kept_until


def note_rearranged(sql: Sql, subscription: str) -> None:
    """Say that receipts so far may be deleted on purpose, no later than the commit that deletes them.

    A database that goes back to before that commit forgets this note too.
    """
    sql.run(
        "INSERT INTO {rearranged} (subscription, until_at) VALUES (:subscription, {now}) "
        + sql.dialect.upsert(["subscription"], ["until_at"]),
        subscription=subscription,
    )


def record_rewind(sql: Sql, subscription: str, lost: list[ReceiptKey]) -> float:
    """Note a gap, and the receipts whose loss showed it, if any are known. Return when the subscription began."""
    with sql.transaction():
        since = registry.set_gap(sql, subscription)
        found_at = sql.value("SELECT gap_at FROM {subscriptions} WHERE name = :name", name=subscription)
        for at, seq in lost or [ReceiptKey(found_at, 0)]:
            sql.run(
                "INSERT INTO {rewinds} (subscription, at, seq, found_at) VALUES (:subscription, :at, :seq, :found_at) "
                + sql.dialect.upsert(["subscription", "at", "seq"], ["found_at"]),
                subscription=subscription,
                at=at,
                seq=seq,
                found_at=found_at,
            )
    return since


def cause(sql: Sql, subscription: str, gap_at: float) -> Cause:
    """Of the gap that was found at that time."""
    rewinds = "{rewinds} WHERE subscription = :subscription AND found_at = :gap_at"
    is_rewind = sql.exists(rewinds, subscription=subscription, gap_at=gap_at)
    return Cause.REWOUND if is_rewind else Cause.DELETED
