"""The database port on an AsyncEngine."""

import asyncio
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker

from dostavka.handling.connections import ConnectionPool
from dostavka.handling.runner import Runner
from dostavka.handling.transaction import HandlerTransaction
from dostavka.integrations.asyncio.library_connection import AsyncLibraryConnection
from dostavka.integrations.asyncio.loops import background_loop
from dostavka.integrations.asyncio.runner import LoopRunner
from dostavka.integrations.asyncio.transaction import AsyncTransaction, DefaultAsyncSession
from dostavka.integrations.sqlalchemy.database import EngineDatabase
from dostavka.integrations.sqlalchemy.engines import has_one_connection
from dostavka.integrations.sqlalchemy.sessions import for_handlers
from dostavka.store.database import LibraryConnection


class AsyncEngineDatabase(EngineDatabase):
    def __init__(self, engine: AsyncEngine, schema: str | None = None, factory: Any = None) -> None:
        factory = factory or async_sessionmaker(engine, class_=DefaultAsyncSession, expire_on_commit=False)
        super().__init__(engine.sync_engine, schema, factory)
        self.async_engine = engine
        self.loop: asyncio.AbstractEventLoop | None = None
        """The application's loop, while it runs the service."""

    def check_handler(self, handler: Callable[..., Any]) -> None:
        """Both kinds can run."""

    def connection(self, tag: str = "") -> LibraryConnection:
        if tag:
            self._check_pool()
        # The application's pool belongs to another loop. But an in-memory database lives in its one
        # connection, which aiosqlite lets any loop use.
        return AsyncLibraryConnection(self.engine, self.dialect, tag, borrows=has_one_connection(self.engine))

    def runner(self, has_async_handlers: bool) -> Runner:
        return LoopRunner(lambda: (has_async_handlers and self.loop) or background_loop())

    def handler_transaction(self, pool: ConnectionPool, not_before: float) -> HandlerTransaction:
        return AsyncTransaction(pool, not_before, self.engine, self._handler_sessions)

    @cached_property
    def _handler_sessions(self) -> Callable[..., Any]:
        inner = self.factory.kw.get("sync_session_class") or self.factory.class_.sync_session_class
        return partial(self.factory, sync_session_class=for_handlers(inner))
