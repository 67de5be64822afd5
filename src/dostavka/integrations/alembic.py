"""Steps for the application's own Alembic migrations. Importing it hides our tables from autogenerate."""

import logging
import re

from alembic import op, util
from alembic.autogenerate import comparators
from alembic.autogenerate.api import AutogenContext
from alembic.operations import ops

from dostavka.errors import ConfigurationError, SchemaError
from dostavka.integrations.sqlalchemy.database import ConnectionSql
from dostavka.store import migrations
from dostavka.store.dialects import dialect_for
from dostavka.store.dialects.base import Dialect
from dostavka.store.schema import v1, v2

_CREATED = {1: v1.TABLES, 2: v2.TABLES}
_PENDING = ("outbox", "scheduled", "inbox")
_OUR_REMOVAL = re.compile(r"Detected removed (table|index .* on) '(.*\.)?dostavka_")


def upgrade(version: int, *, schema: str | None = None) -> None:
    """Take the library's tables to a version, unless they are there already.

    It runs in the migration's transaction. Offline, it writes the statements from the version before.

    Args:
        version: The tables' version. Write the number, so that the migration always does the same.
        schema: As for `Service`.
    """
    dialect, sql = _target(version, schema)
    current = version - 1 if sql is None else migrations.version(sql)
    _execute(migrations.statements(dialect, current, version))


def downgrade(version: int, *, schema: str | None = None, discard: bool = False) -> None:
    """Undo `upgrade(version)`.

    Args:
        version: The version to undo.
        schema: As for `Service`.
        discard: Drop tables that still hold waiting messages. Without it that is refused, unless offline.
    """
    dialect, sql = _target(version, schema)
    names = [table.name for table in _CREATED[version]]
    if sql is not None and not discard:
        for name in _PENDING:
            if name in names and dialect.has_table(sql, name) and sql.exists(f"{{{name}}}"):
                raise SchemaError(
                    f"dostavka_{name} still holds messages; let the service finish them, or pass discard=True"
                )
    _execute([f"DROP TABLE IF EXISTS {dialect.table(name)}" for name in names])
    if version == 2:
        _execute(
            [f"ALTER TABLE {dialect.table(table)} DROP COLUMN {column}" for table, column, _ in v2.COLUMNS]
        )
    if version > 1:
        _execute(
            [*dialect.drop_routines(), f"DELETE FROM {dialect.table('schema')} WHERE version = {version}"]
        )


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


def _keep_our_tables(context: AutogenContext, proposed: ops.UpgradeOps, schemas: object) -> None:
    """Our tables are in nobody's metadata, so autogenerate proposes to drop them. Take that back."""
    ours = {
        (step.schema, step.table_name)
        for step in proposed.ops
        if isinstance(step, ops.DropTableOp) and step.table_name.startswith("dostavka_")
    }

    def is_on_our_table(step: ops.MigrateOperation) -> bool:
        on_a_table = (ops.DropTableOp, ops.ModifyTableOps)  # the second drops the indexes
        return isinstance(step, on_a_table) and (step.schema, step.table_name) in ours

    proposed.ops[:] = [step for step in proposed.ops if not is_on_our_table(step)]


def _is_about_other_tables(record: logging.LogRecord) -> bool:
    """Alembic logs each removal as it finds it, which would announce the ones that we take back."""
    return not _OUR_REMOVAL.match(record.getMessage())


def _hide_our_tables() -> None:
    # Since Alembic 1.18 a comparator must ask to run after the built-in ones. Before that it always did.
    last = {"priority": util.DispatchPriority.LAST} if hasattr(util, "DispatchPriority") else {}
    comparators.dispatch_for("schema", **last)(_keep_our_tables)  # type: ignore[arg-type]
    for name in ("compare", "compare.tables", "compare.constraints"):
        logging.getLogger(f"alembic.autogenerate.{name}").addFilter(_is_about_other_tables)


_hide_our_tables()
