"""One small file for each family of drivers: what the DB-API leaves open."""

from typing import Any

from dostavka.store.drivers.base import Driver
from dostavka.store.drivers.mysql import MySQLDriver
from dostavka.store.drivers.sqlite import AiosqliteDriver, SQLiteDriver


def driver_for(connection: Any) -> Driver:
    """`connection` is a DB-API connection, or SQLAlchemy's blocking adapter of an async one."""
    native = getattr(connection, "driver_connection", connection)
    is_async = native is not connection
    packages = {kind.__module__.partition(".")[0] for kind in type(native).__mro__}
    if "psycopg" in packages:
        from dostavka.store.drivers.psycopg import AsyncPsycopgDriver, PsycopgDriver

        return (AsyncPsycopgDriver if is_async else PsycopgDriver)(connection, native)
    if "psycopg2" in packages:
        from dostavka.store.drivers.psycopg2 import Psycopg2Driver

        return Psycopg2Driver(connection, native)
    if "asyncpg" in packages:
        from dostavka.store.drivers.asyncpg import AsyncpgDriver

        return AsyncpgDriver(connection, native)
    if "aiosqlite" in packages:
        return AiosqliteDriver(connection, native)
    return (SQLiteDriver if "sqlite3" in packages else MySQLDriver)(connection, native)
