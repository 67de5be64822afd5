"""The standard library's sqlite3, and aiosqlite, which runs it on a thread."""

import asyncio
import sqlite3
from collections.abc import Callable

from dostavka.store.awaiting import await_
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers.base import Driver
from dostavka.store.sql import Sql


class SQLiteDriver(Driver):
    _blocks_commits: bool | None = None
    """None until the authorizer is installed."""

    def sql(self, dialect: Dialect, tag: str = "") -> Sql:
        return Sql(self.connection.cursor(), dialect, "pysqlite", tag)

    @property
    def in_transaction(self) -> bool:
        return bool(self.native.in_transaction)

    def block_commits(self) -> None:
        if self._blocks_commits is None:
            self._set_authorizer(self._authorize)
        self._blocks_commits = True

    def allow_commits(self) -> None:
        if self._blocks_commits:
            self._blocks_commits = False

    def _authorize(self, action: int, what: str | None, *_: object) -> int:
        is_denied = self._blocks_commits and action == sqlite3.SQLITE_TRANSACTION and what != "BEGIN"
        return sqlite3.SQLITE_DENY if is_denied else sqlite3.SQLITE_OK

    def _set_authorizer(self, authorize: Callable[..., int]) -> None:
        self.native.set_authorizer(authorize)

    def interrupt(self) -> None:
        self.allow_commits()
        self.native.interrupt()
        self.native.rollback()


class AiosqliteDriver(SQLiteDriver):
    def _set_authorizer(self, authorize: Callable[..., int]) -> None:
        await_(self.native.set_authorizer(authorize))

    def interrupt(self) -> None:
        async def interrupt() -> None:
            await self.native.interrupt()
            await self.native.rollback()

        self.allow_commits()
        asyncio.run(interrupt())  # aiosqlite lets any loop use a connection
