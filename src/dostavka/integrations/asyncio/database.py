"""The database port on an AsyncEngine."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from sqlalchemy import Engine, StaticPool
from sqlalchemy.ext.asyncio import AsyncEngine

from dostavka.integrations.asyncio.link import AsyncLink
from dostavka.integrations.asyncio.loops import background_loop
from dostavka.integrations.sqlalchemy.database import EngineDatabase
from dostavka.integrations.sqlalchemy.engines import beside_pool
from dostavka.integrations.sqlalchemy.unit import is_async
from dostavka.store.database import Link


class AsyncEngineDatabase(EngineDatabase):
    def __init__(self, engine: AsyncEngine, schema: str | None = None) -> None:
        super().__init__(engine.sync_engine, schema)
        self.async_engine = engine
        self.loop: asyncio.AbstractEventLoop | None = None
        """The application's loop, while it runs the service."""
        self._awaits = False

    def check_handler(self, handler: Callable[..., Any]) -> None:
        self._awaits |= is_async(handler)

    def link(self, tag: str = "") -> Link:
        if tag:
            self._check_pool()
        # An in-memory database lives in its one connection, which aiosqlite lets any loop use.
        engine = self.engine if isinstance(self.engine.pool, StaticPool) else _unpooled(self.engine)
        return AsyncLink(engine, self.dialect, tag, self._handlers_loop)

    def _handlers_loop(self) -> asyncio.AbstractEventLoop | None:
        return (self.loop or background_loop()) if self._awaits else None


def _unpooled(engine: Engine) -> Engine:
    """The engine with all its settings and listeners, but without its pool, which belongs to another loop."""
    base = engine
    while hasattr(base, "_proxied"):  # one made by execution_options() would set its parent's pool
        base = base._proxied
    twin = copy.copy(base)
    twin.pool = beside_pool(engine)
    twin.dispatch, twin._has_events = engine.dispatch, engine._has_events
    twin._execution_options = engine._execution_options
    return twin
