"""Makes an engine from a URL, with a driver that the library supports."""

from typing import Any

from sqlalchemy import URL, Engine, NullPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError

from dostavka.errors import ConfigurationError, require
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


def beside_pool(engine: Engine) -> NullPool:
    """Opens connections with the engine's settings and listeners, and takes nothing from its pool."""
    pool = engine.pool
    return NullPool(pool._creator, _dispatch=pool.dispatch, dialect=engine.dialect)
