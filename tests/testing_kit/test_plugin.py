"""The installed plugin, on the manual's own files."""

import re
import sys

from tests.docs import Page

PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"


def test_the_manual_passes_and_hostile_mode_finds_a_key_that_changes(tmp_path):
    page = Page("testing.md", tmp_path)
    assert "3 passed" in page.run(*PYTEST).stdout

    page.write("app.py", page.files["app.py"].replace("ctx.idempotency_key", "os.urandom(8)"))
    output = page.run(*PYTEST, "--dostavka-hostile", "--dostavka-seed=77", status=1).stdout
    assert "1 failed, 2 passed" in output
    assert re.search("FAILED .*charged_once", output)
    assert "--dostavka-seed=77" in output


def test_a_run_without_the_fixture_imports_nothing_of_the_package(tmp_path):
    page = Page("testing.md", tmp_path)
    check = "assert 'dostavka_pytest' in sys.modules and not {'dostavka', 'sqlalchemy'} & set(sys.modules)"
    page.write("test_other.py", f"import sys\ndef test(): {check}\n")
    assert "1 passed" in page.run(*PYTEST, "test_other.py").stdout


DJANGO_TESTS = """
from django.db import connection, transaction
from django.test import TestCase
from dostavka import Event, Service
from dostavka.testing import Harness

service = Service("shop", database=connection, broker="amqp://127.0.0.1:1")

class Named(Event, type="named"):
    name: str

@service.on(Named)
def create(event, ctx):
    Group.objects.create(name=event.name)

class Test(TestCase):
    def setUp(self):
        self.harness = self.enterContext(Harness(service, hostile=True))

    def test_one(self):
        with transaction.atomic():
            service.publish(connection, Named(name="a"))
        self.harness.drain()
        self.assertEqual(([group.name for group in Group.objects.all()], len(self.harness.published())), (["a"], 1))

    test_two = test_one
"""


def test_djangos_own_runner_with_its_database_in_memory(tmp_path):
    page = Page("testing.md", tmp_path)
    page.write(
        "settings.py",
        "INSTALLED_APPS = ['django.contrib.contenttypes', 'django.contrib.auth']\n"
        "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': 'unused.db'}}\n",
    )
    page.write("check.py", "from django.contrib.auth.models import Group" + DJANGO_TESTS)
    assert (
        "Ran 2 tests"
        in page.run(sys.executable, "-m", "django", "test", "check", "--settings=settings").stderr
    )
