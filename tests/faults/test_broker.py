"""Brokers of the tests' own, with limits, alarms, crashes and TLS."""

import os
import subprocess
import sys
import threading

import pika
import pytest

from dostavka import Retry, operations
from dostavka.errors import MessageTooLarge
from dostavka.store import inbox
from tests import servers
from tests.faults.checks import blamed, drained, problems
from tests.faults.processes import ROOT
from tests.transports.test_own_broker import KINDS, memory_alarm
from tests.waiting import until
from tests.world import Other, Step, record, steps

LIMIT = 100_000


@pytest.fixture(scope="module", params=KINDS)
def server(request):
    with request.param({"max_message_size": LIMIT}, tls=True) as server:
        yield server


@pytest.fixture
def world(server, new_world):
    return new_world(server.url)


def test_an_oversized_message_is_refused_or_set_aside_and_the_rest_arrive(world):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(catalog, shop)
    with pytest.raises(MessageTooLarge):
        world.publish(shop, Step(key="huge", n=0, note="x" * shop.max_size))

    good, expected = steps(keys=100, each=1)
    large, *_ = world.publish(shop, Step(key="large", n=0, note="x" * LIMIT), *good, Step(key="large", n=1))

    world.expect(catalog, expected)
    world.wait_dead(shop, table="outbox")
    [letter] = operations.dead_letters(shop, operations.ALL)
    assert (letter.id, letter.subscription) == (large, None)
    assert "is larger than" in letter.error
    operations.discard(shop, operations.ALL)
    world.expect(catalog, expected | {"large": [1]})


def test_a_memory_alarm_stops_no_commit_and_no_shutdown_and_loses_nothing(server, world, app):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    world.start(catalog)
    relay = app(world, "shop").run()
    events, expected = steps(keys=5, each=10)
    world.publish(shop, *events)
    world.expect(catalog, expected)

    with memory_alarm(server):
        until(shop.broker.alarm)
        events, expected = steps(keys=5, each=10, start=10)
        for event in events:
            world.publish(shop, event)
        until(lambda: "blocked: low on memory" in str(operations.status(shop).processes))
        relay.stop()
        runtime = world.start(shop)
        until(lambda: "blocked: low on memory" in problems(runtime))
        assert (runtime.health().live, runtime.health().ready) == (True, False)

    world.expect(catalog, expected)
    until(lambda: runtime.health().ready)


def test_a_subscriber_drains_its_queue_under_a_memory_alarm(server, world, caplog):
    shop, catalog = world.service("shop"), world.subscriber(broker=f"{server.url}?prefetch=5")
    catalog.setup()
    world.start(shop)
    events, expected = steps(keys=5, each=10)
    world.publish(shop, *events)
    drained(world, shop, "outbox")

    with memory_alarm(server):
        until(shop.broker.alarm)
        with catalog.start("handlers") as runtime:
            until(lambda: "checkpoint of catalog: blocked" in caplog.text)
            world.expect(catalog, expected)
            assert runtime.health().ready
        assert "catalog housekeeping" not in [thread.name for thread in threading.enumerate()]


def test_a_retry_may_wait_longer_than_the_brokers_consumer_timeout(server, world, channel):
    def configure(timeout, tick):
        server.ctl("eval", f"application:set_env([{{rabbit, [{{consumer_timeout, {timeout}}}, {tick}]}}]).")

    configure(2000, "{channel_tick_interval, 200}")
    world.cleanup.callback(configure, 1_800_000, "{channel_tick_interval, 60000}")
    proxy = world.cleanup.enter_context(servers.Proxy.to(server.url))
    shop, catalog = world.service("shop"), world.service("catalog", broker=proxy.through(server.url))

    @world.on(catalog, Step, retry=Retry(delay=3600))
    def handle(event, ctx, work):
        assert ctx.attempt > 1
        record(event, ctx, work)

    world.start(catalog, only="handlers")
    world.start(shop)
    world.publish(shop, Step(key="a", n=0))
    until(lambda: blamed(world, catalog))
    connections = proxy.connections

    # A client that does keep a later delivery shows that the timeout is real, and has passed.
    holder = channel.connection.channel()
    queue = holder.queue_declare("", exclusive=True).method.queue
    holder.basic_publish("", queue, b"held")
    holder.basic_consume(queue, lambda *_: None)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="timed out"):
        holder.start_consuming()
    world.query(catalog, "UPDATE dostavka_inbox SET due_at = 0")

    world.expect(catalog, {"a": [0]})
    assert proxy.connections == connections


def test_a_consumer_that_restarts_25_times_loses_nothing(world, monkeypatch):
    shop, catalog, taken = world.service("shop"), world.subscriber(), []
    catalog.setup()
    world.start(shop)
    events, expected = steps(keys=3, each=3)
    world.publish(shop, *events)
    drained(world, shop, "outbox")

    def fail_to_store(*_):
        taken.append(True)
        raise OSError("ending with its deliveries unacknowledged")

    with monkeypatch.context() as patch:
        patch.setattr(inbox, "receive", fail_to_store)
        for _ in range(25):
            taken.clear()
            with catalog.start("handlers"):
                until(lambda: taken, message="the broker has nothing left to deliver")
    world.start(catalog)

    world.expect(catalog, expected)


def test_a_topic_permission_sets_aside_only_the_messages_that_it_refuses(server, world):
    server.ctl("add_user", "narrow", "secret")
    server.ctl("set_permissions", "narrow", ".*", ".*", ".*")
    server.ctl("set_topic_permissions", "narrow", world.namespace, "^test.step$", ".*")
    shop = world.service("shop", broker=f"amqp://narrow:secret@127.0.0.1:{server.port}")
    catalog = world.subscriber("catalog", Step, Other)
    world.start(catalog, shop)

    events, expected = steps(keys=5, each=4)
    world.publish(shop, Other(key="x", n=0), *events, Other(key="y", n=0))

    world.expect(catalog, expected, timeout=15)
    world.wait_dead(shop, 2, table="outbox")
    assert all("access to topic 'test.other'" in letter.error for letter in operations.dead_letters(shop))


def test_messages_travel_over_tls(server, new_world):
    world = new_world(f"{server.tls_url}?cacertfile={server.ca_file}")
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(catalog, shop)
    stranger = world.service("stranger", broker=None)
    stranger.setup()
    distrustful = world.cleanup.enter_context(world.service("stranger", broker=server.tls_url).start())

    events, expected = steps(keys=5, each=5)
    world.publish(shop, *events)

    world.expect(catalog, expected)
    until(lambda: "certificate was rejected" in problems(distrustful))
    assert servers.PASSWORD not in problems(distrustful)


def test_a_broker_that_crashes_amid_traffic_loses_and_reorders_nothing(server, world):
    shop, catalog = world.service("shop"), world.subscriber()
    runtimes = [world.start(catalog), world.start(shop)]
    server.save_queues()
    world.publish(shop, *steps(keys=2, each=300)[0])
    until(lambda: world.effects(catalog))

    server.crash()
    events, expected = steps(keys=2, each=20, start=300)
    world.publish(shop, *events)
    until(lambda: not any(runtime.health().ready for runtime in runtimes))
    server.start()

    world.expect(catalog, expected, timeout=90)
    until(lambda: all(runtime.health().ready for runtime in runtimes))
    assert not blamed(world, catalog)
    assert not operations.status(catalog).subscriptions[0].gap_advice


@pytest.mark.chaos
@pytest.mark.timeout(900)
def test_the_loss_of_the_queues_leader_loses_and_reorders_nothing(new_world):
    with servers.RabbitCluster() as cluster:
        world = new_world(cluster.urls)
        with world.cleanup:
            shop, catalog = world.service("shop"), world.subscriber()
            world.start(catalog, shop)
            leader = cluster.leader_of(catalog.full_name)
            assert leader is cluster.nodes[0]  # to which every connection goes, too
            events, expected = steps(keys=5, each=600)
            world.publish(shop, *events)
            until(lambda: world.effects(catalog))

            leader.crash()

            assert world.count(shop, "outbox")
            world.expect(catalog, expected, timeout=120)
            assert not operations.status(catalog).subscriptions[0].gap_advice


@pytest.mark.chaos
@pytest.mark.timeout(1800)
def test_the_conformance_suite_passes_on_rabbitmq_4():
    with servers.RabbitMQ4() as server:
        command = [sys.executable, "-m", "pytest", "-q", "tests/conformance", "-m", "", "-k", "rabbitmq"]
        environment = os.environ | {"DOSTAVKA_TEST_RABBITMQ": server.url}
        assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0
