"""Runs a service beside an application's event loop, without ever blocking it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from dostavka.declarations.declaration import Declaration
from dostavka.runtime.runtime import Only, Runtime


@asynccontextmanager
async def running(service: Declaration, only: Only = None) -> AsyncIterator[Runtime]:
    # Made here and not at import, so that each worker of a forking server is a process of its own.
    runtime = Runtime(service, only)
    database: Any = service.database
    if lends := hasattr(database, "loop") and only != "relay":
        database.loop = asyncio.get_running_loop()
    starting = asyncio.ensure_future(asyncio.to_thread(runtime.start))

    async def stop() -> None:
        await asyncio.wait([starting])  # a thread cannot be cancelled, and must not start the service later
        await asyncio.to_thread(runtime.stop)
        if lends:
            database.loop = None

    try:
        yield await asyncio.shield(starting)
    finally:
        await asyncio.shield(stop())
