"""A database that the released code wrote is upgraded, and nothing in it is lost, repeated or reordered."""

import io
import os
import sys

import pytest
from alembic import command
from sqlalchemy import NullPool, create_engine, inspect, text

from dostavka import Service, operations
from dostavka.errors import SchemaError
from dostavka.store import migrations
from tests.integrations.test_alembic import apply, project
from tests.interop.test_plain_sql import documented
from tests.servers import forget_later
from tests.servers.packages import run
from tests.stacks import Blocking
from tests.upgrade import app
from tests.waiting import until
from tests.with_django.stack import alias_settings
from tests.world import World

DIALECTS = ["postgresql", "mysql", "sqlite"]

BUT_THE_DEAD_KEY = {
    "handled": [1, 2],
    "retried": [1, 2, 3],
    "unrouted": [1, 2],
    "delayed": [1],
    "sent": [1, 2],
    "unsent": [1, 2],
    "order 7": [10, 30, 60],
}
EVERYTHING = BUT_THE_DEAD_KEY | {"dead": [1, 2, 3]}


class Deployment(World):
    """Both services of `app.py`, on one database that the released code has filled."""

    def __init__(self, dialect, broker, namespace, new_database):
        super().__init__(Blocking(dialect), broker, namespace, new_database)
        engine = self.cleanup.enter_context(self.stack.database(self.url("shop")))
        self.shop, self.catalog = app.declare(engine, namespace, broker, mended=True)

    def url(self, name):
        return super().url("shop")

    def run_two_hours_later(self):
        for service in (self.catalog, self.shop):
            service.database.dialect.advance(2 * app.HOUR)
        self.start(self.catalog, self.shop)

    def expect_everything(self):
        self.expect(self.catalog, BUT_THE_DEAD_KEY)
        [letter] = operations.dead_letters(self.catalog)
        assert letter.key == "dead"
        operations.replay(self.catalog, [letter])
        self.expect(self.catalog, EVERYTHING)
        until(lambda: self.count(self.shop, "outbox") == self.count(self.catalog, "inbox") == 0)
        assert self.effects(self.catalog) == EVERYTHING

    def tables(self):
        return described(self.engine(self.shop))


@pytest.fixture
def deploy(released, namespace, new_database):
    worlds = []

    def create(dialect, broker=None):
        worlds.append(world := Deployment(dialect, broker, namespace, new_database))
        if dialect == "mysql" and "MariaDB" not in world.query(world.shop, "SELECT VERSION()")[0][0]:
            pytest.skip("the released relay does not work on Oracle's MySQL, so it cannot fill the database")
        released(world, "fill")
        return world

    yield create
    for world in worlds:
        world.cleanup.close()


def described(engine):
    """The library's tables and functions, as the server describes them."""
    with engine.connect() as connection:
        inspector = inspect(connection)
        found = {
            name: (
                [column | {"type": repr(column["type"])} for column in inspector.get_columns(name)],
                inspector.get_pk_constraint(name),
                [index | {"dialect_options": None} for index in inspector.get_indexes(name)],
            )
            for name in inspector.get_table_names()
            if name.startswith("dostavka_")
        }
        for query in CATALOGUE[engine.dialect.name]:
            found[query] = sorted(map(repr, connection.execute(text(query))))
    return found


# What SQLAlchemy's inspector leaves out.
CATALOGUE = {
    "postgresql": [
        "SELECT relname, relpersistence, reloptions FROM pg_class WHERE relname LIKE 'dostavka%'",
        "SELECT indexdef FROM pg_indexes WHERE tablename LIKE 'dostavka%'",
        "SELECT pg_get_functiondef(oid) FROM pg_proc WHERE proname LIKE 'dostavka%'",
    ],
    "mysql": [
        "SELECT table_name, engine, table_collation FROM information_schema.tables"
        " WHERE table_schema = DATABASE() AND table_name LIKE 'dostavka%'"
    ],
    "sqlite": ["SELECT sql FROM sqlite_master WHERE type = 'index' AND name LIKE 'dostavka%'"],
}
_fresh = {}


@pytest.fixture
def fresh_tables(new_database):
    def of(dialect):
        if dialect not in _fresh:
            engine = create_engine(new_database(dialect), poolclass=NullPool)
            Service("fresh", database=engine).setup()
            _fresh[dialect] = described(engine)
        return _fresh[dialect]

    return of


def by_setup(world, folder):
    world.shop.setup()


def by_alembic(world, folder):
    command.upgrade(project(folder, world.url("shop"))[1], "head")


def by_alembics_sql(world, folder):
    _, config = project(folder, world.url("shop"))
    command.stamp(config, "add_dostavka")
    config.output_buffer = io.StringIO()
    command.upgrade(config, "add_dostavka:head", sql=True)
    apply(world, world.shop, config.output_buffer.getvalue())


def by_django(world, folder):
    (folder / "settings.py").write_text(
        "import pymysql\n"
        "pymysql.install_as_MySQLdb()\n"
        "INSTALLED_APPS = ['dostavka.django']\n"
        f"DATABASES = {{'default': {alias_settings(world.url('shop'))!r}}}\n"
        "DOSTAVKA = {'NAME': 'shop'}\n"
    )
    variables = os.environ | {"DJANGO_SETTINGS_MODULE": "settings"}
    run(sys.executable, "-m", "django", "migrate", cwd=folder, env=variables)


def on_every_dialect(*values, always):
    """Each case takes seconds, so the dialects that are not in `always` are left to `make chaos`."""
    return [
        pytest.param(*values, dialect, marks=[] if dialect in always else [pytest.mark.chaos])
        for dialect in DIALECTS
    ]


@pytest.mark.parametrize(
    ("upgrade", "dialect"),
    [
        *on_every_dialect(by_setup, always=DIALECTS),
        *on_every_dialect(by_alembic, always=["sqlite"]),
        *on_every_dialect(by_alembics_sql, always=["postgresql"]),
        *on_every_dialect(by_django, always=["postgresql"]),
    ],
)
def test_an_upgrade_gives_fresh_tables_and_delivers_everything(
    deploy, fresh_tables, tmp_path, upgrade, dialect
):
    world = deploy(dialect)
    with pytest.raises(SchemaError, match="at version 1 and this release needs"), world.catalog.start():
        pass

    upgrade(world, tmp_path)

    assert world.tables() == fresh_tables(dialect)
    world.run_two_hours_later()
    world.expect_everything()


def test_queues_that_the_release_declared_and_filled_are_taken_over(deploy, rabbitmq, namespace):
    for subscription in ("catalog", "totals"):
        forget_later(rabbitmq, f"{namespace}.{subscription}")
    world = deploy("postgresql", rabbitmq)

    world.run_two_hours_later()

    world.expect_everything()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_release_and_plain_sql_can_publish_on_new_tables(released, namespace, new_database, dialect):
    world = Deployment(dialect, None, namespace, new_database)
    with world.cleanup:
        world.start(world.catalog, world.shop)

        released(world, "publish")
        statement = documented(
            world, "PostgreSQL" if dialect == "postgresql" else "SQLite, MySQL and MariaDB"
        )
        world.query(world.shop, statement, id="by hand", order_id=8, amount=5)

        world.expect(world.catalog, {"old writer": [1, 2, 3], "order 8": [5]})
        assert world.query(world.shop, "SELECT id FROM dostavka_scheduled") == []


@pytest.mark.parametrize("dialect", on_every_dialect(always=["postgresql"]))
def test_the_release_runs_again_after_a_downgrade(deploy, released, tmp_path, dialect):
    world = deploy(dialect)
    before = world.tables()
    _, config = project(tmp_path, world.url("shop"))
    command.upgrade(config, "head")
    world.catalog.setup()
    app.publish(world.shop, app.Step(key="new writer", n=1))

    command.downgrade(config, "add_dostavka")

    assert world.tables() == before
    released(world, "finish")
    assert world.effects(world.catalog) == BUT_THE_DEAD_KEY | {"new writer": [1]}


def test_an_interrupted_upgrade_of_mysql_can_be_run_again(deploy, fresh_tables):
    """MySQL commits each statement of an upgrade. Every try here gets one further, and the last is `setup`."""
    world = deploy("mysql")
    *changes, _new_version = migrations.statements(world.shop.database.dialect, 1, 2)
    for done in range(1, len(changes) + 1):
        world.shop.database.connection().run(lambda sql, done=done: sql.script(*changes[:done]))

    world.shop.setup()

    assert world.tables() == fresh_tables("mysql")
    world.run_two_hours_later()
    world.expect_everything()
