"""A connection of an async driver. It belongs to one event loop for all its life."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from greenlet import getcurrent  # type: ignore[import-untyped, unused-ignore]
from sqlalchemy import Connection, Engine
from sqlalchemy.util import await_only

from dostavka.errors import ConnectionLost
from dostavka.integrations.asyncio.cursors import AsyncpgSql, PsycopgCursor
from dostavka.integrations.asyncio.loops import Visit, run_here
from dostavka.integrations.asyncio.unit import AsyncUnit
from dostavka.integrations.sqlalchemy.guard import Guard
from dostavka.integrations.sqlalchemy.link import EngineLink
from dostavka.integrations.sqlalchemy.unit import SessionUnit
from dostavka.store.database import Unit
from dostavka.store.dialects.base import Dialect
from dostavka.store.dialects.postgresql import CHANNEL
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")

CANCEL_SECONDS = 5.0
"""How long a cancelled handler may take to end before it counts as stuck."""


class AsyncLink(EngineLink):
    """Runs a loop of its own on the calling thread, until it has async handlers to call on theirs."""

    def __init__(
        self,
        engine: Engine,
        dialect: Dialect,
        tag: str,
        handlers_loop: Callable[[], asyncio.AbstractEventLoop | None],
    ) -> None:
        super().__init__(engine, dialect, tag)
        self._handlers_loop = handlers_loop
        self._own: asyncio.AbstractEventLoop | None = None
        self._shared: asyncio.AbstractEventLoop | None = None
        self._visit: Visit | None = None
        self._greenlet: object = None

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._spawn(partial(super().run, work, *args, **kwargs))

    def handle(self, work: Callable[[Unit], T]) -> T:
        if (loop := self._handlers_loop()) is not self._shared:
            self.close()
            self._shared = loop
        return self._spawn(partial(super().handle, work))

    def _spawn(self, work: Callable[[], T]) -> T:
        if getcurrent() is self._greenlet:
            return work()

        def entered() -> T:
            self._greenlet = getcurrent()
            return work()

        try:
            if self._shared is not None:
                self._visit = Visit(self._shared)
                return self._visit.run(entered)
            self._own = self._own or asyncio.new_event_loop()
            return run_here(self._own, entered)
        finally:
            self._visit = None
            if self._open is None:
                self._leave_loop()

    def _leave_loop(self) -> None:
        own, self._own, self._shared = self._own, None, None
        if own is not None:
            run_here(
                own, lambda: await_only(asyncio.sleep(0))
            )  # a socket closes on the turn after its close()
            own.close()

    def _sql(self, connection: Connection) -> Sql:
        driver = self._engine.dialect.driver
        if driver == "asyncpg":
            # asyncpg streams rows only within a transaction that it believes to have begun itself.
            self._driver._top_xact = self._driver.transaction()
            return AsyncpgSql(connection.connection.dbapi_connection, self._dialect, self._tag)
        if driver == "psycopg":
            return Sql(PsycopgCursor(self._driver), self._dialect, driver, self._tag)
        return super()._sql(connection)

    def _unit(self, connection: Connection, guard: Guard, sql: Sql) -> SessionUnit:
        return AsyncUnit(connection, guard, sql, self._visit)

    def _hear(self, heard: Callable[[str], None], seconds: float) -> None:
        await_only(self._heard(heard, seconds))

    def _subscribe(self, sql: Sql, heard: Callable[[str], None]) -> None:
        if sql.driver == "asyncpg":
            await_only(self._driver.add_listener(CHANNEL, lambda *notice: heard(notice[-1])))
        else:
            super()._subscribe(sql, heard)

    async def _heard(self, heard: Callable[[str], None], seconds: float) -> None:
        if self._engine.dialect.driver == "psycopg":
            async for notice in self._driver.notifies(timeout=seconds):
                heard(notice.payload)
            return
        await asyncio.sleep(seconds)
        if self._driver.is_closed():
            raise ConnectionLost("the server closed it")

    def _interrupt(self, driver: Any) -> None:
        super()._interrupt(driver._conn)

    def abort(self) -> bool:
        visit = self._visit
        super().abort()
        return visit is not None and visit.cancel(CANCEL_SECONDS)

    def close(self) -> None:
        if self._open is not None and not (self._shared and self._shared.is_closed()):
            with suppress(ConnectionLost):
                self._spawn(self._close)
        self._open = self._guard = self._driver = None
        self._leave_loop()
