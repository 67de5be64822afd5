"""What has been sent and handled: trimming it, and sending it again."""

from dataclasses import dataclass

from pydantic_core import from_json, to_json

from dostavka.store import outbox
from dostavka.store.holds import absent
from dostavka.store.records import FIRST_FILL, RESENT, route_to
from dostavka.store.sql import Sql

TRIMMED_AT_ONCE = 1000

_SETTLED = "AND " + absent("{inbox}", "m.subscription = t.subscription AND m.seq = t.seq")


@dataclass(frozen=True)
class Kept:
    """Rows that expire. `order` is the column that their index gives next."""

    table: str
    owned: str
    time: str = "at"
    order: str = "at"
    number: str = "seq"
    only: str = ""


SENT = Kept("{sent}", "service = :owner")
UNROUTED = Kept("{outbox}", "service = :owner AND state = 4", "created_at", "seq", only="AND command = 0")
RECEIPTS = Kept("{receipts}", "subscription = :owner", only=_SETTLED)
HANDLED = Kept("{handled}", "subscription = :owner")
JOURNAL = Kept("{journal}", "subscription = :owner", number="entry", only=_SETTLED)


def trim(sql: Sql, kept: Kept, owner: str, seconds: float) -> int:
    """Delete one small batch of expired rows. Several instances take different ones."""
    with sql.transaction(None, *sql.dialect.by_index):
        rows = sql.rows(
            f"SELECT {kept.order}, {kept.number} FROM {kept.table} t WHERE {kept.owned}"
            f" AND {kept.time} < {{now}} - :seconds {kept.only}"
            f" ORDER BY {kept.order} {sql.dialect.first(TRIMMED_AT_ONCE)} {{skip_locked}}",
            owner=owner,
            seconds=seconds,
        )
        if not rows:
            return 0
        numbers = [row[1] for row in rows]
        return sql.run(
            f"DELETE FROM {kept.table} WHERE {kept.owned} AND {kept.order} BETWEEN :first AND :last"
            f" AND {kept.number} BETWEEN :low AND :high AND {kept.number} IN :numbers",
            owner=owner,
            first=rows[0][0],
            last=rows[-1][0],
            low=min(numbers),
            high=max(numbers),
            numbers=numbers,
        )


def resend(sql: Sql, service: str, queue: str, since: float, until: float, first_fill: bool) -> int:
    """Copy the messages written in a time range back to the outbox, addressed to one queue, in their order."""
    columns = outbox.WRITTEN.split(", ")
    with sql.transaction():
        found = sql.rows(
            "SELECT seq, at, length(body) FROM {sent} WHERE service = :service AND at >= :since"
            " AND created_at >= :since AND created_at < :until ORDER BY seq",
            service=service,
            since=since,
            until=until,
        )
        step = max(1, min(1000, (16 << 20) // max((row[2] for row in found), default=1)))
        for start in range(0, len(found), step):
            seqs, times, _ = zip(*found[start : start + step], strict=True)
            copies = []
            for created_at, *values in sql.rows(
                f"SELECT created_at, {outbox.WRITTEN} FROM {{sent}} WHERE service = :service"
                " AND at BETWEEN :first AND :last AND seq IN :seqs ORDER BY seq",
                service=service,
                first=min(times),
                last=max(times),
                seqs=list(seqs),
            ):
                row = dict(zip(columns, values, strict=True))
                headers = from_json(row["headers"] or "{}") | {
                    RESENT: f"{created_at!r} {row['route'] or row['type']}"
                }
                if first_fill:
                    headers[FIRST_FILL] = "1"
                # `command` is cleared so that a copy which finds no queue expires like an event.
                copies.append(
                    row | {"route": route_to("", queue), "headers": to_json(headers).decode(), "command": 0}
                )
            outbox.add(sql, copies)
    return len(found)
