"""Keeps a key's later messages behind one that is retrying or dead, in the outbox and the inbox alike.

A hold names the row that its key waits for. A claim reads rows and holds in one snapshot and takes no
row that has an earlier hold; it parks those, so that later claims need not walk over them. Parking and
releasing both lock the hold, so no row is parked behind a hold that has gone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol, TypeVar

from dostavka.store.records import Reason, State
from dostavka.store.sql import Row, Sql

RELEASED_AT_ONCE = 200
_PARK_AHEAD = 5000
SWEPT_AT_ONCE = 200
_LIFTED_AT_ONCE = 50
_NEAR = 5000
# What is long pending is mostly dead or throttled, and the first state that matches ends a search.
_PENDING = (State.DEAD, State.THROTTLED, State.WAITING, State.READY, State.PARKED)


class Held(Protocol):
    seq: int
    key: str | None
    hold: int | None


H = TypeVar("H", bound=Held)


@dataclass(frozen=True)
class QueueTable:
    """One service's outbox or one subscription's inbox."""

    table: str
    column: str
    name: str
    owner: str
    holding: str = ""
    """Any further condition under which a row still holds its key."""

    @property
    def rows(self) -> str:
        return f"{self.column} = :name"


def outbox_table(service: str) -> QueueTable:
    return QueueTable("{outbox}", "service", service, f">{service}")


def inbox_table(subscription: str) -> QueueTable:
    return QueueTable("{inbox}", "subscription", subscription, subscription, "AND m.passed = 0")


def absent(table: str, where: str) -> str:
    """The condition that no pending row `m` matches an owner and a number.

    It probes the whole key once for each state: given a list of states, a planner may read the whole queue.
    """
    return " AND ".join(
        f"(SELECT count(*) FROM {table} m WHERE m.state = {state:d} AND {where}) = 0" for state in _PENDING
    )


EARLIEST = "(SELECT min(h.seq) FROM {holds} h WHERE h.owner = :owner AND h.message_key = m.message_key)"


def hold(sql: Sql, queue_table: QueueTable, key: str | None, seq: int) -> None:
    if key is not None:
        sql.run(
            "{one_plan} INSERT INTO {holds} (owner, message_key, seq) VALUES (:owner, :key, :seq) "
            + sql.dialect.upsert(["owner", "message_key", "seq"]),
            owner=queue_table.owner,
            key=key,
            seq=seq,
        )


def unblocked(sql: Sql, queue_table: QueueTable, rows: list[H]) -> list[H]:
    """Return the rows that wait for no other, and park the rest."""
    blocked = [row for row in rows if row.hold is not None and row.hold < row.seq]
    if not blocked:
        return rows
    with sql.transaction():
        locked = sql.column(
            "SELECT seq FROM {holds} WHERE owner = :owner AND message_key IN :keys {skip_locked}",
            owner=queue_table.owner,
            keys=list({row.key for row in blocked}),
        )
        if locked:
            sql.run(
                f"UPDATE {queue_table.table} {{by_key}} SET state = {State.PARKED:d}"
                f" WHERE {queue_table.rows} AND state = {State.READY:d}"
                " AND seq BETWEEN :low AND :high AND seq > (SELECT min(h.seq) FROM {holds} h WHERE"
                f" h.owner = :owner AND h.message_key = {queue_table.table}.message_key AND h.seq IN :locked)",
                name=queue_table.name,
                owner=queue_table.owner,
                low=blocked[0].seq,
                high=blocked[-1].seq + _PARK_AHEAD,
                locked=locked,
            )
    return [row for row in rows if row.hold is None or row.hold >= row.seq]


def release(
    sql: Sql, queue_table: QueueTable, keys: Sequence[str] | None = None, at_once: int | None = None
) -> int:
    """Lift the holds whose rows are done, for some keys or for all. Until then their keys only wait.

    `at_once` is how many parked rows of each of these keys become ready.
    """
    if not keys:
        sweep = Sweep(queue_table)
        lifted = sweep.step(sql)
        while sweep.is_under_way:
            lifted += sweep.step(sql)
        return lifted
    done = sql.rows(
        "SELECT message_key, seq FROM {holds} h WHERE owner = :owner AND message_key IN :keys"
        f" AND {_is_done(queue_table)}",
        owner=queue_table.owner,
        name=queue_table.name,
        keys=list(keys),
    )
    return _lift(sql, queue_table, done, at_once)


class Sweep:
    """Lifts all the holds whose rows are done, a page at a time. Each dead letter has one, so they can be many."""

    def __init__(self, queue_table: QueueTable) -> None:
        self._queue_table = queue_table
        self._after: str | None = None

    @property
    def is_under_way(self) -> bool:
        """False once it has reached the end. Its next step then starts again."""
        return self._after is not None

    def step(self, sql: Sql) -> int:
        """Return how many holds were lifted."""
        queue_table = self._queue_table
        page = sql.rows(
            f"SELECT message_key, seq, CASE WHEN {_is_done(queue_table)} THEN 1 ELSE 0 END"
            " FROM (SELECT message_key, seq FROM {holds} WHERE owner = :owner"
            + (" AND message_key > :after" if self.is_under_way else "")
            + f" ORDER BY message_key {sql.dialect.first(SWEPT_AT_ONCE)}) h ORDER BY message_key",
            owner=queue_table.owner,
            name=queue_table.name,
            after=self._after,
        )
        lifted = _lift(sql, queue_table, [(key, seq) for key, seq, is_done in page if is_done])
        last_key = page[-1][0] if len(page) == SWEPT_AT_ONCE else None
        if last_key is not None:  # it may have more holds than the page had room for
            lifted += release(sql, queue_table, [last_key])
        self._after = last_key
        return lifted


def _is_done(queue_table: QueueTable) -> str:
    """The condition that the row of the hold `h` no longer holds its key."""
    return absent(queue_table.table, f"{queue_table.rows} AND m.seq = h.seq {queue_table.holding}")


def _lift(sql: Sql, queue_table: QueueTable, done: list[Row], at_once: int | None = None) -> int:
    """`done` has each hold's key and number."""
    in_order = sorted(done)  # two that lift the same holds must not each wait for the other
    for start in range(0, len(in_order), _LIFTED_AT_ONCE):
        with sql.transaction():
            lifted = [
                (key, seq)
                for key, seq in in_order[start : start + _LIFTED_AT_ONCE]
                if _delete_hold(sql, queue_table, key, seq)
            ]
            if lifted:
                _unpark(sql, queue_table, sorted({key for key, _ in lifted}), at_once or RELEASED_AT_ONCE)
                _hold_revived(sql, queue_table, lifted)
    return len(done)


def _delete_hold(sql: Sql, queue_table: QueueTable, key: str, seq: int) -> bool:
    """False if another process has done so."""
    statement = "DELETE FROM {holds} WHERE owner = :owner AND message_key = :key AND seq = :seq"
    return bool(sql.run(sql.dialect.keep_plan(sql) + statement, owner=queue_table.owner, key=key, seq=seq))


def _unpark(sql: Sql, queue_table: QueueTable, keys: list[str], at_once: int) -> None:
    # A few at a time, the last one holding the rest: the next failure then parks few rows again.
    parked = f"{queue_table.rows} AND state = {State.PARKED:d}"
    seqs = []
    for key in keys:
        of_key = sql.column(
            f"SELECT seq FROM {queue_table.table} WHERE {parked} AND message_key = :key"
            f" ORDER BY seq {sql.dialect.first(at_once)}",
            name=queue_table.name,
            key=key,
        )
        if len(of_key) == at_once:
            hold(sql, queue_table, key, of_key[-1])
        seqs += of_key
    for these, values in among_near(sql, seqs):
        sql.run(
            f"UPDATE {queue_table.table} {{by_key}} SET state = {State.READY:d} WHERE {parked} AND {these}",
            name=queue_table.name,
            **values,
        )


def _hold_revived(sql: Sql, queue_table: QueueTable, lifted: list[tuple[str, int]]) -> None:
    """A replay may have revived a row since it was seen to be done. Its hold must then come back."""
    pending: set[int] = set()
    for these, values in among_near(sql, [seq for _, seq in lifted]):
        in_each_state = " UNION ALL ".join(
            f"SELECT seq FROM {queue_table.table} m"
            f" WHERE {queue_table.rows} AND state = {state:d} AND {these} {queue_table.holding}"
            for state in _PENDING
        )
        pending.update(sql.column(in_each_state, name=queue_table.name, **values))
    for key, seq in lifted:
        if seq in pending:
            hold(sql, queue_table, key, seq)


def among_near(sql: Sql, seqs: list[int]) -> Iterator[tuple[str, dict[str, object]]]:
    """As `Dialect.among`, in groups of close numbers: a statement may read all that lies between its first and last."""
    for _, near in groupby(sorted(seqs), lambda seq: seq // _NEAR):
        yield sql.dialect.among(list(near))


def wake_due(sql: Sql, queue_table: QueueTable, but_types: Sequence[str] = ()) -> float | None:
    """Make the retries that are due ready. Return the seconds until the next: 0 if any were, None if none."""
    waiting = f"{queue_table.rows} AND state = {State.WAITING:d} AND due_at IS NOT NULL"
    if but_types:
        waiting += " AND type NOT IN :types"
    values = {"name": queue_table.name, "types": list(but_types)}
    seconds = sql.value(
        f"{sql.dialect.keep_plan(sql)}SELECT due_at - {{now}} FROM {queue_table.table} WHERE {waiting}"
        f" ORDER BY due_at {sql.dialect.first(1)}",
        **values,
    )
    if seconds is None or seconds > 0:
        return None if seconds is None else float(seconds)
    sql.run(
        f"UPDATE {queue_table.table} {{by_key}} SET state = {State.READY:d},"
        # One that was asked to wait keeps the time from which it is work again, so that it looks like no stall.
        f" due_at = CASE WHEN reason = '{Reason.DEFERRED}' THEN due_at END WHERE {waiting} AND due_at <= {{now}}",
        **values,
    )
    return 0.0
