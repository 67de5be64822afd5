"""Publishing on a plain psycopg connection, blocking or async."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from psycopg import AsyncConnection, Connection, Cursor, Error, pq, rows
from sqlalchemy import URL

from dostavka.errors import SchemaError, TransactionError, require
from dostavka.store import registry
from dostavka.store.dialects.base import Dialect
from dostavka.store.migrations import MISSING
from dostavka.store.sql import Sql

T = TypeVar("T")


class Gate:
    """Stands in for a connection's lock, which every statement, commit and savepoint takes.

    So writes that nobody awaited go first, and the relay is woken once their transaction has ended.
    """

    def __init__(self, connection: Connection[Any] | AsyncConnection[Any]) -> None:
        self._lock: Any = connection.lock
        self._pgconn = connection.pgconn
        self._writing = False
        self.queued: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.committed: dict[str, Callable[[], None]] = {}
        self.admitted: set[str] = set()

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


def write(
    connection: Connection[Any] | AsyncConnection[Any],
    url: URL,
    dialect: Dialect,
    work: Callable[[Sql], T],
    service: str,
    committed: Callable[[], None] | None,
) -> T | Coroutine[Any, Any, T]:
    """As `Database.write`, for the service whose database is at `url`."""
    _check_transaction(connection)
    lock: object = connection.lock
    gate = lock if isinstance(lock, Gate) else Gate(connection)
    connection.lock = gate  # type: ignore[assignment]

    def run(cursor: Any) -> T:
        sql = Sql(cursor, dialect, "psycopg", begun=True)
        if service not in gate.admitted:
            _admit(connection, url, sql, service)
            gate.admitted.add(service)
        try:
            result = work(sql)
        except Error as error:
            if dialect.is_missing_table(error):
                raise SchemaError(MISSING) from None
            raise
        if committed is not None:
            gate.committed[service] = committed
        return result

    if isinstance(connection, Connection):
        with Cursor(connection, row_factory=rows.tuple_row) as cursor:
            return run(cursor)
    require("greenlet", "asyncio")
    from dostavka.integrations.asyncio.cursors import PsycopgCursor

    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    gate.queued.append((lambda: run(PsycopgCursor(connection)), outcome))
    return gate.result(outcome)


def _check_transaction(connection: Connection[Any] | AsyncConnection[Any]) -> None:
    if connection.pgconn.pipeline_status:
        raise TransactionError(
            "a pipeline hides whether a write has worked; publish outside `conn.pipeline()`"
        )
    if connection.autocommit and connection.pgconn.transaction_status == pq.TransactionStatus.IDLE:
        raise TransactionError(
            "this connection is in autocommit mode, so the message would commit without its change;"
            " publish within `conn.transaction()`"
        )


def _admit(connection: Connection[Any] | AsyncConnection[Any], url: URL, sql: Sql, service: str) -> None:
    info = connection.info
    alike = sql.dialect.name == "postgresql" and url.database in (None, info.dbname)
    same = (info.dbname, info.host, info.port) == (url.database, url.host, url.port or 5432)
    # Another address may still be this database, as through a pooler. Then the service is registered there.
    if not (alike and (same or registry.has_service(sql, service))):
        raise TransactionError(
            f"this connection is on {info.host}:{info.port}/{info.dbname}, which is not where {service} keeps"
            " its outbox; publish in a transaction on the service's database"
        )
