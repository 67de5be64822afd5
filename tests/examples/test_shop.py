"""examples/shop on PostgreSQL and RabbitMQ, as an ordinary user, with twenty tenants' requests interleaved."""

import asyncio
from collections import Counter

import httpx
import pytest
from sqlalchemy import make_url, text

from dostavka import operations
from examples.shop import api, checkout, services
from examples.shop.prepare import prepare
from tests.manual.test_tenants import database  # noqa: F401
from tests.processors.support import idle_until
from tests.waiting import until

TENANTS = [f"tenant-{number}" for number in range(20)]
KINDS = ["paid", "expired", "sold out", "no such product", "paid", "expired", "paid"]
"""What becomes of the orders, in turn. Seven and twenty have no common factor, so each tenant has each kind."""
WANTED = {
    "paid": ("tea", 1),
    "expired": ("tea", 2),
    "sold out": ("teapot", 4),
    "no such product": ("coffee", 1),
}
HISTORIES = {
    "paid": ["accepted", "awaiting payment", "paid"],
    "expired": ["accepted", "awaiting payment", "expired"],
    "sold out": ["accepted", "sold out"],
}
MOVEMENTS = {"paid": [-1], "expired": [-2, 2]}


@pytest.fixture
def admin(database, rabbitmq, namespace, monkeypatch):  # noqa: F811
    """A superuser's connection, which sees every tenant's rows."""
    connection, url = database
    connection.execute(text("RESET ROLE"))
    url = make_url(url).set(drivername="postgresql+asyncpg").render_as_string(hide_password=False)
    for name, value in {"DATABASE_URL": url, "BROKER_URL": rabbitmq, "DEMO_NAMESPACE": namespace}.items():
        monkeypatch.setenv(name, value)
    asyncio.run(prepare(TENANTS))
    return connection


async def customer(client, numbers, orders):
    for number in numbers:
        tenant, kind = TENANTS[number % len(TENANTS)], KINDS[number % len(KINDS)]
        own, anothers = {"x-tenant": tenant}, {"x-tenant": TENANTS[(number + 1) % len(TENANTS)]}
        sku, count = WANTED[kind]
        response = await client.post(
            "/orders", json={"customer": tenant, "sku": sku, "count": count}, headers=own
        )
        if kind == "no such product":
            assert (response.status_code, response.json()) == (409, {"detail": kind})
            continue
        assert response.status_code == 201, response.text
        order_id = response.json()["id"]
        orders[order_id] = tenant, kind
        if kind == "paid":
            assert (await client.post(f"/orders/{order_id}/payment", headers=own)).status_code == 202
        elif kind == "sold out":
            assert (await client.post(f"/orders/{order_id}/payment", headers=anothers)).status_code == 404


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("count", "least_messages"), [(42, 180), pytest.param(2275, 10_000, marks=pytest.mark.chaos)]
)
def test_no_row_is_under_the_wrong_tenant(admin, count, least_messages):
    app, warehouse, orders = api.create_app(), services.warehouse(), {}
    shop = app.state.shop

    def value(statement):
        return admin.scalar(text(statement))

    def let_the_unpaid_expire():
        kinds = Counter(kind for _, kind in orders.values())
        ended = "SELECT count(*) FROM order_statuses WHERE status IN ('paid', 'sold out', 'awaiting payment')"
        until(lambda: value(ended) == len(orders) + kinds["paid"], 200)
        released = "SELECT count(*) FROM stock_movements WHERE change > 0"
        time_to_pay = checkout.TIME_TO_PAY.total_seconds()
        idle_until(shop, time_to_pay + 10, lambda: value(released) > 0)
        until(lambda: value(released) == kinds["expired"], 200)

    async def run():
        transport, numbers = httpx.ASGITransport(app), iter(range(count))
        async with shop.running(), httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
            await asyncio.gather(*(customer(client, numbers, orders) for _ in range(20)))
            await asyncio.to_thread(let_the_unpaid_expire)
            order_id, (tenant, kind) = next(iter(orders.items()))
            assert (await client.get(f"/orders/{order_id}", headers={"x-tenant": tenant})).json()[
                "status"
            ] == kind
        await app.state.sessions.kw["bind"].dispose()

    with warehouse.start():
        asyncio.run(run())

    def by_order(table, column):
        """The tenant and the value of each of an order's rows."""
        found = {}
        for order_id, *row in admin.execute(
            text(f"SELECT order_id, tenant, {column} FROM {table} ORDER BY id")
        ):
            found.setdefault(str(order_id), []).append(tuple(row))
        return found

    def expected(values):
        return {
            order_id: [(tenant, value) for value in values[kind]]
            for order_id, (tenant, kind) in orders.items()
            if kind in values
        }

    stored = admin.execute(text("SELECT CAST(id AS text), tenant, customer FROM orders"))
    assert set(stored) == {(order_id, tenant, tenant) for order_id, (tenant, _) in orders.items()}
    assert by_order("order_statuses", "status") == expected(HISTORIES)
    assert by_order("stock_movements", "change") == expected(MOVEMENTS)
    sold = Counter(tenant for tenant, kind in orders.values() if kind == "paid")
    assert set(admin.execute(text("SELECT tenant, sku, count FROM stock"))) == {
        row for tenant in TENANTS for row in ((tenant, "tea", 10_000 - sold[tenant]), (tenant, "teapot", 3))
    }
    assert operations.dead_letters(shop) == operations.dead_letters(warehouse) == []
    assert value("SELECT count(*) FROM dostavka_states") == 0
    messages = value(
        "SELECT count(DISTINCT id) FROM dostavka_receipts WHERE type NOT LIKE 'dostavka.processor.%'"
    )
    print(f"\n{messages} messages of {len(TENANTS)} tenants")
    assert messages >= least_messages


def test_it_refuses_a_user_who_ignores_the_policies(new_database, monkeypatch):
    url = make_url(new_database("postgresql")).set(drivername="postgresql+asyncpg")
    monkeypatch.setenv("DATABASE_URL", url.render_as_string(hide_password=False))
    with pytest.raises(SystemExit, match="ignores row-level security"):
        asyncio.run(prepare(["acme"]))
