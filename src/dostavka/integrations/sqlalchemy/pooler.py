"""Turns prepared statements off behind a transaction pooler, which would lose them or mix them up."""

from typing import Any

from sqlalchemy import Engine, event

from dostavka.integrations.sqlalchemy import compat
from dostavka.store.awaiting import await_
from dostavka.store.drivers.compat import asyncpg_stop_caching_statements

_PID = "SELECT pg_backend_pid()"
"""A pooler announces a process id of its own making."""


def watch(engine: Engine) -> None:
    listener = {"psycopg": _psycopg, "asyncpg": _asyncpg}.get(engine.dialect.driver)
    if listener is not None and not event.contains(engine, "connect", listener):
        event.listen(engine, "connect", listener, insert=True)  # ahead of SQLAlchemy's own first statements


def _psycopg(connection: Any, record: Any) -> None:
    driver = record.driver_connection
    threshold, driver.prepare_threshold = driver.prepare_threshold, None
    cursor = connection.cursor()
    cursor.execute(_PID)
    direct = cursor.fetchone()[0] == driver.info.backend_pid
    cursor.close()
    connection.rollback()
    if direct:
        driver.prepare_threshold = threshold


def _asyncpg(connection: Any, record: Any) -> None:
    driver = record.driver_connection
    if await_(await_(driver.prepare(_PID, name="")).fetchval()) != driver.get_server_pid():
        compat.stop_naming_asyncpg_statements(connection)
        asyncpg_stop_caching_statements(driver)
