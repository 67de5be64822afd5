"""The event loops on which the engine's blocking code awaits its I/O."""

import asyncio
import contextlib
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from sqlalchemy.util import greenlet_spawn

T = TypeVar("T")

_BACKGROUND: dict[int, asyncio.AbstractEventLoop] = {}


def background_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since handlers share clients that belong to a loop."""
    if (pid := os.getpid()) not in _BACKGROUND:
        loop = asyncio.new_event_loop()
        if _BACKGROUND.setdefault(pid, loop) is loop:
            threading.Thread(
                target=_run_for_good, args=(loop,), name="dostavka-handlers", daemon=True
            ).start()
        else:
            loop.close()
    return _BACKGROUND[pid]


def _run_for_good(loop: asyncio.AbstractEventLoop) -> None:
    # asyncio stops a loop when any task raises one of these. Whoever awaits that task gets the error too.
    while not loop.is_closed():
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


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
