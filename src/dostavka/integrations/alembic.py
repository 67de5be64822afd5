"""Steps for the application's own Alembic migrations. Importing it hides our tables from autogenerate."""

import functools
from typing import Any

from alembic import op
from alembic.autogenerate.api import AutogenContext

from dostavka.errors import ConfigurationError, SchemaError
from dostavka.integrations.sqlalchemy.database import ConnectionSql
from dostavka.store import migrations
from dostavka.store.dialects import dialect_for
from dostavka.store.dialects.base import Dialect
from dostavka.store.schema import v1

_CREATED = {1: v1.TABLES}
_PENDING = ("outbox", "scheduled", "inbox")


def upgrade(version: int, *, schema: str | None = None) -> None:
    """Take the tables to `version`, unless they are there already. Offline, from the version before it."""
    dialect, sql = _target(version, schema)
    current = version - 1 if sql is None else migrations.version(sql)
    _execute(migrations.statements(dialect, current, version))


def downgrade(version: int, *, schema: str | None = None, discard: bool = False) -> None:
    """Undo `upgrade(version)`. Online, it refuses to drop messages that still wait, unless `discard`."""
    dialect, sql = _target(version, schema)
    names = [table.name for table in _CREATED[version]]
    if sql is not None and not discard:
        for name in _PENDING:
            if (
                name in names
                and dialect.has_table(sql, name)
                and sql.rows(f"SELECT 1 FROM {{{name}}} LIMIT 1")
            ):
                raise SchemaError(
                    f"dostavka_{name} still holds messages; let the service finish them, or pass discard=True"
                )
    _execute([f"DROP TABLE IF EXISTS {dialect.table(name)}" for name in names])


def _target(version: int, schema: str | None) -> tuple[Dialect, ConnectionSql | None]:
    if type(version) is not int or not 1 <= version <= len(migrations.STEPS):
        raise ConfigurationError(
            f"this release knows the tables up to version {len(migrations.STEPS)}, not {version!r};"
            " correct the number or upgrade dostavka"
        )
    context = op.get_context()
    dialect = dialect_for(context.dialect.name, schema)
    return dialect, None if context.as_sql else ConnectionSql(op.get_bind(), dialect)


def _execute(statements: list[str]) -> None:
    for statement in statements:
        op.execute(statement.replace(":", r"\:"))


def _hide_tables() -> None:
    # Otherwise an application that forgot an `include_name` would be handed a migration that drops its outbox.
    include = AutogenContext.run_name_filters

    @functools.wraps(include)
    def include_others(context: AutogenContext, name: str | None, type_: Any, parent_names: Any) -> bool:
        ours = type_ == "table" and str(name).startswith("dostavka_")
        if ours and all(table.name != name for table in context.sorted_tables):
            return False
        return include(context, name, type_, parent_names)

    AutogenContext.run_name_filters = include_others  # type: ignore[method-assign, assignment]


_hide_tables()
