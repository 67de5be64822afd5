"""Many subscriptions behind one intake, and messages that it cannot store."""

import threading

import pytest

from dostavka import operations
from dostavka.store import inbox
from dostavka.transports.rabbitmq import RabbitMQ
from tests import servers
from tests.faults.checks import problems
from tests.faults.test_queues import event
from tests.servers.databases import admin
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
    assert proxy.connections == 3 + len(names)  # beside the consumers: setup, start and the checkpoints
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


def between_good_ones(world, channel, catalog, bad):
    """Queue a bad message twice among good ones, see those handled, and return the dead letters."""
    good = [event(id=str(n), data={"key": "a", "n": n}) for n in range(3)]
    for body in (good[0], bad, good[1], bad, good[2]):
        channel.basic_publish(world.namespace, "test.step", body)
    runtime = world.start(catalog)
    world.expect(catalog, {"a": [0, 1, 2]}, timeout=15)
    until(lambda: runtime.health().ready)
    return operations.dead_letter_details(catalog, operations.ALL)


def test_a_key_outside_the_databases_encoding_is_set_aside(postgres, rabbitmq, new_world, namespace, channel):
    with admin(postgres) as connection:
        connection.exec_driver_sql(
            f"CREATE DATABASE {namespace} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"
        )
        url = connection.engine.url.set(database=namespace).render_as_string(hide_password=False)
    world = new_world(rabbitmq, databases=lambda _: url)
    world.cleanup.callback(servers.drop_database, url)
    catalog, bad = world.subscriber(), event(id="bad", partitionkey="ключ", data={"key": "ключ", "n": 0})
    catalog.setup()

    [letter] = between_good_ones(world, channel, catalog, bad)

    assert (letter.id, letter.reason, letter.body) == ("bad", "unstorable", bad)


def test_a_message_that_a_constraint_refuses_is_set_aside(world, channel):
    catalog, bad = world.subscriber(), event(id="bad")
    catalog.setup()
    world.query(catalog, "ALTER TABLE dostavka_receipts ADD CONSTRAINT picky CHECK (id <> 'bad')")

    [letter] = between_good_ones(world, channel, catalog, bad)

    assert letter.body == bad
    assert "'bad'" in letter.error and "picky" in letter.error


@pytest.mark.parametrize(("mebibytes", "parts"), [(9, 1), pytest.param(20, 21, marks=pytest.mark.chaos)])
def test_a_message_too_large_for_a_packet_is_kept_whole(rabbitmq, new_world, channel, mebibytes, parts):
    world = new_world(rabbitmq, "mysql")
    catalog, bad = world.subscriber(), event(id="bad", data={"key": "b", "note": "x" * (mebibytes << 20)})
    catalog.setup()

    letters = between_good_ones(world, channel, catalog, bad)

    assert len(letters) == parts
    assert b"".join(letter.body for letter in letters) == bad
