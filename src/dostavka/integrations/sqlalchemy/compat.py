"""Every private name of SQLAlchemy that we use. None has a public substitute.

`tests/test_guest.py` checks that they exist, and `pyproject.toml` bounds SQLAlchemy's version.
"""

import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, SingletonThreadPool, StaticPool
from sqlalchemy.orm import Session


def is_flushing(session: Session) -> bool:
    return session._flushing


def binds_of(session: Session) -> Iterable[Engine | Connection]:
    binds = session.binds if hasattr(session, "binds") else vars(session)["_Session__binds"]  # 2.0
    return list(binds.values())


def configured_isolation(engine: Engine) -> str | None:
    """The level that was given to `create_engine`. The public attribute cannot tell it from the server's."""
    return engine.dialect._on_connect_isolation_level


def is_watched(connection: Connection) -> bool:
    """Whether a listener or a log would miss a statement that went straight to the driver."""
    return bool(connection._has_events or connection.engine._has_events or connection._echo)


def raise_as_own(connection: Connection, error: BaseException, text: str, arguments: Any) -> NoReturn:
    """Treat a driver's error as if the connection had run the statement itself."""
    connection._handle_dbapi_exception(error, text, arguments, None, None)


def raise_as_dbapi_error(dbapi_connection: Any, error: Exception) -> NoReturn:
    """SQLAlchemy knows asyncpg's errors only in its adapter's translation, which our own statements pass by."""
    if hasattr(dbapi_connection, "_handle_exception"):
        dbapi_connection._handle_exception(error)
    raise error


def only_connection(pool: Any) -> Any:
    """The driver's connection in a pool that has just one, without checking it out. None if there is none."""
    if isinstance(pool, StaticPool):
        record = vars(pool).get("connection")
    elif isinstance(pool, SingletonThreadPool):
        record = getattr(pool._conn, "current", lambda: None)()
    else:
        return None
    return None if record is None else record.driver_connection


def stop_naming_asyncpg_statements(adapted: Any) -> None:
    """The public way is an argument of `create_async_engine`, which the application calls."""
    adapted._prepared_statement_cache, adapted._prepared_statement_name_func = None, str


def allow_awaiting_in(child: Any) -> None:
    """Let `await_` work in a greenlet that we drive ourselves."""
    child.__sqlalchemy_greenlet_provider__ = True


def module_of_caller() -> str | None:
    """The module that called our caller. A bulk save fires no event, so only this shows that one is under way."""
    return sys._getframe(2).f_globals.get("__name__")


def options_for_lent_connection(engine: Engine) -> dict[str, Any]:
    """For a `Connection` that must never reconnect through the application's pool.

    With no listeners on the engine it also skips joining their lists, which takes most of its making.
    """
    return {"_allow_revalidate": False, "_has_events": None if engine._has_events else False}
