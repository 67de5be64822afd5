"""Chooses the adapter for what a user passes as `database=`."""

import importlib
import sys

from sqlalchemy import URL, Engine

from dostavka.errors import ConfigurationError
from dostavka.integrations.sqlalchemy.database import EngineDatabase
from dostavka.integrations.sqlalchemy.engines import engine_for
from dostavka.store.database import Database

if "alembic.autogenerate" in sys.modules:  # env.py is importing the application
    importlib.import_module("dostavka.integrations.alembic")


def database_for(given: object, schema: str | None) -> Database:
    if isinstance(given, str | URL):
        given = engine_for(given)
    if isinstance(given, Engine):
        return EngineDatabase(given, schema)
    if isinstance(getattr(given, "sync_engine", None), Engine) and hasattr(given, "pool"):
        from dostavka.integrations.asyncio.database import AsyncEngineDatabase

        return AsyncEngineDatabase(given, schema)  # type: ignore[arg-type]
    if hasattr(given, "settings_dict"):  # django.db.connection, or one of django.db.connections
        from dostavka.integrations.django.database import DjangoDatabase

        return DjangoDatabase(given.alias, schema)  # type: ignore[attr-defined]
    raise ConfigurationError(
        f"database= takes a SQLAlchemy Engine, AsyncEngine or URL, or a Django connection, not {type(given).__name__}"
    )
