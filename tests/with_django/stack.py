"""Django as a stack of the conformance suite. Each database is an alias, added while the test runs."""

import contextlib
import importlib.util
import itertools
import os
import re
import sys

from sqlalchemy import make_url

_aliases = itertools.count()


def configure():
    """Set Django up once for the process. The project's own settings and app are tested in subprocesses."""
    import django
    import pymysql
    from django.conf import settings

    if not settings.configured:
        if importlib.util.find_spec("MySQLdb") is None:  # with mysqlclient installed, the tests use that
            pymysql.install_as_MySQLdb()
        if os.environ.get("DOSTAVKA_TEST_DJANGO_PSYCOPG2"):
            choose_psycopg2()
        settings.configure(
            DEBUG=True, LOGGING_CONFIG=None, DATABASES={"default": {}}, INSTALLED_APPS=["tests.with_django"]
        )
        django.setup()


def choose_psycopg2():
    """Django takes psycopg 3 if it can be imported, once for the whole process."""
    import psycopg

    sys.modules["psycopg"] = None
    try:
        backend = importlib.import_module("django.db.backends.postgresql.base")
    finally:
        sys.modules["psycopg"] = psycopg
    assert backend.Database.__name__ == "psycopg2"


def alias_settings(url):
    url = make_url(url)
    vendor = url.get_backend_name()
    return {
        "ENGINE": f"django.db.backends.{'sqlite3' if vendor == 'sqlite' else vendor}",
        "NAME": url.database,
        "USER": url.username or "",
        "PASSWORD": url.password or "",
        "HOST": url.host or "",
        "PORT": url.port or "",
        "OPTIONS": {"timeout": 30, "transaction_mode": "IMMEDIATE"} if vendor == "sqlite" else {},
    }


class DjangoWork:
    """As `tests.stacks.Work`."""

    def __init__(self, service):
        from django.db import connections

        self.service = service
        self.alias = service.database.alias
        self.session = connections[self.alias]

    def execute(self, statement, **values):
        with self.session.cursor() as cursor:
            cursor.execute(re.sub(r":(\w+)", r"%(\1)s", statement), values or None)

    def call(self, method, *arguments, **options):
        return getattr(self.service, method)(self.session, *arguments, **options)

    def publish(self, event, **options):
        return self.call("publish", event, **options)

    def savepoint(self):
        from django.db import transaction

        return transaction.atomic(self.alias)

    def wait(self, event):
        event.wait(60)


class Django:
    def __init__(self, dialect):
        self.dialect = dialect
        self.name = f"django_{dialect}"

    @contextlib.contextmanager
    def database(self, url):
        configure()
        from django.db import connections

        alias = f"db{next(_aliases)}"
        complete = connections.configure_settings({"default": alias_settings(url)})["default"]
        # A new dict, since running workers walk the old one.
        connections.settings = connections.settings | {alias: complete}
        yield connections[alias]
        connections[alias].close()

    @contextlib.contextmanager
    def transaction(self, service):
        work = DjangoWork(service)
        try:
            with work.savepoint():
                yield work
        finally:
            if work.session.errors_occurred:
                work.session.close()  # as the end of a request would

    def handler(self, function):
        return lambda message, ctx: function(message, ctx, DjangoWork(ctx.service))


DJANGO = [Django("postgresql"), Django("mysql"), Django("sqlite")]
