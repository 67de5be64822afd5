"""PgBouncer in transaction mode, with the engine that a user would make by default."""

import threading

import pytest

from tests import servers
from tests.faults.checks import blamed
from tests.world import QUICKLY, Other, Step, record, steps

pytestmark = pytest.mark.chaos


@pytest.fixture
def pooler(postgres):
    with servers.PgBouncer(postgres) as pooler:
        yield pooler


@pytest.mark.parametrize("transport", ["rabbitmq", "database"])
def test_everything_works_through_a_transaction_pooler(pooler, rabbitmq, new_world, new_database, transport):
    world = new_world(rabbitmq if transport == "rabbitmq" else None)
    shop, catalog, twin = (
        world.service(name, database=pooler.through(world.url(name)))
        for name in ("shop", "catalog", "catalog")
    )
    release = threading.Event()
    world.cleanup.callback(release.set)

    def handle(event, ctx, work):
        record(event, ctx, work)
        if (event.n, ctx.attempt) == (3, 1) and event.key in ("k0", "k1"):
            assert event.key == "k1"
            work.wait(release)

    for service in (catalog, twin):
        world.on(service, Step, Other, retry=QUICKLY, timeout=3)(handle)
    world.start(catalog, twin, shop)
    for event in steps(keys=5, each=10)[0]:
        with world.transaction(shop) as work:
            work.publish(event)
    for start in range(10, 30, 2):
        events, expected = steps(keys=5, each=2, start=start)
        world.publish(shop, *events)

    world.expect(catalog, expected, timeout=60)
    assert sorted(blamed(world, catalog)) == ["k0", "k1"]


class Padded(Other, type="test.padded"):
    note: str


def test_a_handlers_messages_travel_with_its_commit_through_a_transaction_pooler(pooler, new_world):
    world = new_world(None)
    catalog = world.service("catalog", database=pooler.through(world.url("catalog")))

    @world.on(catalog, Step)
    def pass_on(event, ctx, work):
        # The large ones do not fit into the socket's buffer.
        ctx.publish(Padded(key=event.key, n=event.n, note="x" * 900_000 if event.n == 5 else ""))

    world.on(catalog, Padded)(record)
    world.start(catalog)
    events, expected = steps(keys=5, each=20)
    world.publish(catalog, *events)

    world.expect(catalog, expected, timeout=60)
