"""Makes an engine from a URL, with a driver that the library supports."""

from typing import Any

from sqlalchemy import URL, Engine, SingletonThreadPool, StaticPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError

from dostavka.errors import ConfigurationError, ConnectionLost, require, summary
from dostavka.store.dialects import dialect_for

# Each driver's module and the extra that brings it. A database's first driver is its default.
DRIVERS: dict[str, dict[str, tuple[str, str]]] = {
    "postgresql": {
        "psycopg": ("psycopg", "postgres"),
        "psycopg_async": ("psycopg", "postgres"),
        "asyncpg": ("asyncpg", "asyncio"),
    },
    "mysql": {"pymysql": ("pymysql", "mysql")},
    "mariadb": {"pymysql": ("pymysql", "mysql")},
    "sqlite": {"pysqlite": ("sqlite3", "all"), "aiosqlite": ("aiosqlite", "asyncio")},
}

# A server that vanishes without closing its connections is noticed within a minute.
LIBPQ_OPTIONS = {
    "connect_timeout": 10,
    "keepalives_idle": 20,
    "keepalives_interval": 5,
    "tcp_user_timeout": 45_000,
}


def check_driver(database: str, driver: str) -> None:
    dialect_for(database)
    if driver not in DRIVERS[database]:
        choices = " or ".join(f"{database}+{name}://" for name in DRIVERS[database])
        raise ConfigurationError(
            f"the driver {driver} is not supported; use a URL that starts with {choices}"
        )


def engine_for(given: str | URL) -> object:
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
        raise ConfigurationError(
            "database= is not a URL; write it as postgresql://user:password@host/name or sqlite:///file.db"
        ) from None
    database, _, driver = url.drivername.partition("+")
    database = "postgresql" if database == "postgres" else database
    dialect_for(database)
    driver = driver or next(iter(DRIVERS[database]))
    check_driver(database, driver)
    require(*DRIVERS[database][driver])
    options: dict[str, Any] = {}
    if database == "sqlite":
        options = {"timeout": 30}
    elif driver == "asyncpg":
        options = {"timeout": 10}
    elif database == "postgresql":
        options = LIBPQ_OPTIONS
    options = {name: value for name, value in options.items() if name not in url.query}
    url = url.set(drivername=f"{database}+{driver}")
    if not url.get_dialect().is_async:
        return create_engine(url, connect_args=options)
    require("greenlet", "asyncio")
    from sqlalchemy.ext.asyncio import create_async_engine

    return create_async_engine(url, connect_args=options)


def has_one_connection(engine: Engine) -> bool:
    """As for an in-memory database, which no second connection could see."""
    return isinstance(engine.pool, StaticPool | SingletonThreadPool)


def place(engine: Engine) -> str:
    """The engine's URL without its password, which may also be in the query."""
    return engine.url.set(query={}).render_as_string(hide_password=True)


def cannot_connect(engine: Engine, error: Exception) -> ConnectionLost:
    cause = summary(getattr(error, "orig", None) or error)
    return ConnectionLost(f"cannot connect to {place(engine)}: {cause}; check the URL and the server")
