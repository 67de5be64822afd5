"""What has been sent and handled: trimming it, and sending it again."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pydantic_core import from_json, to_json

from dostavka.store import outbox
from dostavka.store.holds import absent
from dostavka.store.records import FIRST_FILL, RESENT, State, route_to
from dostavka.store.sql import Row, Sql

TRIMMED_AT_ONCE = 1000
RESENT_AT_ONCE = 1000
_RESENT_BYTES = 16 << 20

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
UNROUTED = Kept(
    "{outbox}",
    f"service = :owner AND state = {State.UNROUTED:d}",
    "created_at",
    "seq",
    only="AND command = 0",
)
RECEIPTS = Kept("{receipts}", "subscription = :owner", only=_SETTLED)
HANDLED = Kept("{handled}", "subscription = :owner")
JOURNAL = Kept("{journal}", "subscription = :owner", number="entry", only=_SETTLED)


def trim(sql: Sql, kept: Kept, owner: str, seconds: float) -> int:
    """Delete one small batch of expired rows. Several instances take different ones."""
    deleted = 0
    after: float = -1
    # Rows that must stay can be many: commands that wait for ever, and the receipts of dead letters.
    # So the search goes through the table in windows, and ends at the first that is not wholly old.
    window = 2 * TRIMMED_AT_ONCE
    while deleted < TRIMMED_AT_ONCE:
        with sql.transaction(None, *sql.dialect.by_index):
            old, last = sql.rows(
                "SELECT count(CASE WHEN written < {now} - :seconds THEN 1 END), max(place) FROM"
                f" (SELECT {kept.order} AS place, {kept.time} AS written FROM {kept.table} WHERE {kept.owned}"
                f" AND {kept.order} > :after ORDER BY {kept.order} {sql.dialect.first(window)}) w",
                owner=owner,
                seconds=seconds,
                after=after,
            )[0]
            if old:
                deleted += _trim_between(sql, kept, owner, seconds, after, last, TRIMMED_AT_ONCE - deleted)
        if old < window:
            break
        after = last
    return deleted


def _trim_between(
    sql: Sql, kept: Kept, owner: str, seconds: float, after: float, last: float, limit: int
) -> int:
    rows = sql.rows(
        f"SELECT {kept.order}, {kept.number} FROM {kept.table} t WHERE {kept.owned}"
        f" AND {kept.order} > :after AND {kept.order} <= :last AND {kept.time} < {{now}} - :seconds {kept.only}"
        f" ORDER BY {kept.order} {sql.dialect.first(limit)} {{skip_locked}}",
        owner=owner,
        after=after,
        last=last,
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


class _Sent(NamedTuple):
    seq: int
    at: float
    size: int
    page: int
    """Messages of one page lie close together in the history's index."""


def resend(sql: Sql, service: str, queue: str, since: float, until: float, first_fill: bool) -> int:
    """Copy the messages written in a time range back to the outbox, addressed to one queue, in their order.

    It commits in small batches. If it is interrupted it can be repeated, since receipts absorb repeats.
    """
    # The history is in the order of sending. An event that was unrouted was sent after later ones.
    found = sorted(
        _Sent(seq, at, size, number)
        for number, page in enumerate(_pages(sql, service, since))
        for at, seq, size, created_at in page
        if since <= created_at < until
    )
    largest = max((message.size for message in found), default=0)
    step = max(1, min(RESENT_AT_ONCE, _RESENT_BYTES // max(largest, 1)))
    for start in range(0, len(found), step):
        rows = _read(sql, service, found[start : start + step])
        with sql.transaction():
            outbox.add(sql, [_copy(row, queue, first_fill) for row in rows])
    return len(found)


def _pages(sql: Sql, service: str, since: float) -> Iterator[list[Row]]:
    """The time of sending, number, size and time of writing of all that was sent since then."""

    def read(condition: str, at: float, seq: int = 0) -> list[Row]:
        return sql.rows(
            f"SELECT at, seq, length(body), created_at FROM {{sent}} WHERE service = :service AND {condition}"
            f" ORDER BY at, seq {sql.dialect.first(RESENT_AT_ONCE)}",
            service=service,
            at=at,
            seq=seq,
        )

    page = read("at >= :at", since)
    while page:
        yield page
        at, seq = page[-1][:2]
        # Two reads, because MySQL does not use an index for `(at, seq) > (:at, :seq)`.
        page = read("at = :at AND seq > :seq", at, seq) or read("at > :at", at)


def _read(sql: Sql, service: str, messages: list[_Sent]) -> list[Row]:
    by_page = defaultdict(list)
    for message in messages:
        by_page[message.page].append(message)
    rows = []
    for near in by_page.values():
        rows += sql.rows(
            f"SELECT seq, created_at, {outbox.WRITTEN} FROM {{sent}} WHERE service = :service"
            " AND at BETWEEN :first AND :last AND seq BETWEEN :low AND :high AND seq IN :seqs",
            service=service,
            first=min(message.at for message in near),
            last=max(message.at for message in near),
            low=near[0].seq,
            high=near[-1].seq,
            seqs=[message.seq for message in near],
        )
    return sorted(rows, key=lambda row: row[0])


def _copy(sent: Row, queue: str, first_fill: bool) -> dict[str, object]:
    _, created_at, *values = sent
    row = dict(zip(outbox.WRITTEN.split(", "), values, strict=True))
    headers = from_json(row["headers"] or "{}")
    headers[RESENT] = f"{created_at!r} {row['route'] or row['type']}"
    if first_fill:
        headers[FIRST_FILL] = "1"
    # `command` is cleared so that a copy which finds no queue expires like an event.
    return row | {"route": route_to("", queue), "headers": to_json(headers).decode(), "command": 0}
