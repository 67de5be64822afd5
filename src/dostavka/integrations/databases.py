"""Chooses the adapter for what a user passes as `database=`."""

from sqlalchemy import URL, Engine

from dostavka.errors import ConfigurationError
from dostavka.integrations.sqlalchemy.database import EngineDatabase
from dostavka.integrations.sqlalchemy.engines import engine_for
from dostavka.store.database import Database


def database_for(given: object, schema: str | None) -> Database:
    if isinstance(given, str | URL):
        given = engine_for(given)
    if isinstance(given, Engine):
        return EngineDatabase(given, schema)
    raise ConfigurationError(
        f"database= takes a SQLAlchemy Engine, AsyncEngine or URL, not {type(given).__name__}"
    )
