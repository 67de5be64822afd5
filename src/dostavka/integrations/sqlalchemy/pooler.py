"""Turns prepared statements off behind a transaction pooler, which would lose them or mix them up."""

from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.util import await_only

_PID = "SELECT pg_backend_pid()"


def watch(engine: Engine) -> None:
    listener = {"psycopg": _psycopg, "asyncpg": _asyncpg}.get(engine.dialect.driver)
    if listener is not None and not event.contains(engine, "connect", listener):
        event.listen(engine, "connect", listener, insert=True)  # ahead of SQLAlchemy's own first statements


def announced_pid(driver: Any) -> int:
    """A pooler announces a process id of its own making."""
    return int(driver.get_server_pid() if hasattr(driver, "get_server_pid") else driver.info.backend_pid)


def _psycopg(connection: Any, record: Any) -> None:
    driver = record.driver_connection
    threshold, driver.prepare_threshold = driver.prepare_threshold, None
    cursor = connection.cursor()
    cursor.execute(_PID)
    direct = cursor.fetchone()[0] == announced_pid(driver)
    cursor.close()
    connection.rollback()
    if direct:
        driver.prepare_threshold = threshold


def _asyncpg(connection: Any, record: Any) -> None:
    driver = record.driver_connection
    if await_only(await_only(driver.prepare(_PID, name="")).fetchval()) != announced_pid(driver):
        connection._prepared_statement_cache, connection._prepared_statement_name_func = None, str
        driver._stmt_cache.set_max_size(0)
        driver._stmt_cache_enabled = False
