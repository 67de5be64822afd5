"""One small file for each supported database."""

from dostavka.errors import ConfigurationError
from dostavka.store.dialects.base import Dialect
from dostavka.store.dialects.mysql import MySQL
from dostavka.store.dialects.postgresql import PostgreSQL
from dostavka.store.dialects.sqlite import SQLite

DIALECTS: dict[str, type[Dialect]] = {
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
    "sqlite": SQLite,
}

SPELLINGS = {"postgres": "postgresql"}
"""Names that hosts put in URLs, and that SQLAlchemy does not know."""


def dialect_for(name: str, schema: str | None = None) -> Dialect:
    if name not in DIALECTS:
        raise ConfigurationError(f"the database {name!r} is not supported; use one of: {', '.join(DIALECTS)}")
    return DIALECTS[name](schema)
