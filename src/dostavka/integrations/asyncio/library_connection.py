"""The library's own connection on an async driver. It has its own loop, which no handler can stall."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from greenlet import getcurrent  # type: ignore[import-untyped, unused-ignore]

from dostavka.errors import ConnectionLost
from dostavka.integrations.asyncio.loops import run_here
from dostavka.integrations.sqlalchemy.library_connection import EngineLibraryConnection
from dostavka.store.awaiting import await_
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")


class AsyncLibraryConnection(EngineLibraryConnection):
    _loop: asyncio.AbstractEventLoop | None = None
    _greenlet: object = None

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._on_own_loop(partial(super().run, work, *args, **kwargs))

    def close(self) -> None:
        if self.driver is not None:
            with suppress(ConnectionLost):
                self._on_own_loop(self._close)

    def _on_own_loop(self, work: Callable[[], T]) -> T:
        if getcurrent() is self._greenlet:
            return work()

        def entered() -> T:
            self._greenlet = getcurrent()
            return work()

        loop = self._loop = self._loop or asyncio.new_event_loop()
        try:
            return run_here(loop, entered)
        finally:
            if self.driver is None:
                self._loop = None
                run_here(loop, lambda: await_(asyncio.sleep(0)))  # a socket closes a turn after its close()
                loop.close()
