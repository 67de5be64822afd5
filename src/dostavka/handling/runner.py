"""Where handlers run, and how they wait."""

import threading
import time
from collections.abc import Callable
from contextvars import Context
from typing import Protocol, TypeVar

T = TypeVar("T")


class Waiter(Protocol):
    """For one wait. `wake` is thread-safe, and may come first."""

    def wait(self) -> None: ...

    def wake(self) -> None: ...


class ThreadWaiter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wait(self) -> None:
        self._lock.acquire()

    def wake(self) -> None:
        self._lock.release()


class Runner:
    """Runs the engine's blocking code on plain threads. The asyncio integration has another."""

    has_loop = False

    @property
    def problem(self) -> str | None:
        """Why it can run nothing more, if so."""
        return None

    def run(self, work: Callable[[], T], context: Context) -> T:
        """Run code that uses handlers' connections, on the calling thread."""
        return context.run(work)

    def spawn(self, work: Callable[[], object], context: Context) -> None:
        """Run it as a task on the handlers' event loop, if `has_loop`."""
        raise NotImplementedError

    # The rest is for use within `run` or `spawn`, where blocking might stop an event loop.

    def waiter(self) -> Waiter:
        return ThreadWaiter()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def call_blocking(self, function: Callable[[], T]) -> T:
        return function()
