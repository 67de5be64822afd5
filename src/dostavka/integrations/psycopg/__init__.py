"""Publishing on a plain psycopg connection, blocking or async."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from psycopg import AsyncConnection, Connection, Cursor, Error, pq, rows
from sqlalchemy import URL

from dostavka.errors import SchemaError, TransactionError, require
from dostavka.integrations.psycopg.compat import watcher_of
from dostavka.store import registry
from dostavka.store.dialects.base import Dialect
from dostavka.store.migrations import MISSING
from dostavka.store.sql import Sql

T = TypeVar("T")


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
    watcher = watcher_of(connection)

    def run(cursor: Any) -> T:
        sql = Sql(cursor, dialect, "psycopg", begun=True)
        if service not in watcher.admitted:
            _admit(connection, url, sql, service)
            watcher.admitted.add(service)
        try:
            result = work(sql)
        except Error as error:
            if dialect.is_missing_table(error):
                raise SchemaError(MISSING) from None
            raise
        if committed is not None:
            watcher.committed[service] = committed
        return result

    if isinstance(connection, Connection):
        with Cursor(connection, row_factory=rows.tuple_row) as cursor:
            return run(cursor)
    require("greenlet", "asyncio")
    from dostavka.store.drivers.psycopg import PsycopgCursor

    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    watcher.queued.append((lambda: run(PsycopgCursor(connection)), outcome))
    return watcher.result(outcome)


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
    alike = "psycopg" in sql.dialect.drivers and url.database in (None, info.dbname)
    same = (info.dbname, info.host, info.port) == (url.database, url.host, url.port or 5432)
    # Another address may still be this database, as through a pooler. Then the service is registered there.
    if not (alike and (same or registry.has_service(sql, service))):
        raise TransactionError(
            f"this connection is on {info.host}:{info.port}/{info.dbname}, which is not where {service} keeps"
            " its outbox; publish in a transaction on the service's database"
        )
