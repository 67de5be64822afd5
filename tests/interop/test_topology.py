"""Exchanges and queues that belong to another system."""

import json

import pytest

from dostavka import Envelope, Event, operations
from dostavka.errors import TopologyError
from dostavka.store.records import State
from tests.waiting import until
from tests.world import record

ERP = Envelope(source="erp", id="id")


def stock(**keywords):
    class Stock(Event, type="stock", key="key", envelope=ERP, **keywords):
        key: str
        n: int

    return Stock


def change(n, key="a"):
    return {"id": f"{key}{n}", "key": key, "n": n}


@pytest.mark.parametrize(
    ("kind", "binding", "key"),
    [("topic", "stock.*", "stock.eu"), ("direct", "stock", "stock"), ("fanout", "", "anything")],
)
def test_subscribing_to_an_existing_exchange(world, peer, kind, binding, key):
    exchange = peer.exchange("erp", kind)
    theirs = peer.queue("theirs", exchange, binding)
    catalog = world.subscriber("catalog", stock(exchange=exchange, routing_key=binding))
    world.start(catalog)
    for n in (0, 0, 1):
        peer.send(exchange, key, change(n))
    world.expect(catalog, {"a": [0, 1]})
    assert json.loads(peer.receive(theirs).body) == change(0)


def test_a_missing_exchange_or_queue_is_named_and_never_created(world):
    missing = f"{world.namespace}-missing"
    binding, reading = (
        world.subscriber("catalog", stock(exchange=missing)),
        world.subscriber("audit", stock()),
    )
    reading.subscription(queue=missing)
    for service in (binding, reading, binding, reading):
        with pytest.raises(TopologyError, match=f"{missing}.* does not exist"):
            service.setup()


@pytest.mark.parametrize(
    "arguments", [{"x-max-length": 999}, {"x-queue-type": "quorum"}], ids=["classic", "quorum"]
)
def test_an_existing_queue_is_read_as_it_is(world, peer, arguments):
    exchange = peer.exchange("erp")
    queue = peer.queue("stock", exchange, "theirs", **arguments)
    peer.send(exchange, "theirs", change(0))
    catalog = world.subscriber("catalog", stock(exchange=exchange))
    catalog.subscription(queue=queue)
    world.start(catalog)
    peer.send(exchange, "stock", change(1, "not bound"))
    peer.send(world.namespace, "stock", change(2, "not bound"))
    peer.send(exchange, "theirs", change(3))
    world.expect(catalog, {"a": [0, 3]})
    assert catalog.broker.inspect(f"{world.namespace}.catalog") is None


def test_two_processes_on_an_existing_queue_keep_the_order_and_hand_over(world, peer):
    queue = peer.queue("stock")
    runtimes = []
    for _ in range(2):
        catalog = world.service("catalog")
        catalog.subscription(queue=queue)
        world.on(catalog, stock())(record)
        runtimes.append(world.start(catalog))
        until(lambda: peer.consumers(queue))
    for n in range(300):
        peer.send("", queue, change(n))
    assert peer.consumers(queue) == 1
    runtimes[0].stop()
    peer.send("", queue, change(300))
    world.expect(catalog, {"a": list(range(301))})


def test_publishing_waits_for_their_exchange_and_writes_their_shape(world, peer):
    contract, shop = stock(exchange=f"{world.namespace}-erp", routing_key="stock.eu"), world.service("shop")
    world.start(shop)
    ids = world.publish(shop, contract(key="a", n=0), contract(key="a", n=1))
    until(lambda: world.count(shop, "outbox", State.UNROUTED) == 2)
    queue = peer.queue("theirs", peer.exchange("erp"), "stock.eu")
    for n, id in enumerate(ids):
        message = peer.receive(queue)
        assert json.loads(message.body) == {"id": id, "key": "a", "n": n}
        assert (message.message_id, message.content_type, message.delivery_mode) == (
            id,
            "application/json",
            2,
        )


def test_publishing_straight_to_their_queue(world, peer):
    queue, shop = peer.queue("orders"), world.service("shop")
    world.start(shop)
    [id] = world.publish(shop, stock(exchange="", routing_key=queue)(key="a", n=7))
    assert json.loads(peer.receive(queue).body) == {"id": id, "key": "a", "n": 7}


def test_a_resend_reaches_a_subscription_that_is_bound_by_a_pattern(world, peer):
    exchange, shop = peer.exchange("erp"), world.service("shop")
    peer.queue("theirs", exchange)
    world.start(shop)
    for n, key in enumerate(["price.eu", "stock.eu"]):
        world.publish(shop, stock(exchange=exchange, routing_key=key)(key="a", n=n))
    until(lambda: world.count(shop, "outbox") == 0)
    catalog = world.subscriber("catalog", stock(exchange=exchange, routing_key="stock.*"))
    world.start(catalog)
    operations.resend(shop, "catalog", first_fill=True)
    world.expect(catalog, {"a": [1]})
