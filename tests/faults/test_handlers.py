"""Handlers that collide, dawdle or fail at the last moment."""

import threading
import time
from collections import Counter

import pytest
from sqlalchemy import text
from sqlalchemy.event import listen
from sqlalchemy.exc import IntegrityError, OperationalError

from dostavka import Reject, Retry, operations
from tests.faults.checks import blamed, drained, nudge, start_on_backlog
from tests.waiting import until
from tests.world import QUICKLY, Step, record, steps


def test_of_two_workers_that_run_one_message_only_one_commits(world):
    shop, entered, release = world.service("shop"), [], threading.Event()
    instances = [world.service("catalog"), world.service("catalog")]
    world.cleanup.callback(release.set)

    def handle(event, ctx, work):
        record(event, ctx, work)
        entered.append(ctx.service)
        work.wait(release)

    for instance in instances:
        world.on(instance, Step)(handle)
    runtimes = [world.start(instance) for instance in instances]
    world.start(shop)
    world.publish(shop, Step(key="a", n=0))
    until(lambda: entered)

    # As if the first had been given up for dead.
    [other] = [runtime for runtime in runtimes if runtime.service is not entered[0]]
    take_over = "UPDATE dostavka_leases SET process = :other, wanted_by = NULL"
    until(lambda: world.query(instances[0], take_over, other=other.presence.id) and len(set(entered)) == 2)
    release.set()
    for runtime in runtimes:
        runtime.stop()

    assert world.effects(instances[0]) == {"a": [0]}
    assert world.count(instances[0], "inbox") == 0
    assert not blamed(world, instances[0])


@pytest.mark.parametrize(("heartbeat", "seconds"), [(1, 4), pytest.param(2, 15, marks=pytest.mark.chaos)])
def test_a_handler_may_outlast_the_brokers_heartbeat(world, proxy, heartbeat, seconds):
    shop, runs, release = world.service("shop"), Counter(), threading.Event()
    catalog = world.service("catalog", broker=f"{proxy.through(world.broker)}?heartbeat={heartbeat}")
    world.cleanup.callback(release.set)

    @world.on(catalog, Step)
    def handle(event, ctx, work):
        runs[event.key, event.n] += 1
        if (event.key, event.n) == ("slow", 0):
            work.wait(release)
        record(event, ctx, work)

    world.start(catalog, only="handlers")
    world.start(shop)
    world.publish(shop, *[Step(key="slow", n=n) for n in range(100)])
    until(lambda: runs)
    connections, end = proxy.connections, time.monotonic() + seconds
    events, expected = steps(keys=5, each=5)
    world.publish(shop, *events)
    world.expect(catalog, expected)
    time.sleep(max(0, end - time.monotonic()))  # the length of the handler is the fault
    release.set()

    world.expect(catalog, expected | {"slow": list(range(100))})
    assert set(runs.values()) == {1}
    assert proxy.connections == connections


def test_a_deferred_constraint_blames_only_the_message_that_broke_it(world):
    catalog, runs = world.service("catalog"), Counter()
    world.query(
        catalog, "CREATE TABLE parts (id int PRIMARY KEY, parent int REFERENCES parts INITIALLY DEFERRED)"
    )

    @world.on(catalog, Step, retry=QUICKLY)
    def handle(event, ctx, work):
        runs[event.key, event.n] += 1
        record(event, ctx, work)
        if (event.key, event.n) == ("k2", 1):
            work.execute("INSERT INTO parts VALUES (1, 404)")

    events, expected = steps(keys=5, each=3)
    start_on_backlog(world, catalog, events)

    world.wait_dead(catalog)
    world.expect(catalog, expected | {"k2": [0]})
    assert [message for message, count in runs.items() if count > 1] == [("k2", 1)]
    assert blamed(world, catalog) == ["k2"] * QUICKLY.attempts
    [(error,)] = world.query(catalog, "SELECT error FROM dostavka_inbox WHERE state = 2")
    assert "foreign key" in error


def test_handlers_that_deadlock_both_finish_and_spend_no_attempt(world):
    catalog, deadlocks = world.service("catalog"), []
    world.query(catalog, "CREATE TABLE stock AS SELECT id, 0 AS sold FROM generate_series(0, 1) id")
    holding = {"catalog": threading.Event(), "audit": threading.Event()}

    def handle(event, ctx, work):
        name = ctx.subscription.name
        first = int(name == "audit")
        try:
            work.execute("UPDATE stock SET sold = sold + 1 WHERE id = :id", id=first)
            holding[name].set()
            for other in holding.values():
                work.wait(other)
            work.execute("UPDATE stock SET sold = sold + 1 WHERE id = :id", id=1 - first)
        except OperationalError as error:
            deadlocks.append(error.orig.sqlstate)
            raise
        record(event, ctx, work)

    for name in holding:
        world.on(catalog, Step, subscription=name, retry=Retry(attempts=1))(handle)
    start_on_backlog(world, catalog, [Step(key="a", n=0)])

    for name in holding:
        world.expect(catalog, {"a": [0]}, name)
    assert set(deadlocks) == {"40P01"}
    assert world.query(catalog, "SELECT sold FROM stock") == [(2,), (2,)]
    assert not blamed(world, catalog)


def test_replaying_a_dead_letter_twice_runs_only_its_subscriber_and_only_once(world, app):
    catalog, runs = world.service("catalog"), Counter()

    def handle(event, ctx, work):
        runs[ctx.subscription.name] += 1
        record(event, ctx, work)
        if (ctx.subscription.name, runs["catalog"]) == ("catalog", 1):
            raise Reject("not today")

    for name in ("catalog", "audit"):
        world.on(catalog, Step, subscription=name)(handle)
    shop = world.service("shop")
    runtime = world.start(shop, catalog)
    [message_id] = world.publish(shop, Step(key="a", n=0))
    world.wait_dead(catalog)

    assert app(world, "catalog").command("dead replay", message_id).returncode == 0
    assert "Replayed 1" not in app(world, "catalog").command("dead replay", message_id).output

    drained(world, catalog)
    runtime.stop()
    assert runs == {"catalog": 2, "audit": 1}
    assert world.effects(catalog) == world.effects(catalog, "audit") == {"a": [0]}


def test_the_default_retries_span_a_quarter_of_an_hour(world):
    catalog, pauses = world.service("catalog"), []
    world.on(catalog, Step)(lambda event, ctx, work: 1 / 0)
    runtime = start_on_backlog(world, catalog, [Step(key="a", n=0)])
    waits = "SELECT attempts, due_at - failed_at FROM dostavka_inbox WHERE state = 1"

    def skip_a_pause():
        for attempts, pause in world.query(catalog, waits):
            pauses.append((attempts, pause))
            world.query(catalog, "UPDATE dostavka_inbox SET due_at = 0 WHERE attempts = :n", n=attempts)
            nudge(runtime)
        return world.query(catalog, "SELECT 1 FROM dostavka_inbox WHERE state = 2")

    until(skip_a_pause, 60)

    assert sum(dict(reversed(pauses)).values()) >= 15 * 60
    assert len(blamed(world, catalog)) == Retry().attempts


def test_results_of_a_handlers_statements_stay_their_own(local):
    catalog, seen = local.service("catalog"), []
    insert = (
        "INSERT INTO effects (subscription, effect_key, n) VALUES ('catalog', 'a', 1), ('catalog', 'a', 2)"
    )

    @catalog.on(Step)
    def handle(event, ctx):
        statements = [insert, "SELECT n FROM effects ORDER BY n", "UPDATE effects SET n = 3 WHERE n = 2"]
        two, rows, one = [ctx.session.execute(text(statement)) for statement in statements]
        count = ctx.session.scalar(text("SELECT count(*) FROM effects"))
        seen.append((two.rowcount, one.rowcount, count, rows.first().n))

    start_on_backlog(local, catalog, [Step(key="a", n=0)])

    assert until(lambda: seen) == [(2, 1, 2, 1)]


def test_commits_that_fail_in_a_backlog_need_no_second_connection(world):
    catalog = world.service("catalog", connections=1)
    world.query(
        catalog, "CREATE TABLE parts (id int PRIMARY KEY, parent int REFERENCES parts INITIALLY DEFERRED)"
    )

    @world.on(catalog, Step, retry=Retry(attempts=9, on={IntegrityError: Retry(attempts=1)}))
    def handle(event, ctx, work):
        record(event, ctx, work)
        if event.key.endswith("5"):
            work.execute("INSERT INTO parts VALUES (1, 404)")

    events, expected = steps(keys=100, each=1)
    start_on_backlog(world, catalog, events)

    world.wait_dead(catalog, 10)
    world.expect(catalog, {key: numbers for key, numbers in expected.items() if not key.endswith("5")})
    assert len(blamed(world, catalog)) == 10


def test_a_commit_listener_that_the_last_flush_adds_hears_of_a_real_commit(world):
    catalog, seen = world.service("catalog"), []

    @world.on(catalog, Step)
    def handle(message, ctx, work):
        def look(session):
            seen.append(operations.has_handled(catalog, ctx.id))
            raise RuntimeError("this must not cancel the other hook")

        record(message, ctx, work)
        listen(ctx.session, "before_commit", lambda session: listen(session, "after_commit", look))
        if message.key == "k9":
            ctx.on_commit(lambda: seen.append("hook"))

    start_on_backlog(world, catalog, steps(keys=10, each=1)[0])

    until(lambda: len(seen) == 11, message=lambda: seen)
    assert Counter(seen) == {True: 10, "hook": 1}


def test_each_handler_of_a_message_has_its_own_idempotency_key_and_the_first_keeps_its_old_one(new_world):
    world = new_world(None, "sqlite")
    catalog, keys = world.service("catalog", namespace="shop"), {}
    catalog.on(Step)(lambda step, ctx: keys.update(first=ctx.idempotency_key))
    catalog.on(Step)(lambda step, ctx: keys.update(second=ctx.idempotency_key))
    world.start(catalog)

    with world.transaction(catalog) as work:
        work.publish(Step(key="a", n=0), id="m-1")

    until(lambda: len(keys) == 2)
    assert keys["first"] == "ee59b502-8444-57e0-8383-3b5b464c88ac"  # as release 0.1.0 gave it
    assert keys["second"] != keys["first"]
