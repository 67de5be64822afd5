"""Makes an engine from a URL, with a driver that the library supports."""

from sqlalchemy import URL, Engine, SingletonThreadPool, StaticPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError

from dostavka.errors import ConfigurationError, ConnectionLost, require, summary
from dostavka.store.dialects import SPELLINGS, dialect_for


def check_driver(database: str, driver: str) -> None:
    drivers = dialect_for(database).drivers
    if driver not in drivers:
        choices = " or ".join(f"{database}+{name}://" for name in drivers)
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
    database = SPELLINGS.get(database, database)
    dialect = dialect_for(database)
    driver = driver or next(iter(dialect.drivers))
    check_driver(database, driver)
    require(*dialect.drivers[driver])
    options = {
        name: value for name, value in dialect.connect_options(driver).items() if name not in url.query
    }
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
