"""The one undocumented name of psycopg that we use: `connection.lock`.

psycopg has no hook before a statement or after a commit. A NOTIFY could announce the commit, but transactions
that notify commit one at a time. Only connections that the application publishes on are touched.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from psycopg import AsyncConnection, Connection, pq

T = TypeVar("T")


class Watcher:
    """Stands in for a connection's lock, which every statement, commit and savepoint takes.

    So writes that nobody awaited go first, and the relay is woken once their transaction has ended.
    """

    def __init__(self, connection: Connection[Any] | AsyncConnection[Any]) -> None:
        self._lock: Any = connection.lock
        self._pgconn = connection.pgconn
        self._writing = False
        self.queued: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        """An async connection's writes that have not run yet, each with where its result goes."""
        self.committed: dict[str, Callable[[], None]] = {}
        """What to call, by service, once the transaction has ended."""
        self.admitted: set[str] = set()
        """The services whose database this connection is known to be on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        while self.committed and self._pgconn.transaction_status == pq.TransactionStatus.IDLE:
            self.committed.popitem()[1]()

    async def __aenter__(self) -> None:
        if self.queued and not self._writing:
            await self.write_queued()
        await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    async def write_queued(self) -> None:
        from sqlalchemy.util import greenlet_spawn

        self._writing = True
        try:
            while self.queued:
                work, outcome = self.queued.popleft()
                try:
                    outcome.set_result(await greenlet_spawn(work))
                except BaseException as error:
                    for failed in (outcome, *(later for _, later in self.queued)):
                        failed.set_exception(error)
                    self.queued.clear()
                    raise
        finally:
            self._writing = False

    async def result(self, outcome: Future[T]) -> T:
        if not self._writing:
            await self.write_queued()
        return outcome.result() if outcome.done() else await asyncio.wrap_future(outcome)


def watcher_of(connection: Connection[Any] | AsyncConnection[Any]) -> Watcher:
    lock: object = connection.lock
    if isinstance(lock, Watcher):
        return lock
    watcher = Watcher(connection)
    connection.lock = watcher  # type: ignore[assignment]
    return watcher
