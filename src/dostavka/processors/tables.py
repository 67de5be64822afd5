"""Sinks that write the application's own tables, in the receipt's transaction."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Table, bindparam

from dostavka.declarations.context import Context
from dostavka.errors import ConfigurationError
from dostavka.handling.context import HandlerContext
from dostavka.processors.sinks import Of, Sink
from dostavka.store.dialects.base import Dialect

Values = dict[str, Any]


class _TableSink(Sink[Any]):
    def __init__(self, table: Table | type, of: Of) -> None:
        super().__init__(of)
        found = getattr(table, "__table__", table)
        if not isinstance(found, Table):
            raise ConfigurationError(
                f"{type(self).__name__} takes a SQLAlchemy Table or a mapped class; write anything else with Call"
            )
        self.table = found
        self._columns = frozenset(found.columns.keys())

    def _row(self, result: object) -> Values:
        row = _fields(result)
        # SQLAlchemy ignores a field that has no column, so a misspelt name would lose its value.
        if unknown := row.keys() - self._columns:
            raise ConfigurationError(
                f"the table {self.table.name} has no column {min(unknown)!r}; add it, or map the result first"
            )
        return row

    def _execute(self, ctx: Context, statement: Any, rows: list[Values]) -> None:
        HandlerContext.of(ctx).transaction.sync_session.execute(statement, rows)


class Append(_TableSink):
    """Inserts a row for each result, which makes a feed.

    Rows commit with the batch, so a crash neither loses nor repeats one. A result is a dict, a pydantic
    model or a dataclass whose fields are column names. Its times are written in UTC.

    Args:
        table: A SQLAlchemy `Table` or mapped class in the service's database. Your migrations create it.
        of: The type or types of the results that it takes.
    """

    def __init__(self, table: Table | type, *, of: Of = object) -> None:
        super().__init__(table, of)
        self._insert = self.table.insert()

    def prepare(self, result: Any) -> Values:
        """The result's row. A field that the table has no column for is an error."""
        return self._row(result)

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        """Insert the batch's rows, in order."""
        for _, rows in groupby((row for row, _ in prepared), dict.keys):
            self._execute(prepared[0][1], self._insert, list(rows))


class Upsert(_TableSink):
    """Keeps one row for each primary key, which makes a current list.

    Results have the same shape as for `Append`, and commit with the batch too. Each must hold the primary
    key. A column that a result leaves out keeps its value.

    Args:
        table: A SQLAlchemy `Table` or mapped class with a primary key. Your migrations create it.
        of: The type or types of the results that insert or update their row.
        delete: The type or types of the results that delete their row.
    """

    def __init__(self, table: Table | type, *, of: Of = object, delete: Of = ()) -> None:
        super().__init__(table, (of, delete))  # type: ignore[arg-type]
        self._deleting = delete
        self._key = self.table.primary_key.columns.keys()
        if not self._key:
            raise ConfigurationError(f"Upsert finds rows by primary key; give {self.table.name} one")
        self._delete = self.table.delete().where(
            *(self.table.c[name] == bindparam(name) for name in self._key)
        )
        self._upserts: dict[tuple[str, ...], Any] = {}

    def prepare(self, result: Any) -> tuple[tuple[Any, ...], Values | None]:
        """The result's primary key, and its row, which is None if the result deletes it."""
        deleting = isinstance(result, self._deleting)
        row = _fields(result) if deleting else self._row(result)
        if missing := [name for name in self._key if row.get(name) is None]:
            raise ConfigurationError(
                f"a {type(result).__name__} has no {missing[0]}, which is in the primary key of {self.table.name}"
            )
        return tuple(row[name] for name in self._key), None if deleting else row

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        """Write each primary key's final row of the batch, or delete it."""
        deleted: dict[tuple[Any, ...], Values] = {}
        kept: dict[tuple[Any, ...], Values] = {}
        for (key, row), _ in prepared:
            if row is None:
                deleted[key] = dict(zip(self._key, key, strict=True))
                kept.pop(key, None)
            else:
                kept[key] = kept.get(key, {}) | row
        ctx = HandlerContext.of(prepared[0][1])
        # Every worker locks rows in the same sorted order, so that two who share rows seldom deadlock.
        if deleted:
            self._execute(ctx, self._delete, [deleted[key] for key in sorted(deleted, key=repr)])
        for columns, rows in groupby((kept[key] for key in sorted(kept, key=repr)), tuple):
            self._execute(ctx, self._upsert(ctx.transaction.sql.dialect, columns), list(rows))

    def _upsert(self, dialect: Dialect, columns: tuple[str, ...]) -> Any:
        if (statement := self._upserts.get((dialect.name, *columns))) is None:
            changed = [name for name in columns if name not in self._key] or self._key
            statement = self._upserts[dialect.name, *columns] = dialect.upsert_statement(self.table, changed)
        return statement


def _fields(result: object) -> Values:
    if isinstance(result, BaseModel):
        row = result.model_dump()
    elif isinstance(result, Mapping):
        row = copy.deepcopy(dict(result))
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        row = dataclasses.asdict(result)
    else:
        raise ConfigurationError(
            f"a {type(result).__name__} cannot be a row; map it to a model, a dataclass or a dict"
        )
    for name, value in row.items():
        # SQLite and MySQL store a time without its offset, so it must be in UTC to mean the same.
        if isinstance(value, datetime) and value.tzinfo is not None:
            row[name] = value.astimezone(UTC)
    return row
