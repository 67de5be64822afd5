"""The recipes for Sentry, structlog, dishka and django-tenants, run as the manual shows them."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sentry_sdk.envelope import Envelope

from tests.docs import Page
from tests.with_django.stack import alias_settings

BILLING = """
import sys, sentry_sdk, structlog
from sqlalchemy import text
from app import OrderPlaced, Sessions, service
import reporting, logs, injection
from dostavka import Retry, RetryAfter, operations

asked_to_wait = []

@service.on(OrderPlaced)
def charge(event, ctx):
    structlog.get_logger().info("charging", order=event.order_id)
    structlog.contextvars.bind_contextvars(leaked=True)
    if event.order_id == 1:
        sentry_sdk.set_user({"id": "first customer"})
    if event.order_id == 2 and ctx.attempt == 1:
        card = "4242" + "-secret"
        raise ValueError("declined")
    if event.order_id == 3 and not asked_to_wait:
        asked_to_wait.append(True)
        raise RetryAfter(0.01)

service.setup()
with Sessions.begin() as session:
    session.execute(text("CREATE TABLE invoices (id INTEGER)"))
    ids = service.publish_many(session, [OrderPlaced(order_id=n) for n in (1, 2, 3)])
with service.start():
    for message_id in ids:
        operations.settled(message_id, service, timeout=60)
with Sessions() as session:
    structlog.get_logger().info("done", ids=ids, invoices=sorted(session.scalars(text("SELECT id FROM invoices"))))
sentry_sdk.flush(30)
"""


@pytest.fixture
def sentry():
    """A stand-in for Sentry on loopback, with the `dsn` to reach it and the `events` that it has been sent."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            server.events += filter(None, [Envelope.deserialize(body).get_event()])
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.dsn, server.events = f"http://key@127.0.0.1:{server.server_port}/1", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_sentry_structlog_and_dishka_together(tmp_path, sentry):
    page = Page("how-to/libraries.md", tmp_path, SENTRY_DSN=sentry.dsn, no_proxy="127.0.0.1")
    page.write("billing.py", BILLING)

    *lines, done = map(json.loads, page.run("python", "billing.py").stdout.splitlines())

    # The injected session was the handler's, so the failed attempts' invoices were undone.
    assert done["invoices"] == [1, 2, 3]

    assert sorted(line["order"] for line in lines) == [1, 2, 2, 3, 3]
    assert all(line["message_id"] == done["ids"][line["order"] - 1] for line in lines)
    assert not any("leaked" in line for line in lines)

    [event] = sentry.events
    [exception] = event["exception"]["values"]
    assert (exception["type"], exception["value"]) == ("ValueError", "declined")
    assert exception["stacktrace"]["frames"][-1]["function"] == "charge"
    assert event["tags"]["message.id"] == done["ids"][1]
    assert "user" not in event
    assert "4242-secret" not in json.dumps(event)


TENANTS_PROJECT = {
    "customers/__init__.py": "",
    "customers/models.py": """
from django_tenants.models import DomainMixin, TenantMixin

class Customer(TenantMixin):
    pass

class Domain(DomainMixin):
    pass
""",
    "billing/__init__.py": "",
    "billing/models.py": """
from django.db import models

class Entry(models.Model):
    text = models.TextField()
""",
    "billing/handlers.py": """
from django.db import transaction
from billing.models import Entry
from dostavka import Event, Retry
from dostavka.django import service

class Ordered(Event, type="ordered"):
    by: str

class Billed(Event, type="billed"):
    by: str

@service.on(Ordered, retry=Retry(delay=0.01))
def bill(event, ctx):
    Entry.objects.create(text=f"{event.by} ordered")
    if ctx.attempt == 1:
        raise ConnectionError
    transaction.on_commit(lambda: Entry.objects.create(text=f"{event.by} was mailed"))
    ctx.publish(Billed(by=event.by))

@service.on(Billed)
def book(event, ctx):
    Entry.objects.create(text=f"{event.by} was billed")
""",
    "shop.py": """
import collections, json, django
django.setup()
from django.core.management import call_command
from django.db import connection, transaction
from django_tenants.utils import tenant_context
from billing.handlers import Ordered
from billing.models import Entry
from customers.models import Customer
from dostavka import operations
from dostavka.django import service

call_command("makemigrations", "customers", "billing", verbosity=0)
call_command("migrate_schemas", verbosity=0)
customers = [Customer(schema_name=name) for name in ("acme", "globex")]
for customer in customers:
    customer.save(verbosity=0)
service.setup()
ids, found = [], {}
for customer in customers * 5:
    with tenant_context(customer), transaction.atomic():
        ids.append(service.publish(connection, Ordered(by=customer.schema_name)))
with service.start():
    for message_id in ids:
        operations.settled(message_id, service, timeout=60)
for customer in customers:
    with tenant_context(customer):
        found[customer.schema_name] = collections.Counter(Entry.objects.values_list("text", flat=True))
print(json.dumps(found))
""",
}


@pytest.mark.parametrize("limits_set_calls", [False, pytest.param(True, marks=pytest.mark.chaos)])
def test_django_tenants(tmp_path, new_database, limits_set_calls):
    page = Page("how-to/django-tenants.md", tmp_path, DJANGO_SETTINGS_MODULE="settings")
    database = alias_settings(new_database("postgresql")) | {"ENGINE": "django_tenants.postgresql_backend"}
    more = f"DATABASES = {{'default': {database!r}}}\nTENANT_LIMIT_SET_CALLS = {limits_set_calls}\n"
    for file, code in (TENANTS_PROJECT | {"settings.py": page.files["settings.py"] + more}).items():
        page.write(file, code)

    found = json.loads(page.run("python", "shop.py").stdout.splitlines()[-1])

    assert found == {
        name: {f"{name} {what}": 5 for what in ("ordered", "was mailed", "was billed")}
        for name in ("acme", "globex")
    }
