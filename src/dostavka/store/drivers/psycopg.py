"""psycopg 3, blocking and async."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from psycopg import AsyncCursor, Cursor, adapt, capabilities, errors, generators, pq, rows

from dostavka.store.awaiting import await_
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers.libpq import LibpqDriver
from dostavka.store.sql import Bound, Row, Sql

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
        self._raise_first_error(self._wait(generators.execute(self._native.pgconn)))

    def _raise_first_error(self, results: list[Any]) -> None:
        for result in results:
            if result.status == _FAILED:
                raise errors.error_from_result(result, self._encoding)


class PipeliningSql(PsycopgSql):
    """A script with `Bound` statements is sent as a pipeline, which is still one round trip."""

    takes_bound_statements = capabilities.has_pipeline()

    def __init__(self, cursor: Any, dialect: Dialect, tag: str, native: Any) -> None:
        super().__init__(cursor, dialect, tag, native, native.wait)
        self._values = adapt.Transformer(native)

    def send(self, *statements: str) -> Callable[[], None]:
        if Bound not in map(type, statements):
            return super().send(*statements)
        # Encoded first, since an error half-way would leave the connection in pipeline mode.
        encoded = [self._encode(statement) for statement in statements]
        pgconn = self._native.pgconn
        pgconn.enter_pipeline_mode()
        for parts in encoded:
            pgconn.send_query_params(*parts)
        pgconn.pipeline_sync()
        if pgconn.flush():  # the transaction must end even if nobody reads the answer for a while
            self._wait(generators.send(pgconn))
        return partial(self._receive_pipeline, len(statements))

    def _encode(self, statement: str) -> tuple[Any, ...]:
        text = statement.encode(self._encoding)
        if not isinstance(statement, Bound):
            return text, None
        arguments, values = statement.arguments, self._values
        dumped = values.dump_sequence(arguments, [adapt.PyFormat.AUTO] * len(arguments))
        return text, dumped, values.types, values.formats

    def _receive_pipeline(self, count: int) -> None:
        """After an error the server skips the other statements, as it does in a script."""
        pgconn = self._native.pgconn
        results: list[Any] = []

        def fetch_all() -> Generator[Any, Any, None]:
            for _ in range(count + 1):  # the pipeline's end has a result too
                results.extend((yield from generators.fetch_many(pgconn)))

        try:
            self._wait(fetch_all())
            pgconn.exit_pipeline_mode()
        finally:
            # Also if the connection is lost, since the server may have said why it ended it.
            self._raise_first_error(results)


class PsycopgDriver(LibpqDriver):
    _new_cursor: Callable[[], Any] | None = None

    def sql(self, dialect: Dialect, tag: str = "") -> Sql:
        # Not the connection's own kind of cursor: Django's would spell every body out in the statement's text.
        cursor = Cursor(self.native, row_factory=rows.tuple_row)
        cursor.format = pq.Format.BINARY  # as text, a body is sent in hexadecimal, at twice its size
        return PipeliningSql(cursor, dialect, tag, self.native)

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
        self._cursor.format = pq.Format.BINARY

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
