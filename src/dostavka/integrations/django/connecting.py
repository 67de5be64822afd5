"""Opens the library's own connections through Django's backend, so that every setting of the alias holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections
from sqlalchemy import URL, Engine, NullPool, create_engine

from dostavka.errors import MissingExtra
from dostavka.integrations.sqlalchemy.engines import LIBPQ_OPTIONS

_DRIVERS = {"psycopg": "psycopg", "sqlite3": "pysqlite", "pymysql": "pymysql", "MySQLdb": "mysqldb"}
_MULTI_STATEMENTS_OFF = 1


def own_connection(alias: str) -> Any:
    """Not yet open. It is outside the alias's pool, and Django never closes it."""
    connection: Any = connections.create_connection(alias)
    options = {name: value for name, value in connection.settings_dict["OPTIONS"].items() if name != "pool"}
    connection.settings_dict = connection.settings_dict | {
        "OPTIONS": (LIBPQ_OPTIONS if connection.vendor == "postgresql" else {}) | options,
        "AUTOCOMMIT": True,
        "CONN_MAX_AGE": None,
        "CONN_HEALTH_CHECKS": False,
    }
    connection.inc_thread_sharing()
    connection.close = lambda: None  # a handler's close_old_connections() must not end its group
    if connection.vendor == "postgresql":
        connection.create_cursor = partial(_cursor_of_transaction, connection.create_cursor)
    return connection


def _cursor_of_transaction(create: Callable[[str | None], Any], name: str | None = None) -> Any:
    # The driver is in autocommit, so `iterator()` would ask for a held cursor, which cannot lock rows.
    cursor = create(name)
    if name:
        cursor._withhold = False
    return cursor


def engine_on(connection: Any) -> Engine:
    """An engine that adds nothing to the driver's connection, for the link that the adapters share."""

    def driver() -> Any:
        connection.ensure_connection()
        return connection.connection

    return create_engine(
        _url(connection).set(drivername=f"{connection.vendor}+{_driver_name(connection)}"),
        creator=driver,
        poolclass=NullPool,
        pool_reset_on_return=None,
        _initialize=False,
    )


def isolation_of(connection: Any) -> str:
    level = getattr(connection, "isolation_level", None) or "read committed"
    return str(getattr(level, "name", level)).upper().replace("_", " ")


def gate_mysqlclient(driver: Any) -> None:
    """Send all that can commit through one method, as PyMySQL does, where the handlers' seal looks."""
    query = driver.query
    driver.set_server_option(_MULTI_STATEMENTS_OFF)
    driver._execute_command = lambda _, statement: query(statement)
    driver.query = lambda statement: driver._execute_command(0, statement)
    driver.commit = lambda: driver.query(b"COMMIT")
    driver.rollback = lambda: driver.query(b"ROLLBACK")
    driver.autocommit = lambda on: driver.query(b"SET autocommit = %d" % bool(on))


def place(connection: Any) -> str:
    return _url(connection).render_as_string()


def _url(connection: Any) -> URL:
    settings = connection.settings_dict
    return URL.create(connection.vendor, host=settings["HOST"] or None, database=str(settings["NAME"]))


def _driver_name(connection: Any) -> str:
    name = connection.Database.__name__.partition(".")[0]
    if name not in _DRIVERS:
        raise MissingExtra(
            f"the driver {name} is not supported; install psycopg 3, which Django then prefers,"
            " with: pip install 'dostavka[postgres]'"
        )
    return _DRIVERS[name]
