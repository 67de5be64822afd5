"""The library is a guest in the application's process: it leaves other libraries' classes as it found them."""

import asyncio
import inspect
import itertools
import subprocess
import sys
import tomllib
from pathlib import Path

import asyncpg
import psycopg
import pytest
from greenlet import greenlet
from packaging.requirements import Requirement
from sqlalchemy import MetaData, NullPool, Table, create_engine, make_url
from sqlalchemy.exc import DataError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util.concurrency import in_greenlet

from dostavka.integrations.sqlalchemy import compat
from dostavka.store.drivers import compat as drivers
from tests.with_django.stack import configure

USE_EVERYTHING = """
import importlib, sys
import alembic.autogenerate, django, psycopg, sqlalchemy as sa, sqlalchemy.ext.asyncio
from alembic.migration import MigrationContext
from django.conf import settings
from sqlalchemy import orm

for name in ("models", "transaction", "backends.sqlite3.base", "migrations"):
    importlib.import_module(f"django.db.{name}")
importlib.import_module("sqlalchemy.dialects.sqlite")


def behaviour():
    '''Every function, property and class of the libraries' modules, and the same of their classes.'''
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("sqlalchemy", "alembic", "django", "psycopg"):
            continue
        classes = [value for value in vars(module).values() if issubclass(type(value), type)]
        for owner in (module, *classes):
            for attribute, value in vars(owner).items():
                if callable(value) or hasattr(type(value), "__get__"):
                    found[owner, attribute] = value
    return found


def is_ours(value):
    code = getattr(getattr(value, "fget", value), "__code__", None)
    return code is not None and code.co_filename.startswith(dostavka.__path__[0])


before = behaviour()

import dostavka
import dostavka.integrations.alembic, dostavka.integrations.psycopg


class Placed(dostavka.Event, type="order.placed"):
    pass


class Base(orm.DeclarativeBase):
    pass


class Order(dostavka.RecordsEvents, Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


engine = sa.create_engine("sqlite:///shop.db")
shop = dostavka.Service("shop", database=engine)
shop.setup()
Base.metadata.create_all(engine)
with orm.Session(engine) as session, session.begin():
    order = Order()
    order.record(Placed())
    session.merge(order)
    shop.publish(session, Placed())
with engine.connect() as connection:
    assert alembic.autogenerate.compare_metadata(MigrationContext.configure(connection), Base.metadata) == []

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "billing.db"}},
    INSTALLED_APPS=["dostavka.django"],
    DOSTAVKA={"NAME": "billing"},
)
django.setup()
from dostavka.django import service
from dostavka.django.models import RecordsEvents


class Invoice(RecordsEvents):
    class Meta:
        app_label = "billing"


service.setup()
with django.db.connection.schema_editor() as editor:
    editor.create_model(Invoice)
invoice = Invoice()
invoice.record(Placed())
invoice.save()
Invoice.objects.all().delete()
EXTRA

after = behaviour()
# The libraries fill some of their own attributes in on first use, so an addition counts only if it is ours.
print(sorted(key[1] for key, value in after.items() if before.get(key, value) is not value or is_ours(value)))
"""


@pytest.mark.parametrize(
    ("extra", "changed"),
    [("", []), ("orm.Session.flush = lambda session: None", ["flush"])],
    ids=["the library", "a patch is noticed"],
)
def test_using_the_library_changes_no_class_or_module_of_another(tmp_path, extra, changed):
    program = USE_EVERYTHING.replace("EXTRA", extra)
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"{changed}\n", done.stderr


def test_djangos_private_names_exist():
    configure()
    from django.db import models, transaction
    from django.db.backends.base.base import BaseDatabaseWrapper
    from django.dispatch import Signal

    for name in ("commit", "rollback", "close", "savepoint", "savepoint_rollback"):
        assert f"self._{name}(" in inspect.getsource(getattr(BaseDatabaseWrapper, name))
    assert transaction.atomic()._from_testcase is False
    assert list(inspect.signature(models.Model._save_table).parameters)[5] == "using"
    assert "operation_name" in inspect.signature(models.Model._prepare_related_fields_for_save).parameters
    assert models.QuerySet()._result_cache is None
    assert Signal()._live_receivers(None) == ([], [])


def test_psycopgs_statements_and_commits_take_its_lock():
    for method in (
        psycopg.Connection.commit,
        psycopg.AsyncConnection.commit,
        psycopg.AsyncCursor.execute,
        psycopg.AsyncTransaction.__aenter__,
        psycopg.AsyncTransaction.__aexit__,
    ):
        assert ".lock:" in inspect.getsource(method)


def test_sqlalchemys_and_the_drivers_private_names_exist(new_database):
    url = make_url(new_database("postgresql"))
    with create_engine(url, poolclass=NullPool, isolation_level="SERIALIZABLE").connect() as connection:
        assert compat.configured_isolation(connection.engine) == "SERIALIZABLE"
        assert not compat.is_watched(connection)
        assert not compat.is_flushing(Session(connection))
        assert compat.binds_of(Session(binds={Table("t", MetaData()): connection})) == [connection]
        with pytest.raises(DataError):
            compat.raise_as_own(connection, psycopg.DataError(), "SELECT 1", ())
    with create_engine("sqlite://").connect() as connection:
        assert compat.only_connection(connection.engine.pool) is connection.connection.driver_connection
    with create_engine(new_database("mysql"), poolclass=NullPool).connect() as connection:
        assert drivers.mysql_socket(connection.connection.driver_connection) > 2

    async def on_asyncpg():
        engine = create_async_engine(url.set(drivername="postgresql+asyncpg"), poolclass=NullPool)
        async with engine.connect() as connection:
            pooled = await connection.get_raw_connection()
            adapted, native = pooled.dbapi_connection, pooled.driver_connection
            assert drivers.asyncpg_socket(native) > 2
            assert (native._top_xact, native._stmt_cache_enabled) == (None, True)
            assert adapted._prepared_statement_cache is not None and adapted._prepared_statement_name_func
            with pytest.raises(engine.dialect.loaded_dbapi.IntegrityError):
                compat.raise_as_dbapi_error(adapted, asyncpg.UniqueViolationError("taken"))
            drivers.asyncpg_stop_caching_statements(native)

    asyncio.run(on_asyncpg())
    child = greenlet(in_greenlet)
    compat.allow_awaiting_in(child)
    assert child.switch() is True


@pytest.mark.parametrize("library", ["sqlalchemy", "django", "psycopg", "asyncpg", "pymysql"])
def test_a_library_whose_private_names_we_use_has_an_upper_bound(library):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    listed = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    bounds = [bound for one in map(Requirement, listed) if one.name == library for bound in one.specifier]
    assert "<" in {bound.operator for bound in bounds}
