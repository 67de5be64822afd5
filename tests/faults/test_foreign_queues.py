"""Another system's queues, whose limits we do not set."""

import pytest

from dostavka import operations
from dostavka.intake import feed
from dostavka.store import inbox
from tests.faults.checks import problems
from tests.faults.test_queues import event
from tests.waiting import until


def their_queue(world, channel, count, size=0, **arguments):
    queue = f"{world.namespace}.theirs"
    channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "quorum"} | arguments)
    send(channel, queue, range(count), size)
    return queue


def send(channel, queue, numbers, size=0):
    for n in numbers:
        channel.basic_publish("", queue, event(id=str(n), data={"key": "a", "n": n, "note": "x" * size}))


def reader(world, queue, **options):
    catalog = world.subscriber(**options)
    catalog.subscription(queue=queue)
    catalog.setup()
    return catalog


@pytest.mark.parametrize("keeps_connection", [30, 0])
def test_a_store_that_fails_does_not_use_up_the_delivery_limit(world, channel, monkeypatch, keeps_connection):
    monkeypatch.setattr(feed, "KEEP_UNSTORED", keeps_connection, raising=False)
    catalog = reader(world, their_queue(world, channel, 30, **{"x-delivery-limit": 1}))
    failures, receive = [], inbox.receive

    def fail_at_first(sql, *arguments):
        if len(failures) < 8:
            failures.append(True)
            sql.run("SELECT 1 / 0")
        return receive(sql, *arguments)

    monkeypatch.setattr(inbox, "receive", fail_at_first)
    world.start(catalog)

    world.expect(catalog, {"a": list(range(30))}, timeout=15)


def test_a_full_inbox_holds_no_delivery_that_it_has_not_stored(world, channel, proxy):
    queue = their_queue(world, channel, 60, size=500_000, **{"x-delivery-limit": 0})
    catalog = reader(world, queue, backlog=1, broker=proxy.through(world.broker))
    operations.pause(catalog)
    world.start(catalog)

    # More than a consumer buffers. Left unread, the broker would drop the connection and delete them.
    until(lambda: world.count(catalog, "inbox") == 60, 15)
    proxy.cut()
    operations.resume(catalog)

    world.expect(catalog, {"a": list(range(60))})


def test_the_next_reader_waits_until_the_broker_has_dropped_a_frozen_one(world, channel):
    queue = their_queue(world, channel, 5)
    catalog = reader(world, queue)
    # Like a frozen reader, it has deliveries in hand, its connection is open, and its lease has lapsed.
    frozen = catalog.broker.consumer(catalog.handled[0].queue)
    world.cleanup.callback(frozen.close)
    until(lambda: not catalog.broker.inspect(queue).messages)

    runtime = world.start(catalog)
    until(lambda: problems(runtime) or catalog.broker.inspect(queue).consumers == 2)
    send(channel, queue, range(5, 15))
    until(lambda: problems(runtime) or world.effects(catalog))
    frozen.close()

    world.expect(catalog, {"a": list(range(15))}, timeout=15)
    until(lambda: runtime.health().ready)
