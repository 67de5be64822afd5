"""How `migrate` runs the library's versioned steps."""

from typing import Any

from django.apps import AppConfig
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation

from dostavka.django.settings import options
from dostavka.integrations.django.database import DjangoDatabase
from dostavka.store import migrations


class Upgrade(Operation):
    """Takes the tables to a version, unless `setup` has already. It needs a migration that is not atomic."""

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Take the dostavka_ tables to version {self.version}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if (database := _database_at(schema_editor.connection.alias)) is None:
            return
        if schema_editor.collect_sql:
            for statement in migrations.statements(database.dialect, self.version - 1, self.version):
                schema_editor.execute(statement, None)
        else:
            database.connection().run(migrations.migrate, self.version)

    def database_backwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        """The tables stay, since they may hold messages."""


def create_tables_without_migrations(app_config: AppConfig, using: str, **_: Any) -> None:
    """With migrations turned off, as by `pytest --no-migrations`, Django makes tables from models. We have none."""
    module, _is_explicit = MigrationLoader.migrations_module(app_config.label)
    if module is None and (database := _database_at(using)) is not None:
        database.connection().run(migrations.migrate)


def _database_at(alias: str) -> DjangoDatabase | None:
    """The service's alias decides, not the routers: they know of no model here, and may say no to all."""
    found = options()
    return DjangoDatabase(alias, found.get("schema")) if alias == found["database"] else None
