"""psycopg 3, blocking and async."""

from collections.abc import Callable
from typing import Any

from psycopg import AsyncCursor, Cursor, errors, generators, pq, rows

from dostavka.store.awaiting import await_
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers.libpq import LibpqDriver
from dostavka.store.sql import Row, Sql

_IDLE = int(pq.TransactionStatus.IDLE)
_FAILED = int(pq.ExecStatus.FATAL_ERROR)


class PsycopgSql(Sql):
    def __init__(
        self, cursor: Any, dialect: Dialect, tag: str, native: Any, wait: Callable[[Any], Any]
    ) -> None:
        super().__init__(cursor, dialect, "psycopg", tag)
        self._native = native
        self._encoding = native.info.encoding
        self._wait = wait

    def script(self, *statements: str) -> None:
        self._send(statements)
        self._receive()

    def send(self, *statements: str) -> Callable[[], None]:
        self._send(statements)
        return self._receive

    def _send(self, statements: tuple[str, ...]) -> None:
        # This runs for every message, and a cursor would take three times as long. It would also send
        # a BEGIN of its own.
        self._native.pgconn.send_query(";".join(statements).encode(self._encoding))

    def _receive(self) -> None:
        # The connection's own way of waiting lets gevent run other greenlets.
        for result in self._wait(generators.execute(self._native.pgconn)):
            if result.status == _FAILED:
                raise errors.error_from_result(result, self._encoding)


class PsycopgDriver(LibpqDriver):
    _new_cursor: Callable[[], Any] | None = None

    def sql(self, dialect: Dialect, tag: str = "") -> Sql:
        # Not the connection's own kind of cursor: Django's would spell every body out in the statement's text.
        cursor = Cursor(self.native, row_factory=rows.tuple_row)
        return PsycopgSql(cursor, dialect, tag, self.native, self.native.wait)

    def statement_cursor(self) -> Any:
        if self._new_cursor is None:
            self._new_cursor = _reusing_cursors(self.native)
        return self._new_cursor()

    @property
    def in_transaction(self) -> bool:
        return bool(self.native.pgconn.transaction_status != _IDLE)

    def _hear(self, heard: Callable[[str], None], seconds: float) -> None:
        for notice in self.native.notifies(timeout=seconds):
            heard(notice.payload)


def _reusing_cursors(native: Any) -> Callable[[], Any]:
    """Cursors that serve again once closed. A psycopg cursor keeps its adapters while its statement repeats."""
    spare: list[Any] = []

    class ReusedCursor(native.cursor_factory):  # type: ignore[misc]
        def close(self) -> None:
            # The result of a statement that gave rows may still ask its cursor for the row count.
            if spare or self.pgresult is None or self.pgresult.nfields:
                super().close()
            else:
                spare.append(self)

    def cursor() -> Any:
        found = spare.pop() if spare else None
        return (
            ReusedCursor(native, row_factory=native.row_factory) if found is None or found.closed else found
        )

    return cursor


class AsyncPsycopgDriver(PsycopgDriver):
    def statement_cursor(self) -> Any:
        return self.connection.cursor()

    def sql(self, dialect: Dialect, tag: str = "") -> Sql:
        native = self.native
        return PsycopgSql(
            PsycopgCursor(native), dialect, tag, native, lambda steps: await_(native.wait(steps))
        )

    def _hear(self, heard: Callable[[str], None], seconds: float) -> None:
        async def hear() -> None:
            async for notice in self.native.notifies(timeout=seconds):
                heard(notice.payload)

        await_(hear())


class PsycopgCursor:
    """A blocking cursor on an async connection, for use in a greenlet. SQLAlchemy's cannot choose what to prepare."""

    def __init__(self, connection: Any) -> None:
        self._cursor = AsyncCursor(connection, row_factory=rows.tuple_row)

    @property
    def rowcount(self) -> int:
        return self._cursor.rowcount

    def execute(self, text: str, arguments: Any = None, prepare: bool | None = None) -> None:
        await_(self._cursor.execute(text, arguments, prepare=prepare))

    def executemany(self, text: str, rows: list[Row]) -> None:
        await_(self._cursor.executemany(text, rows))

    def fetchall(self) -> list[Row]:
        return await_(self._cursor.fetchall())

    def close(self) -> None:
        await_(self._cursor.close())
