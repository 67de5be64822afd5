"""What has been sent and handled: trimming it."""

from dataclasses import dataclass

from dostavka.store.holds import absent
from dostavka.store.records import State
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
ANSWERS = Kept("{answers}", "service = :owner")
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
STEPS = Kept("{steps}", "subscription = :owner", "received_at", "received_at", only=_SETTLED)


@dataclass
class Progress:
    """Where the next batch starts. An open transaction keeps the rows of earlier ones in a search's way."""

    after: float = -1


def trim(sql: Sql, kept: Kept, owner: str, seconds: float, progress: Progress | None = None) -> int:
    """Delete one small batch of expired rows. Several instances take different ones."""
    progress = progress or Progress()
    after = progress.after
    places: list[float] = []
    # Rows that must stay can be many: commands that wait for ever, and the receipts of dead letters.
    # So the search goes through the table in windows, and ends at the first that is not wholly old.
    window = 2 * TRIMMED_AT_ONCE
    while len(places) < TRIMMED_AT_ONCE:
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
                places += _trim_between(sql, kept, owner, seconds, after, last, TRIMMED_AT_ONCE - len(places))
        if old < window:
            break
        after = last
    # Other rows may share the last one's place. After the last batch, the next search starts afresh.
    progress.after = places[-1] - 1 if len(places) == TRIMMED_AT_ONCE else -1
    return len(places)


def _trim_between(
    sql: Sql, kept: Kept, owner: str, seconds: float, after: float, last: float, limit: int
) -> list[float]:
    """Return each deleted row's place in the order."""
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
        return []
    numbers = [row[1] for row in rows]
    sql.run(
        f"DELETE FROM {kept.table} WHERE {kept.owned} AND {kept.order} BETWEEN :first AND :last"
        f" AND {kept.number} BETWEEN :low AND :high AND {kept.number} IN :numbers",
        owner=owner,
        first=rows[0][0],
        last=rows[-1][0],
        low=min(numbers),
        high=max(numbers),
        numbers=numbers,
    )
    return [row[0] for row in rows]
