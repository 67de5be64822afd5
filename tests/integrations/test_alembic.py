"""Tables that the application's own migrations, or a person, have made."""

import importlib
import io
import re
import sys

import pytest
from alembic import command
from alembic.autogenerate import produce_migrations
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, inspect

from dostavka.errors import SchemaError
from tests.docs import Page
from tests.stacks import ASYNC, Blocking
from tests.world import Step

ENV = """
import asyncio
from alembic import context
from sqlalchemy import MetaData, NullPool, create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

url = make_url(context.config.attributes.get("url") or context.get_x_argument()[0])

def migrate(connection=None):
    context.configure(connection, url=url, target_metadata=MetaData(), literal_binds=connection is None)
    with context.begin_transaction():
        context.run_migrations()

async def main():
    async with create_async_engine(url, poolclass=NullPool).connect() as connection:
        await connection.run_sync(migrate)

if context.is_offline_mode():
    migrate()
elif url.get_dialect().is_async:
    asyncio.run(main())
else:
    with create_engine(url, poolclass=NullPool).connect() as connection:
        migrate(connection)
"""
STACKS = [Blocking("postgresql"), Blocking("sqlite"), Blocking("mysql")]


def on(*stacks):
    return pytest.mark.parametrize("stack", stacks, ids=lambda stack: stack.name)


def project(folder, url):
    page = Page("alembic.md", folder)
    page.write("migrations/env.py", ENV)
    page.write("alembic.ini", "[alembic]\nscript_location = %(here)s/migrations\npath_separator = os\n")
    return page, Config(folder / "alembic.ini", output_buffer=io.StringIO(), attributes={"url": url})


def tables(world, service, schema=None):
    return {
        name for name in inspect(world.engine(service)).get_table_names(schema) if name.startswith("dostavka")
    }


def apply(world, service, script):
    with world.engine(service).execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        for statement in filter(str.strip, script.split(";\n")):
            connection.exec_driver_sql(statement)


def delivers(world, service):
    with service.start():
        world.publish(service, Step(key="a", n=1))
        world.expect(service, {"a": [1]})


@on(*STACKS, ASYNC[0])
def test_the_manuals_migration_goes_up_and_down_and_autogenerate_sees_none_of_it(world_on, stack, tmp_path):
    world = world_on(stack)
    shop = world.subscriber("shop")
    _, config = project(tmp_path, shop.database.engine.url)

    command.upgrade(config, "head")
    delivers(world, shop)
    with pytest.raises(Exception, match="remove_table.*effects") as found:  # noqa: RUF043
        command.check(config)
    assert "dostavka" not in str(found.value)

    world.publish(shop, Step(key="a", n=2))
    with pytest.raises(SchemaError, match="dostavka_outbox still holds"):
        command.downgrade(config, "base")
    world.query(shop, "DELETE FROM dostavka_outbox")
    command.downgrade(config, "base")
    assert tables(world, shop) == set()
    shop.setup()
    command.upgrade(config, "head")


@on(*STACKS)
def test_offline_sql_gives_tables_that_run_accepts(world_on, stack, tmp_path):
    world = world_on(stack)
    schema = "mail" if stack.dialect == "postgresql" else None
    shop = world.subscriber("shop", schema=schema)
    page, config = project(tmp_path, world.url("shop"))
    for name, code in page.files.items():
        page.write(name, re.sub(r"(grade\(\d)\)", rf"\1, schema={schema!r})", code))

    command.upgrade(config, "head", sql=True)
    apply(world, shop, config.output_buffer.getvalue())
    delivers(world, shop)

    config.output_buffer = io.StringIO()
    command.downgrade(config, "head:base", sql=True)
    apply(world, shop, config.output_buffer.getvalue())
    assert tables(world, shop, schema) == set()


@on(*STACKS)
def test_the_sql_that_setup_prints_gives_tables_that_run_accepts(world_on, stack, tmp_path):
    world = world_on(stack)
    shop = world.subscriber("shop")
    page = Page("databases.md", tmp_path, DATABASE_URL=world.url("shop"))

    apply(world, shop, page.run("dostavka", "setup", "app:service", "--sql").stdout)

    delivers(world, shop)
    if stack.dialect == "sqlite":
        assert world.query(shop, "PRAGMA journal_mode") == [("wal",)]


def test_importing_the_library_in_env_is_enough_to_hide_its_tables(world_on, tmp_path):
    world = world_on(Blocking("sqlite"))
    shop = world.service("shop")
    shop.setup()
    world.query(shop, "DROP TABLE effects")
    page, _ = project(tmp_path, None)
    for name in page.files:
        (tmp_path / name).unlink()
    check = (sys.executable, "-m", "alembic", "-x", world.url("shop"), "check")

    assert "dostavka_outbox" in page.run(*check, status=255).stdout
    page.write("migrations/env.py", "import dostavka\n" + ENV)
    page.run(*check)


@on(*STACKS)
@pytest.mark.filterwarnings("error")
def test_autogenerate_neither_proposes_nor_logs_anything_about_our_tables(world_on, stack, caplog):
    world = world_on(stack)
    shop = world.service("shop", schema="mail" if stack.dialect == "postgresql" else None)
    shop.setup()
    importlib.import_module("dostavka.integrations.alembic")
    options = {"include_schemas": stack.dialect == "postgresql"}
    with world.engine(shop).connect() as connection, caplog.at_level("INFO", "alembic"):
        script = produce_migrations(MigrationContext.configure(connection, opts=options), MetaData())

    for steps in (script.upgrade_ops, script.downgrade_ops):
        assert {step.table_name for step in steps.ops} == {"effects"}
    assert "removed table 'effects'" in caplog.text
    assert "dostavka_" not in caplog.text
