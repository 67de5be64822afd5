"""Opens the library's own connections through Django's backend, so that every setting of the alias holds."""

from typing import Any

from django.db import connections
from sqlalchemy import URL

from dostavka.errors import ConfigurationError, ConnectionLost, summary
from dostavka.store.dialects import dialect_for

_DRIVERS = {
    "psycopg": "psycopg",
    "psycopg2": "psycopg2",
    "sqlite3": "pysqlite",
    "pymysql": "pymysql",
    "MySQLdb": "mysqldb",
}


def own_connection(alias: str, backend: Any = None) -> Any:
    """An open connection outside the alias's pool, which any thread may use. `backend` is its class."""
    usual: Any = connections[alias]
    options = {name: value for name, value in usual.settings_dict["OPTIONS"].items() if name != "pool"}
    settings = usual.settings_dict | {
        "OPTIONS": dialect_for(usual.vendor).connect_options(driver_name(usual)) | options,
        "AUTOCOMMIT": True,
        "CONN_MAX_AGE": None,
        "CONN_HEALTH_CHECKS": False,
    }
    connection = (backend or type(usual))(settings, alias)
    connection.inc_thread_sharing()
    try:
        connection.ensure_connection()
    except Exception as error:
        if connection.connection is not None:
            connection.connection.close()
        raise cannot_connect(alias, error) from None
    return connection


def cannot_connect(alias: str, error: Exception) -> ConnectionLost:
    return ConnectionLost(
        f"cannot connect to {place(connections[alias])}: {summary(error)}; check DATABASES[{alias!r}] and the server"
    )


def place(connection: Any) -> str:
    settings = connection.settings_dict
    return URL.create(
        connection.vendor, host=settings["HOST"] or None, database=str(settings["NAME"])
    ).render_as_string()


def driver_name(connection: Any) -> str:
    """As SQLAlchemy knows it."""
    name = connection.Database.__name__.partition(".")[0]
    if name not in _DRIVERS:
        raise ConfigurationError(f"the driver {name} is not supported; use one of {', '.join(_DRIVERS)}")
    return _DRIVERS[name]
