"""What a service holds for the callers that wait on it in this process."""

import os
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from dostavka.store.database import Database
from dostavka.waiting.answers import AnswerWaiter
from dostavka.waiting.listener import Listener
from dostavka.wakeups import Wakeups

T = TypeVar("T")


class TestDriver(Protocol):
    """A test harness. Its services run only when it is called, so a wait must run them and not sleep."""

    def run_until(self, look: Callable[[], T | None], timeout: float) -> T | None:
        """What `look` finds, at the latest once the harness's clock has moved on by `timeout`."""

    async def run_until_async(self, look: Callable[[], T | None], timeout: float) -> T | None:
        """The same, with async handlers on the caller's event loop."""


class Parts(NamedTuple):
    listener: Listener
    answers: AnswerWaiter


class Waiters:
    """Creating one does no I/O and starts no thread."""

    def __init__(self) -> None:
        self.test_driver: TestDriver | None = None
        self._by_process: dict[int, Parts] = {}

    def parts(self, service_full_name: str, database: Database, wakeups: Wakeups) -> Parts:
        """Made on first use. A forked child has none of its parent's threads, so it makes its own."""
        process = os.getpid()
        if (parts := self._by_process.get(process)) is None:
            listener = Listener(database, wakeups)
            new = Parts(listener, AnswerWaiter(service_full_name, listener))
            parts = self._by_process.setdefault(process, new)
        return parts
