"""Runs blocking code whose I/O is awaited: on the caller's thread, or on the loop that async handlers share."""

import asyncio
import contextvars
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from greenlet import greenlet  # type: ignore[import-untyped, unused-ignore]
from sqlalchemy.util import await_only, greenlet_spawn

from dostavka.errors import ConnectionLost

T = TypeVar("T")


_BACKGROUND: dict[int, asyncio.AbstractEventLoop] = {}


def background_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since handlers share clients that belong to a loop."""
    if (pid := os.getpid()) not in _BACKGROUND:
        loop = asyncio.new_event_loop()
        if _BACKGROUND.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="dostavka-handlers", daemon=True).start()
        else:
            loop.close()
    return _BACKGROUND[pid]


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run_here(loop: asyncio.AbstractEventLoop, work: Callable[[], T]) -> T:
    """Run on an idle loop of the caller's own, so that `work` may block and nothing else can delay it."""
    if running_loop() is None:
        return loop.run_until_complete(greenlet_spawn(work))
    with ThreadPoolExecutor(1) as thread:  # a thread runs one loop at a time
        call: Callable[[], T] = partial(run_here, loop, work)
        context = contextvars.copy_context()
        result: Future[T] = thread.submit(lambda: context.run(call))
        return result.result()


class Visit:
    """One piece of work on a loop that another thread runs. The calling thread waits, and takes blocking parts."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._task: asyncio.Task[Any] | None = None
        self._ended = threading.Event()
        self._blocking = False

    def run(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        async def visit() -> None:
            self._task = asyncio.current_task()
            try:
                outcome.set_result(await greenlet_spawn(work))
            except asyncio.CancelledError:
                outcome.set_exception(ConnectionLost("the handlers' transaction was cancelled"))
            except BaseException as error:
                outcome.set_exception(error)
            self._ended.set()
            self._jobs.put(None)

        asyncio.run_coroutine_threadsafe(visit(), self._loop)
        while not outcome.done():
            try:
                if job := self._jobs.get(timeout=1):
                    job()
            except queue.Empty:
                if self._loop.is_closed():
                    raise ConnectionLost("the handlers' event loop has closed") from None
        return outcome.result()

    def block(self, work: Callable[[], object]) -> None:
        """From within the visit, run `work` on the waiting thread, where it cannot stall the loop."""
        outcome: Future[None] = Future()
        outcome.set_running_or_notify_cancel()
        self._blocking = True
        self._jobs.put(partial(self._drive, work, contextvars.copy_context(), outcome))
        try:
            await_only(asyncio.wrap_future(outcome))
        finally:
            self._blocking = False

    def _drive(self, work: Callable[[], object], context: contextvars.Context, outcome: Future[None]) -> None:
        # As `greenlet_spawn` does, except that what the driver awaits goes to its connection's loop.
        child = greenlet(work)
        child.gr_context = context
        child.__sqlalchemy_greenlet_provider__ = True
        try:
            wanted = child.switch()
            while not child.dead:
                try:
                    value = asyncio.run_coroutine_threadsafe(_awaited(wanted), self._loop).result()
                except BaseException as error:
                    wanted = child.throw(error)
                else:
                    wanted = child.switch(value)
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def cancel(self, seconds: float) -> bool:
        """From a third thread. True if the work has ended in time, which blocking code cannot be made to."""
        if self._blocking or self._task is None:
            return False
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._task.cancel)
        return self._ended.wait(seconds)


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable
