"""Brings the tables forward, one version at a time."""

from collections.abc import Callable

from dostavka.errors import SchemaError
from dostavka.store.dialects.base import Dialect
from dostavka.store.schema import v1, v2
from dostavka.store.sql import Sql


def _first(dialect: Dialect) -> list[str]:
    return dialect.preamble() + [statement for table in v1.TABLES for statement in dialect.create(table)]


def _second(dialect: Dialect) -> list[str]:
    tables = [statement for table in v2.TABLES for statement in dialect.create(table)]
    columns = [statement for column in v2.COLUMNS for statement in dialect.add_column(*column)]
    bodies = [statement for table in v2.WITH_BODIES for statement in dialect.compress_quickly(table, "body")]
    return tables + columns + bodies + dialect.routines()


STEPS: list[Callable[[Dialect], list[str]]] = [_first, _second]

MISSING = "the dostavka_ tables are missing from the database; create them with `dostavka setup APP`"


def statements(dialect: Dialect, current: int = 0, target: int | None = None) -> list[str]:
    """The SQL that takes the tables from one version to another, by default the latest."""
    found = []
    for version, step in enumerate(STEPS[current:target], current + 1):
        found += [*step(dialect), f"INSERT INTO {dialect.table('schema')} (version) VALUES ({version})"]
    return found


def version(sql: Sql) -> int:
    if not sql.dialect.has_table(sql, "schema"):
        return 0
    return int(sql.value("SELECT max(version) FROM {schema}") or 0)


def migrate(sql: Sql, target: int | None = None) -> int:
    """Return the version that was found. It is read under the lock, so a second setup finds nothing to do."""
    with sql.dialect.migrating(sql):
        current = _not_newer(version(sql))
        for statement in statements(sql.dialect, current, target):
            sql.script(statement)
    return current


def check(sql: Sql) -> None:
    current = _not_newer(version(sql))
    if current == 0:
        raise SchemaError(MISSING)
    if current < len(STEPS):
        raise SchemaError(
            f"the tables are at version {current} and this release needs {len(STEPS)}; run `dostavka setup APP`"
        )


def _not_newer(current: int) -> int:
    if current > len(STEPS):
        raise SchemaError(
            f"the tables are at version {current} and this release knows only {len(STEPS)}; upgrade dostavka"
        )
    return current
