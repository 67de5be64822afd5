"""Many subscriptions behind one intake."""

import threading

from dostavka import operations
from dostavka.store import inbox
from dostavka.transports.rabbitmq import RabbitMQ
from tests.faults.checks import problems
from tests.waiting import until
from tests.world import Step, record, steps


def subscribed(world, names, **options):
    service = world.service("catalog", **options)
    for name in names:
        world.on(service, Step, subscription=name)(record)
    return service


def test_subscriptions_share_one_declaration_one_intake_and_one_io_thread(world, proxy):
    names = [f"s{number}" for number in range(6)]
    shop, catalog = world.service("shop"), subscribed(world, names, broker=proxy.through(world.broker))
    catalog.setup()
    assert proxy.connections == 1
    shop.setup()
    world.publish(shop, Step(key="a", n=0))
    with shop.start():
        until(lambda: world.count(shop, "outbox") == 0)
    before = set(threading.enumerate())

    with catalog.start("handlers"):
        for name in names:
            world.expect(catalog, {"a": [0]}, name)
        started = [thread.name for thread in set(threading.enumerate()) - before]

    assert sorted(name for name in started if "amqp" in name or "intake" in name) == [
        "catalog intake",
        "dostavka-amqp",
    ]
    assert proxy.connections == 2 + len(names)
    until(lambda: "dostavka-amqp" not in [thread.name for thread in set(threading.enumerate()) - before])


def test_subscriptions_that_are_full_failing_or_waiting_for_a_node_stall_no_other(world, proxy, monkeypatch):
    hanging = [f"hanging{number}" for number in range(5)]
    shop, catalog = world.service("shop"), subscribed(world, [*hanging, "full", "failing", "well"], backlog=5)
    catalog.setup()
    operations.pause(catalog, "full")
    proxy.silence()
    dead_node = RabbitMQ([proxy.through(world.broker) + "?connection_timeout=60000"], world.namespace)
    consume, receive = catalog.broker.consumer, inbox.receive

    def consume_somewhere(queue, wake):
        return (dead_node.consumer if "hanging" in queue.name else consume)(queue, wake)

    def receive_most(sql, subscription, arrivals):
        if subscription.endswith("failing"):
            sql.run("SELECT 1 / 0")
        return receive(sql, subscription, arrivals)

    monkeypatch.setattr(catalog.broker, "consumer", consume_somewhere)
    monkeypatch.setattr(inbox, "receive", receive_most)
    runtime = world.start(shop, catalog)

    for start in (0, 10):
        events, expected = steps(keys=2, each=10, start=start)
        world.publish(shop, *events)
        world.expect(catalog, expected, "well")
    assert list(runtime.health().problems) == ["catalog intake of failing"]
    assert "division by zero" in problems(runtime)

    monkeypatch.setattr(inbox, "receive", receive)
    proxy.heal()
    operations.resume(catalog, "full")
    for name in (*hanging, "full", "failing"):
        world.expect(catalog, expected, name)
    until(lambda: runtime.health().ready)
