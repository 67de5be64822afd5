"""The page's files, run on PostgreSQL by an ordinary user, with the tenants' messages interleaved."""

import re
import secrets
import subprocess
import sys

import pytest
from sqlalchemy import create_engine, make_url, text

from tests.manual.reader import Reader, page
from tests.waiting import until

TENANTS = ["acme", "globex", "initech"]
ORDERS = [(tenant, f"{tenant}/{number}") for number in range(40) for tenant in TENANTS]

# Publishes as a web request would, and now and then with no tenant.
PROGRAM = f"""
from contextvars import copy_context
from sqlalchemy import text
from billing import OrderPlaced, Session, current_tenant, service

@service.on_batch(OrderPlaced, subscription="batches")
def invoice_again(events, ctx):
    insert = text("INSERT INTO invoices (order_ref, total) VALUES (:order_ref, :total)")
    ctx.session.execute(insert, [event.model_dump() for event in events])

def request(tenant, order_ref):
    if order_ref.endswith("/20"):
        with Session.begin() as session:
            service.publish(session, OrderPlaced(order_ref=f"nobody/{{tenant}}", total=1))
    current_tenant.set(tenant)
    with Session.begin() as session:
        service.publish(session, OrderPlaced(order_ref=order_ref, total=1))

service.setup()
for order in {ORDERS}:
    copy_context().run(request, *order)
service.run()
"""


@pytest.fixture
def database(new_database):
    """A superuser's connection, and the URL of an ordinary user who may create tables."""
    url, user = make_url(new_database("postgresql")), f"user_{secrets.token_hex(6)}"
    engine = create_engine(url, isolation_level="AUTOCOMMIT")
    with engine.connect() as admin:
        admin.execute(text(f"CREATE ROLE {user} LOGIN PASSWORD 'test'"))
        admin.execute(text(f"GRANT CREATE ON DATABASE {url.database} TO {user}"))
        admin.execute(text(f"GRANT CREATE ON SCHEMA public TO {user}"))
        admin.execute(text(f"SET ROLE {user}"))
        yield admin, url.set(username=user, password="test").render_as_string(hide_password=False)
        admin.execute(text(f"RESET ROLE; DROP OWNED BY {user}; DROP ROLE {user}"))
    engine.dispose()


@pytest.mark.parametrize("kept_apart_by", ["policy", "schema"])
def test_every_row_is_its_own_tenants_and_a_message_with_none_is_rejected(tmp_path, database, kept_apart_by):
    admin, url = database
    how_to = page("how-to/tenants.md", {})
    if kept_apart_by == "policy":
        how_to = how_to.partition("## With a schema")[0]
        admin.execute(text(re.search(r"```sql\n(.*?)```", how_to, re.DOTALL)[1]))
        invoices = "SELECT tenant, order_ref FROM invoices"
    else:
        for tenant in TENANTS:
            admin.execute(text(f"CREATE SCHEMA tenant_{tenant}"))
            admin.execute(text(f"CREATE TABLE tenant_{tenant}.invoices (order_ref text, total integer)"))
        invoices = " UNION ALL ".join(
            f"SELECT '{one}', order_ref FROM tenant_{one}.invoices" for one in TENANTS
        )
    admin.execute(text("RESET ROLE"))
    reader = Reader(tmp_path, sys.executable, DATABASE_URL=url)
    reader.follow(how_to)

    def rows():
        return sorted(map(tuple, admin.execute(text(invoices))))

    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=reader.environment, stderr=output
        ) as service,
    ):
        try:
            until(lambda: len(rows()) >= 2 * len(ORDERS), message=log.read_text)
            until(
                lambda: log.read_text().count("is a dead letter") == 2 * len(TENANTS), message=log.read_text
            )
        finally:
            service.terminate()
    assert rows() == sorted(2 * ORDERS)
