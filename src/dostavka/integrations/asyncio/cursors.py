"""Blocking cursors on the async PostgreSQL drivers, for use in a greenlet.

SQLAlchemy's own would prepare and cache every statement, and take one round trip for each of a script's.
"""

from collections.abc import Awaitable
from typing import Any

from sqlalchemy.util import await_only

from dostavka.store.dialects.base import Dialect
from dostavka.store.sql import Row, Sql


class PsycopgCursor:
    def __init__(self, connection: Any) -> None:
        from psycopg import AsyncCursor, rows

        self._cursor = AsyncCursor(connection, row_factory=rows.tuple_row)

    @property
    def rowcount(self) -> int:
        return self._cursor.rowcount

    def execute(self, text: str, arguments: Any = None, prepare: bool | None = None) -> None:
        await_only(self._cursor.execute(text, arguments, prepare=prepare))

    def executemany(self, text: str, rows: list[Row]) -> None:
        await_only(self._cursor.executemany(text, rows))

    def fetchall(self) -> list[Row]:
        return await_only(self._cursor.fetchall())

    def close(self) -> None:
        await_only(self._cursor.close())


class AsyncpgSql(Sql):
    """It is its own cursor. `adapted` is SQLAlchemy's wrapper of the connection."""

    def __init__(self, adapted: Any, dialect: Dialect, tag: str) -> None:
        super().__init__(self, dialect, "asyncpg", tag)
        self._adapted = adapted
        self._connection = adapted.driver_connection
        self._records: list[Any] = []
        self.rowcount = -1

    def script(self, *statements: str) -> None:
        self._await(self._connection.execute(";".join(statements)))

    def execute(self, text: str, arguments: Row) -> None:
        self._await(self._fetch(text, arguments))

    def executemany(self, text: str, rows: list[Row]) -> None:
        self._await(self._await_many(text, rows))

    def fetchall(self) -> list[Row]:
        records, self._records = self._records, []
        return list(map(tuple, records))

    def close(self) -> None:
        pass

    async def _fetch(self, text: str, arguments: Row) -> None:
        # An unnamed statement is planned for today's rows, and works behind a transaction pooler.
        statement = await self._connection.prepare(text, name="")
        self._records = await statement.fetch(*arguments)
        count = (statement.get_statusmsg() or "").rpartition(" ")[2]
        self.rowcount = int(count) if count.isdigit() else -1

    async def _await_many(self, text: str, rows: list[Row]) -> None:
        await (await self._connection.prepare(text, name="")).executemany(rows)

    def _await(self, awaitable: Awaitable[object]) -> None:
        try:
            await_only(awaitable)
        except Exception as error:
            self._adapted._handle_exception(error)  # raises it as a DB-API error
