"""Runs workers whose connections belong to an event loop: as its tasks, or on threads that await through it."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from greenlet import greenlet  # type: ignore[import-untyped, unused-ignore]
from sqlalchemy.util import greenlet_spawn

from dostavka.errors import ConnectionLost
from dostavka.handling.runner import Runner, Waiter
from dostavka.integrations.asyncio.loops import running_loop
from dostavka.integrations.sqlalchemy import compat
from dostavka.store.awaiting import await_

T = TypeVar("T")

_STOPPED = "the handlers' event loop has closed"


class LoopRunner(Runner):
    has_loop = True

    def __init__(self, current_loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._current_loop = current_loop
        self._tasks: set[asyncio.Task[Any]] = set()
        """A loop keeps only weak references."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._current_loop()

    @property
    def problem(self) -> str | None:
        return _STOPPED if self.loop.is_closed() else None

    def spawn(self, work: Callable[[], object], context: contextvars.Context) -> None:
        _on_loop(self.loop, self._start_task, greenlet_spawn(work), context)

    def _start_task(self, coroutine: Coroutine[Any, Any, Any], context: contextvars.Context) -> None:
        task = asyncio.get_running_loop().create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def run(self, work: Callable[[], T], context: contextvars.Context) -> T:
        """As `greenlet_spawn`, except that whatever `work` awaits goes to the loop. So `work` may block."""
        child = greenlet(work)
        child.gr_context = context
        compat.allow_awaiting_in(child)
        wanted = child.switch()
        while not child.dead:
            try:
                value = self._await_from_thread(wanted, context)
            except BaseException as error:
                wanted = child.throw(error)
            else:
                wanted = child.switch(value)
        result: T = wanted
        return result

    def _await_from_thread(self, awaitable: Awaitable[T], context: contextvars.Context) -> T:
        loop, outcome = self.loop, Future[T]()

        async def relay() -> None:
            try:
                outcome.set_result(await awaitable)
            except BaseException as error:
                outcome.set_exception(error)

        if not loop.is_closed():
            loop.call_soon_threadsafe(self._start_task, relay(), context)
        while not outcome.done():
            if loop.is_closed():
                raise ConnectionLost(_STOPPED)
            futures.wait([outcome], timeout=1)
        return outcome.result()

    def waiter(self) -> Waiter:
        return _LoopWaiter(self.loop)

    def sleep(self, seconds: float) -> None:
        await_(asyncio.sleep(seconds))

    def call_blocking(self, function: Callable[[], T]) -> T:
        if running_loop() is None:
            return function()
        outcome, context = Future[T](), contextvars.copy_context()
        outcome.set_running_or_notify_cancel()

        def call() -> None:
            try:
                outcome.set_result(context.run(function))
            except BaseException as error:
                outcome.set_exception(error)

        # Not the loop's executor, whose threads are few, and keep the process from ending if one hangs.
        threading.Thread(target=call, name="dostavka-blocking", daemon=True).start()
        finished = asyncio.wrap_future(outcome)
        try:
            return await_(asyncio.shield(finished))
        except asyncio.CancelledError:
            # A thread cannot be cancelled. Its job lasts as long as it does, so that health shows it as stuck.
            await_(asyncio.wait([finished]))
            raise


class _LoopWaiter:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._event = asyncio.Event()

    def wait(self) -> None:
        await_(self._event.wait())

    def wake(self) -> None:
        _on_loop(self._loop, self._event.set)


def _on_loop(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: Any) -> None:
    if running_loop() is loop:
        function(*arguments)
    elif not loop.is_closed():
        loop.call_soon_threadsafe(function, *arguments)
