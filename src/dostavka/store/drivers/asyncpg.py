"""asyncpg, for use in a greenlet."""

import asyncio
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import asyncpg  # type: ignore[import-untyped, unused-ignore]

from dostavka.errors import ConnectionLost
from dostavka.store.awaiting import await_
from dostavka.store.dialects.base import Dialect
from dostavka.store.dialects.postgresql import CHANNEL
from dostavka.store.drivers import compat
from dostavka.store.drivers.base import Driver
from dostavka.store.sql import Row, Sql
from dostavka.store.statements import ONE_PLAN

_MOST_KEPT = 100


class AsyncpgSql(Sql):
    """It is its own cursor. SQLAlchemy's would cache every statement's plan, and send a script piece by piece."""

    def __init__(self, native: Any, dialect: Dialect, tag: str) -> None:
        super().__init__(self, dialect, "asyncpg", tag)
        self._native = native
        self._prepare_once = lru_cache(_MOST_KEPT)(lambda text: await_(native.prepare(text)))
        self._records: list[Any] = []
        self.rowcount = -1

    def script(self, *statements: str) -> None:
        await_(self._native.execute(";".join(statements)))

    def execute(self, text: str, arguments: Row) -> None:
        statement = self._prepare(text)
        self._records = await_(statement.fetch(*arguments))
        count = (statement.get_statusmsg() or "").rpartition(" ")[2]
        self.rowcount = int(count) if count.isdigit() else -1

    def executemany(self, text: str, rows: list[Row]) -> None:
        await_(self._prepare(text).executemany(rows))

    def fetchall(self) -> list[Row]:
        records, self._records = self._records, []
        return list(map(tuple, records))

    def close(self) -> None:
        pass

    def _prepare(self, text: str) -> Any:
        if ONE_PLAN in text and self.is_direct:
            return self._prepare_once(text)
        # An unnamed statement is planned for today's rows, and works behind a transaction pooler.
        return await_(self._native.prepare(text, name=""))


class AsyncpgDriver(Driver):
    errors = asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError
    _is_listening = False
    _was_autocommit: bool | None = None

    def sql(self, dialect: Dialect, tag: str = "") -> Sql:
        return AsyncpgSql(self.native, dialect, tag)

    def is_direct(self, sql: Sql) -> bool:
        # A pooler announces a process id of its own making.
        return bool(sql.value("SELECT pg_backend_pid()") == self.native.get_server_pid())

    @property
    def in_transaction(self) -> bool:
        return bool(self.native.is_in_transaction())

    @property
    def socket(self) -> int:
        return compat.asyncpg_socket(self.native)

    def take_control(self) -> None:
        # SQLAlchemy's adapter would otherwise begin a transaction of its own, inside the library's.
        if self._was_autocommit is None and not self.in_transaction:
            self._was_autocommit, self.connection.autocommit = self.connection.autocommit, True
            compat.asyncpg_believe_in_transaction(self.native, True)

    def return_control(self) -> None:
        if self._was_autocommit is not None:
            self.connection.autocommit, self._was_autocommit = self._was_autocommit, None
            compat.asyncpg_believe_in_transaction(self.native, False)

    def close(self) -> None:
        async def terminate() -> None:
            self.native.terminate()  # `close` would wait for a server that may have gone silent

        await_(terminate())

    def listen(self, sql: Sql, heard: Callable[[str], None], seconds: float) -> bool:
        if self._is_listening:
            await_(asyncio.sleep(seconds))
            if self.native.is_closed():
                raise ConnectionLost("the server closed it")
        elif sql.is_direct:
            await_(self.native.add_listener(CHANNEL, lambda *notice: heard(notice[-1])))
            self._is_listening = True
        return self._is_listening
