"""Chooses the integration for what a user passes as `database=`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from sqlalchemy import URL, Engine
from sqlalchemy.orm import sessionmaker

from dostavka.errors import ConfigurationError
from dostavka.integrations.no_database import NoDatabase
from dostavka.integrations.sqlalchemy.database import EngineDatabase
from dostavka.integrations.sqlalchemy.engines import engine_for
from dostavka.store.database import Database

if "alembic.autogenerate" in sys.modules:  # env.py is importing the application
    importlib.import_module("dostavka.integrations.alembic")

if TYPE_CHECKING:  # importing them needs greenlet, which is in an extra
    from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker


class DjangoConnectionLike(Protocol):
    """`django.db.connection`, or one of `django.db.connections`."""

    @property
    def alias(self) -> str: ...


DatabaseArgument: TypeAlias = """
    sessionmaker[Any] | async_sessionmaker[Any] | Engine | AsyncEngine | URL | str | DjangoConnectionLike | None
"""


def database_for(given: Any, schema: str | None) -> Database:
    if given is None:
        return NoDatabase()
    factory = None
    if isinstance(given, str | URL):
        given = engine_for(given)
    elif hasattr(given, "kw") and hasattr(given, "class_"):  # a sessionmaker or an async_sessionmaker
        factory, given = given, _engine_of(given)
    if isinstance(given, Engine):
        return EngineDatabase(given, schema, factory)
    if isinstance(getattr(given, "sync_engine", None), Engine) and hasattr(given, "pool"):
        from dostavka.integrations.asyncio.database import AsyncEngineDatabase

        return AsyncEngineDatabase(given, schema, factory)
    if hasattr(given, "settings_dict"):  # django.db.connection, or one of django.db.connections
        from dostavka.integrations.django.database import DjangoDatabase

        return DjangoDatabase(given.alias, schema)
    if hasattr(given, "session_factory"):
        raise ConfigurationError(
            "database= is a scoped session, and each message needs a new one; pass its session_factory"
        )
    raise ConfigurationError(
        "database= takes a SQLAlchemy sessionmaker, Engine or URL, blocking or async, or a Django connection,"
        f" not {type(given).__name__}"
    )


def _engine_of(factory: Any) -> object:
    if factory.kw.get("twophase"):
        raise ConfigurationError(
            "a receipt commits in one phase; give the service a sessionmaker without twophase="
        )
    engines = {factory.kw.get("bind")} - {None} or set((factory.kw.get("binds") or {}).values())
    if len(engines) != 1 or not hasattr(engine := engines.pop(), "pool"):
        raise ConfigurationError(
            "the sessionmaker given as database= does not show which database is the service's;"
            " bind it to that engine first, as in sessionmaker(engine)"
        )
    return engine
