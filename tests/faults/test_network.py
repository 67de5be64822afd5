"""Connections to the broker that lie, and a database that goes away."""

import threading
import time

import pytest

from dostavka import Retry
from dostavka.store import inbox
from dostavka.transports.rabbitmq import RabbitMQ
from tests import servers
from tests.faults.checks import blamed, drained, problems
from tests.waiting import until
from tests.world import Step, record, steps


def test_swallowed_confirms_lead_to_a_resend_with_the_same_id_and_one_effect(world, proxy, channel):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.broker = RabbitMQ([proxy.through(world.broker)], world.namespace, confirm_timeout=1)
    runtime = world.start(catalog, shop)
    copies = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(copies, world.namespace, "#")
    until(lambda: runtime.relay.publisher)

    proxy.swallow_replies()
    [message_id] = world.publish(shop, Step(key="a", n=0))
    until(lambda: "no confirm" in problems(runtime))
    assert world.count(shop, "outbox") == 1
    proxy.heal()
    world.publish(shop, Step(key="a", n=1))

    world.expect(catalog, {"a": [0, 1]})
    assert [channel.basic_get(copies)[1].message_id for _ in range(2)] == [message_id] * 2


def test_consumption_resumes_after_a_silent_connection_and_a_refused_reconnect(world, proxy):
    shop = world.service("shop")
    catalog = world.subscriber(broker=f"{proxy.through(world.broker)}?heartbeat=1")
    runtime = world.start(catalog, only="handlers")
    world.start(shop)
    world.publish(shop, Step(key="a", n=0))
    world.expect(catalog, {"a": [0]})

    proxy.silence()
    proxy.refuse()
    world.publish(shop, Step(key="a", n=1))
    # The process has other connections to the broker, and one of those may be refused first.
    until(lambda: proxy.refused and "intake of catalog" in problems(runtime))
    assert (runtime.health().live, runtime.health().ready) == (True, False)
    proxy.heal()

    world.expect(catalog, {"a": [0, 1]})
    until(lambda: runtime.health().ready)


def test_a_process_is_not_ready_until_it_has_subscribed(world, proxy):
    catalog = world.subscriber(broker=f"{proxy.through(world.broker)}?connection_timeout=1000")
    catalog.setup()
    proxy.silence()

    runtime = world.cleanup.enter_context(catalog.start("handlers"))

    assert not runtime.health().ready
    proxy.heal()
    until(lambda: runtime.health().ready)


@pytest.fixture
def own_postgres():
    with servers.Postgres() as server:
        yield server


@pytest.mark.parametrize("seconds", [1, pytest.param(60, marks=pytest.mark.chaos)])
def test_a_database_outage_ends_by_itself_and_spends_no_attempt(own_postgres, rabbitmq, new_world, seconds):
    world = new_world(rabbitmq, databases=lambda _: servers.create_database(own_postgres.url))
    shop, entered, crashed = world.service("shop"), threading.Event(), threading.Event()
    world.cleanup.callback(crashed.set)

    def handle(event, ctx, work):
        if event.n == 5:
            entered.set()
            work.wait(crashed)
        record(event, ctx, work)

    instances = [world.service("catalog"), world.service("catalog")]
    for instance in instances:
        world.on(instance, Step, retry=Retry(attempts=1))(handle)
    runtimes = [world.start(service) for service in (*instances, shop)]
    events, expected = steps(keys=10, each=20)
    world.publish(shop, *events)
    until(entered.is_set)

    own_postgres.crash()
    crashed.set()
    until(lambda: not any(runtime.health().ready for runtime in runtimes))
    time.sleep(seconds)  # the length of the outage is the fault
    assert all(runtime.health().live for runtime in runtimes)
    own_postgres.start()

    world.expect(instances[0], expected, timeout=60)
    assert not blamed(world, instances[0])
    until(lambda: all(runtime.health().ready for runtime in runtimes))


def test_a_connection_that_ends_under_a_handler_spends_no_attempt(world):
    shop, catalog, runs = world.service("shop"), world.service("catalog"), []

    @world.on(catalog, Step, retry=Retry(attempts=1))
    def handle(event, ctx, work):
        runs.append(ctx.attempt)
        record(event, ctx, work)
        if len(runs) < 3:
            work.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    world.start(catalog, shop)
    world.publish(shop, Step(key="a", n=0))

    world.expect(catalog, {"a": [0]})
    assert runs == [1, 1, 1]


@pytest.fixture
def database_proxy(postgres):
    with servers.Proxy.to(postgres) as proxy:
        yield proxy


def test_a_commit_whose_answer_is_lost_takes_effect_once(database_proxy, world, monkeypatch):
    shop = world.service("shop")
    catalog = world.subscriber(database=database_proxy.through(world.url("catalog")))
    finish, unanswered = inbox.finish, []

    def lose_the_answer(sql, *arguments):
        monkeypatch.setattr(inbox, "finish", finish)
        last_statements = finish(sql, *arguments)
        send = sql.send

        def deaf_at_commit(*statements):
            database_proxy.swallow_replies()
            unanswered.extend(statements)
            sql.send = send
            return send(*statements)

        sql.send = deaf_at_commit
        return last_statements

    monkeypatch.setattr(inbox, "finish", lose_the_answer)
    world.start(catalog, shop)
    world.publish(shop, Step(key="a", n=0))
    world.expect(catalog, {"a": [0]})
    assert "COMMIT" in unanswered

    database_proxy.cut()
    database_proxy.heal()
    world.publish(shop, Step(key="a", n=1))

    world.expect(catalog, {"a": [0, 1]})
    assert not blamed(world, catalog)


def test_a_silent_database_does_not_count_against_a_handlers_time_limit(database_proxy, world):
    shop, silenced = world.service("shop"), threading.Event()
    catalog = world.service("catalog", database=database_proxy.through(world.url("catalog")))

    @world.on(catalog, Step, retry=Retry(attempts=1), timeout=3)
    def handle(event, ctx, work):
        if not silenced.is_set():
            database_proxy.silence()
            silenced.set()
        record(event, ctx, work)

    runtime = world.start(shop, catalog)
    world.publish(shop, Step(key="a", n=0))
    until(lambda: any(job.is_given_up for job in list(runtime.engine.executor.running)))
    database_proxy.heal()

    until(lambda: world.effects(catalog) or blamed(world, catalog))
    assert not blamed(world, catalog)
    drained(world, catalog)
    assert world.effects(catalog) == {"a": [0]}
