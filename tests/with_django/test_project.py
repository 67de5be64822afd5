"""The manual's project, through `manage.py`."""

import json

import pytest
from sqlalchemy import NullPool, create_engine, inspect

from tests.docs import Page
from tests.waiting import until
from tests.with_django.stack import alias_settings

MANAGE = """
import sys
from django.core.management import execute_from_command_line
execute_from_command_line(sys.argv)
"""

ROUTED = """
import pymysql
pymysql.install_as_MySQLdb()
DATABASES["money"] = {settings!r} | {{"TEST": {{"DEPENDENCIES": []}}}}
DOSTAVKA["DATABASE"] = "money"

class Router:
    def db_for_write(self, model, **hints):
        return "money"

    db_for_read = db_for_write

    def allow_migrate(self, db, app_label, **hints):
        return (db, app_label) == ("money", "billing")

DATABASE_ROUTERS = [Router()]
"""

IN_A_TEST_CASE = """
import io, json
from django.core.management import CommandError, call_command
from django.db import transaction
from billing.models import Invoice
from billing.orders import place
from contracts import InvoiceIssued, OrderPlaced
from dostavka.testing import Harness

def waiting():
    return service.database.connection().run(lambda sql: sql.column("SELECT type FROM {outbox} ORDER BY seq"))

class Project(TestCase):
    databases = "__all__"

    def test_the_library_sees_the_tests_transaction(self):
        with self.captureOnCommitCallbacks(using=service.database.alias) as callbacks:
            place(1)
            Invoice(order_id=1).issue()
        self.assertEqual((waiting(), callbacks), (["order.placed", "invoice.issued"], []))

    def test_handlers_run_in_it(self):
        called = []

        def announce(event, ctx):
            transaction.on_commit(lambda: called.append(event.order_id), service.database.alias)
            assert ctx.step("look up", lambda key: event.order_id) == 1

        service.on(OrderPlaced)(announce)
        with Harness(service) as harness:
            place(1)
            place(2)
            harness.drain(raising=False)
            self.assertEqual(harness.published(InvoiceIssued), [InvoiceIssued(order_id=1)])
            results = service.database.connection().run(lambda sql: sql.column("SELECT result FROM {steps}"))
            self.assertEqual(sorted(results), ["1", "2"])  # also that of the attempt which was rolled back
        self.assertEqual(([one.order_id for one in Invoice.objects.all()], called), ([1], [1]))
        Publishing.test_it_needs_a_block(self)

    def test_commands(self):
        call_command("dostavka", "dead", "list", "--json", stdout=(out := io.StringIO()))
        self.assertEqual(json.loads(out.getvalue()), [])
        with self.assertRaisesMessage(CommandError, "No such command"):
            call_command("dostavka", "nonsense")
"""


@pytest.fixture
def page(tmp_path):
    page = Page("django.md", tmp_path, DJANGO_SETTINGS_MODULE="settings")
    page.env.pop("BROKER_URL", None)
    page.write("manage.py", MANAGE)
    page.write("billing/__init__.py", "")
    page.write("billing/tests.py", page.files["billing/tests.py"] + IN_A_TEST_CASE)
    return page


def manage(page, *arguments, status=0):
    return page.run("python", "manage.py", *arguments, status=status)


def tables(url):
    return set(inspect(create_engine(url, poolclass=NullPool)).get_table_names())


def test_the_page_runs(page, tmp_path):
    assert "`manage.py dostavka setup`" in manage(page, "dostavka", "run", status=1).stderr
    manage(page, "makemigrations", "billing")
    manage(page, "migrate")
    assert "up to date" in manage(page, "dostavka", "setup", "--settings", "settings").stdout
    placed = manage(page, "shell", "-v0", "-c", "from billing.orders import place; print(place(7))").stdout

    engine = create_engine(f"sqlite:///{tmp_path}/billing.db", poolclass=NullPool)
    with page.start("python", "manage.py", "dostavka", "run") as worker, engine.connect() as connection:
        query = "SELECT order_id FROM billing_invoice, dostavka_outbox WHERE type = 'invoice.issued'"
        assert until(lambda: connection.exec_driver_sql(query).all(), 90) == [(7,)]
    assert worker.returncode == 0
    assert "order.placed" in manage(page, "dostavka", "trace", placed.strip()).stdout
    assert json.loads(page.run("dostavka", "dead", "list", "dostavka.django:service", "--json").stdout) == []
    assert "Ran 4 tests" in manage(page, "test").stderr


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
def test_the_service_keeps_to_its_alias_under_a_router_and_the_test_runner(
    page, tmp_path, new_database, dialect
):
    url = new_database(dialect)
    page.write("settings.py", page.files["settings.py"] + ROUTED.format(settings=alias_settings(url)))

    assert "Ran 4 tests" in manage(page, "test", "--noinput").stderr
    manage(page, "migrate")
    assert (tables(url), tables(f"sqlite:///{tmp_path}/billing.db")) == (set(), {"django_migrations"})
    assert "dostavka_outbox" in manage(page, "sqlmigrate", "dostavka", "0001", "--database", "money").stdout
    manage(page, "migrate", "--database", "money")
    assert "dostavka_outbox" in tables(url)


def test_the_tables_are_there_with_migrations_turned_off(page):
    page.write("pytest.ini", "[pytest]\npython_files = tests.py")
    plugin = ["-p", "pytest_django.plugin"]
    page.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert "4 passed" in page.run("python", "-m", "pytest", *plugin, "--no-migrations").stdout


def test_a_misspelt_setting_is_named(page):
    page.write("settings.py", page.files["settings.py"] + 'DOSTAVKA["BORKER"] = None')
    assert "no setting 'BORKER'; did you mean 'BROKER'?" in manage(page, "check", status=1).stderr
