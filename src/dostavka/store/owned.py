"""Every row that belongs to one subscription or one service: moving them to another name, and deleting them.

The tables are found from the schema, so a new one with a `subscription` or `service` column is included.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dostavka.store.records import State
from dostavka.store.schema import TABLES
from dostavka.store.schema.table import Table
from dostavka.store.sql import Sql

AT_ONCE = 1000


@dataclass(frozen=True)
class Owned:
    """A table, and the column that names the owner of each row."""

    table: Table
    column: str

    @property
    def name(self) -> str:
        """As a statement spells it."""
        return f"{{{self.table.name}}}"

    @property
    def columns(self) -> list[str]:
        return [name for name, _, _ in self.table.parsed_columns()]

    @property
    def key(self) -> list[str]:
        """The columns of the table's key, apart from the owner."""
        return [column for column in self.table.key.split(", ") if column != self.column]

    @property
    def is_queue(self) -> bool:
        return self.key == ["state", "seq"]


def _with_column(column: str) -> dict[str, Owned]:
    candidates = [Owned(table, column) for table in TABLES]
    return {owned.table.name: owned for owned in candidates if column in owned.columns}


HOLDS = _with_column("owner")["holds"]
"""Its owner is a subscription or an outbox, as `holds.QueueTable` names them."""
OF_SUBSCRIPTIONS = _with_column("subscription") | {"holds": HOLDS}
OF_SERVICES = _with_column("service")


class Batch(NamedTuple):
    """Some of an owner's rows, as a condition and its values."""

    where: str
    values: dict[str, Any]


def batches(sql: Sql, owned: Owned, owner: str) -> Iterator[Batch]:
    """An owner's rows in the order of the table's key, so that each statement is short and locks few."""
    mine = f"{owned.column} = :owner"
    if not owned.key:
        yield Batch(mine, {"owner": owner})
    elif owned.is_queue:
        for state in State:
            yield from _ranges(sql, owned, f"{mine} AND state = {state:d}", "seq", owner)
    else:
        yield from _ranges(sql, owned, mine, owned.key[0], owner)


def _ranges(sql: Sql, owned: Owned, rows: str, order: str, owner: str) -> Iterator[Batch]:
    after = None
    while True:
        rest = rows if after is None else f"{rows} AND {order} > :after"
        last = sql.value(
            f"SELECT max({order}) FROM (SELECT {order} FROM {owned.name} WHERE {rest}"
            f" ORDER BY {order} {sql.dialect.first(AT_ONCE)}) w",
            owner=owner,
            after=after,
        )
        if last is None:
            return
        yield Batch(f"{rest} AND {order} <= :last", {"owner": owner, "after": after, "last": last})
        after = last


def count(sql: Sql, owned: Owned, owner: str) -> int:
    return int(sql.value(f"SELECT count(*) FROM {owned.name} WHERE {owned.column} = :owner", owner=owner))


def delete(sql: Sql, owned: Owned, owner: str, only: str = "") -> Iterator[int]:
    """Delete an owner's rows, or `only` those that meet a further condition. Yields each batch's number."""
    for where, values in batches(sql, owned, owner):
        yield sql.run(f"DELETE FROM {owned.name} WHERE {where} {only}", **values)


def move(sql: Sql, owned: Owned, old: str, new: str) -> Iterator[int]:
    """Give an owner's rows to another. Where both have a row with one key, the new owner's stays.

    Yields each batch's number of rows.
    """
    for batch in batches(sql, owned, old):
        with sql.transaction():
            dropped = _drop_rivals(sql, owned, batch, new)
            moved = sql.run(
                f"UPDATE {owned.name} SET {owned.column} = :new WHERE {batch.where}", new=new, **batch.values
            )
        yield dropped + moved


def count_rivals(sql: Sql, owned: Owned, old: str, new: str) -> int:
    """How many of the old owner's rows `move` would drop."""
    rows = f"{owned.name} t WHERE {owned.column} = :old AND {_has_rival(owned)}"
    return int(sql.value(f"SELECT count(*) FROM {rows}", old=old, new=new))


def _has_rival(owned: Owned) -> str:
    same_key = "".join(f" AND r.{column} = t.{column}" for column in owned.key)
    return f"(SELECT count(*) FROM {owned.name} r WHERE r.{owned.column} = :new{same_key}) > 0"


def _drop_rivals(sql: Sql, owned: Owned, batch: Batch, new: str) -> int:
    if owned.table.has_identity or owned.column not in owned.table.key.split(", "):
        return 0
    # Two statements, because MySQL does not let a DELETE read its own table.
    columns = [owned.column, *owned.key]
    rows = sql.rows(
        f"SELECT {', '.join(columns)} FROM {owned.name} t WHERE {batch.where} AND {_has_rival(owned)}",
        new=new,
        **batch.values,
    )
    sql.many(
        f"DELETE FROM {owned.name} WHERE " + " AND ".join(f"{column} = :{column}" for column in columns),
        [dict(zip(columns, row, strict=True)) for row in rows],
    )
    return len(rows)


def in_order(sql: Sql, table: str, where: str, columns: str, /, **values: Any) -> Iterator[list[Any]]:
    """Pages of a queue table's rows by number, whatever their state. `columns` starts with `seq`."""
    first = sql.dialect.first(AT_ONCE)
    # The index has the state before the number. One statement reads all the states, so that a row which
    # changes its state is seen once.
    each_state = " UNION ALL ".join(
        f"SELECT * FROM (SELECT {columns} FROM {table} WHERE {where} AND state = {state:d} AND seq > :after"
        f" ORDER BY seq {first}) s{state:d}"
        for state in State
    )
    after = -1
    while page := sql.rows(f"SELECT * FROM ({each_state}) m ORDER BY seq {first}", after=after, **values):
        yield page
        after = page[-1][0]
