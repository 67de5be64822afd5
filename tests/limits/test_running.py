"""Limits in a running service, on real servers."""

import threading
import time

import pytest

from dostavka import Limit, RetryAfter, operations
from dostavka.store import fills, inbox, limits, throttled
from dostavka.store.records import State
from tests.limits.support import Call, calls, in_order, most_within, store_calls
from tests.stacks import ASYNC
from tests.waiting import until
from tests.world import record

HOURLY = Limit(rate=1, every=3600, per="tenant")


def rows(world, service, table):
    return world.query(service, f"SELECT count(*) FROM dostavka_{table}")[0][0]


def test_places_rates_and_retry_after_work_on_every_stack(every_world):
    world, carrier = every_world, every_world.service("carrier")
    go, running, most, attempts = threading.Event(), set(), [], []

    @world.on(carrier, Call, limit=Limit(rate=200, running=2, per="tenant"))
    def handle(call, ctx, work):
        if call.tenant == "acme":
            running.add(ctx.id)
            most.append(len(running))
            work.wait(go)
            running.remove(ctx.id)
        record(call, ctx, work)
        if (call.key, call.n) == ("acme3", 0):
            attempts.append(ctx.attempt)
            if len(attempts) == 1:
                raise RetryAfter(0.1, pause_limit=True)

    # Django on SQLite has one connection, which a handler holds from its start.
    places = 1 if world.stack.name.startswith("django") and world.stack.dialect == "sqlite" else 2
    world.cleanup.callback(go.set)
    world.start(carrier)
    world.publish(carrier, *calls(12, 2))
    until(lambda: len(running) == places)
    if places == 2:
        until(lambda: world.count(carrier, "inbox", State.THROTTLED) >= 8)
    go.set()

    world.expect(carrier, in_order(12, 2))
    assert max(most) == places
    assert attempts == [1, 1]
    until(lambda: rows(world, carrier, "holds") == rows(world, carrier, "throttled") == 0)


@pytest.mark.parametrize(("keys", "each"), [(1300, 2), pytest.param(1, 2600, marks=pytest.mark.chaos)])
def test_a_throttled_tenant_holds_up_neither_intake_nor_workers(new_world, rabbitmq, keys, each):
    world = new_world("postgresql", rabbitmq)
    shop, carrier = world.service("shop"), world.service("carrier", backlog=50, concurrency=1, connections=1)
    world.on(carrier, Call, limit=HOURLY)(record)
    carrier.subscription(stalled_after=1)
    runtime = world.start(shop, carrier)
    # More than the broker sends unacknowledged, so the last arrives only if intake goes on.
    world.publish(shop, *calls(keys, each), *calls(1, tenant="small"))

    # The relay sends one key's messages one confirm at a time, which is slow.
    world.expect(carrier, {"acme0": [0], "small0": [0]}, timeout=120)
    until(lambda: world.count(carrier, "inbox") == 2599, 120)
    until(lambda: world.count(carrier, "inbox", State.READY) == 0)
    until(lambda: operations.status(carrier).subscriptions[0].idle > 1.1)
    (found,) = operations.status(carrier).subscriptions
    assert (found.throttled, found.retrying, found.held_keys, found.stalled_for) == (2599, 0, 0, None)
    assert runtime.health().ready
    assert [one for one in operations.doctor(carrier) if one.level != "ok"] == []
    assert world.query(carrier, "SELECT max(attempts) FROM dostavka_inbox") == [(0,)]


@pytest.mark.parametrize("dialect", ["postgresql", pytest.param("mysql", marks=pytest.mark.chaos), "sqlite"])
@pytest.mark.parametrize("new_limit", [None, Limit(rate=5000, per="tenant")], ids=["removed", "raised"])
def test_stored_messages_go_on_in_order_when_a_deploy_changes_the_limit(new_world, dialect, new_limit):
    world = new_world(dialect)
    old, new = world.service("carrier"), world.service("carrier")
    world.on(old, Call, limit=HOURLY)(record)
    world.on(new, Call, limit=new_limit)(record)
    runtime = world.start(old)
    world.publish(old, *calls(10, 3))
    until(lambda: world.count(old, "inbox", State.THROTTLED) == 10)
    runtime.stop()

    world.start(new)
    world.expect(new, in_order(10, 3))
    assert rows(world, new, "throttled") == 0


def test_history_that_is_put_ahead_of_a_throttled_message_runs_first(world):
    old, new = world.service("carrier"), world.service("carrier")

    @world.on(old, Call, limit=Limit(name="api"))
    def refuse(call, ctx, work):
        raise RetryAfter(3600, pause_limit=True)

    world.on(new, Call, limit=Limit(name="api"))(record)
    runtime = world.start(old)
    world.publish(old, Call(key="a", n=1))
    until(lambda: operations.retry_now(old, operations.ALL) and world.count(old, "inbox", State.THROTTLED))
    runtime.stop()

    store_calls(new, ["a"])
    connection = new.database.connection()
    (history_at,) = world.query(new, "SELECT max(received_at) FROM dostavka_inbox")[0]
    world.query(new, "UPDATE dostavka_inbox SET received_at = :at WHERE state <> 0", at=history_at + 1)
    connection.run(fills.put_live_last, new.full_name, history_at + 0.5, [])
    operations.resume(new)
    world.start(new)
    world.expect(new, {"a": [0, 1]})
    until(lambda: rows(world, new, "throttled") == rows(world, new, "holds") == 0)


@pytest.mark.chaos
def test_throttled_messages_go_on_in_order_after_every_connection_is_lost(world):
    carrier = world.service("carrier")
    world.on(carrier, Call, limit=Limit(rate=60, running=2))(record)
    world.start(carrier)
    world.publish(carrier, *calls(30, 3))
    until(lambda: world.effects(carrier) and world.count(carrier, "inbox", State.THROTTLED))

    ours = "pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'dostavka:%'"
    assert world.query(carrier, f"SELECT pg_terminate_backend(pid) FROM {ours}")
    world.expect(carrier, in_order(30, 3))


def test_a_restart_forgets_neither_the_last_start_nor_a_place(world):
    services = [world.service("carrier") for _ in range(2)]
    for service in services:
        world.on(service, Call, limit=Limit(rate=1, every=3600, running=1))(record)
    runtime = world.start(services[0])
    world.publish(services[0], Call(key="a"))
    world.expect(services[0], {"a": [0]})
    runtime.stop()
    assert rows(world, services[0], "places") == 0

    world.start(services[1])
    world.publish(services[1], Call(key="b"))
    until(lambda: world.count(services[1], "inbox", State.THROTTLED) == 1)
    assert world.effects(services[1]) == {"a": [0]}


def test_a_limit_that_does_not_bind_stores_nothing_and_makes_few_reservations(world, monkeypatch):
    carrier, reservations, lock = world.service("carrier"), [], limits.lock
    monkeypatch.setattr(limits, "lock", lambda *arguments: reservations.append(1) or lock(*arguments))
    stored, put = [], throttled.put
    monkeypatch.setattr(throttled, "put", lambda *arguments: stored.append(1) or put(*arguments))
    carrier.on(Call, limit=Limit(rate=1_000_000, running=1000, per="tenant"))(lambda call, ctx: None)
    carrier.setup()
    store_calls(carrier, [f"k{number}" for number in range(1500)])
    world.start(carrier)

    until(lambda: world.count(carrier, "inbox") == 0)
    assert 1 <= len(reservations) <= 15
    assert not stored


def test_subscriptions_that_share_a_limit_take_turns(new_world):
    # Tasks start for one subscription after the other, so the first could take every start.
    world, started = new_world(ASYNC[0]), []
    carrier, limit = world.service("carrier"), Limit(rate=100, running=1, name="carrier")
    for name in ("first", "second"):
        world.on(carrier, Call, limit=limit, subscription=name)(
            lambda call, ctx, work: started.append((ctx.subscription_name, time.monotonic()))
        )
    world.start(carrier)
    for call in calls(30):
        world.publish(carrier, call)

    until(lambda: len(started) == 60)
    assert {name for name, _ in started[:30]} == {"first", "second"}
    assert most_within(0.5, [at for _, at in started]) <= 60


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_a_tenant_is_stored_only_as_a_digest_and_only_while_it_matters(new_world, dialect):
    world = new_world(dialect)
    carrier = world.service("carrier")
    world.on(carrier, Call, limit=Limit(rate=1, every=3600, running=1, per="tenant"))(record)
    runtime = world.start(carrier)
    world.publish(carrier, *(Call(key=key, tenant="ann@example.com") for key in "ab"))
    until(lambda: rows(world, carrier, "throttled") == 1 and world.effects(carrier))
    for table in ("limits", "places", "throttled"):
        assert "ann@" not in str(stored := world.query(carrier, f"SELECT * FROM dostavka_{table}"))
        assert stored
    runtime.stop()

    connection = carrier.database.connection()
    connection.run(limits.trim, carrier.full_name)
    assert rows(world, carrier, "limits") == 1
    carrier.database.dialect.advance(3601)
    connection.run(limits.trim, carrier.full_name)
    assert rows(world, carrier, "limits") == 0


@pytest.mark.chaos
@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
@pytest.mark.parametrize("different_keys", [1, 100_000])
def test_another_tenant_waits_under_a_second_behind_100_000_messages(new_world, dialect, different_keys):
    world, handled = new_world(dialect), {}
    carrier = world.service("carrier")
    carrier.on(Call, limit=Limit(rate=50, per="tenant"))(
        lambda call, ctx: handled.setdefault(call.tenant, time.monotonic())
    )
    carrier.setup()
    store_calls(carrier, [f"k{number % different_keys}" for number in range(100_000)])
    world.start(carrier)
    began = time.monotonic()

    def wait_of_another_tenant():
        tenant, published_at = f"small{len(handled)}", time.monotonic()
        world.publish(carrier, Call(key=tenant, tenant=tenant))
        return until(lambda: handled.get(tenant)) - published_at

    # From the first moment, while the backlog is being set aside, and for a whole round of chores after it.
    meanwhile, afterwards = [wait_of_another_tenant()], []
    while carrier.database.connection().run(inbox.runnable, carrier.full_name, 1000) == 1000:
        meanwhile.append(wait_of_another_tenant())
    set_aside_at = time.monotonic()
    while time.monotonic() < set_aside_at + 6:
        afterwards.append(wait_of_another_tenant())

    print(
        f"set aside in {set_aside_at - began:.1f} s; waits of {max(meanwhile):.2f} and {max(afterwards):.2f} s"
    )
    assert world.count(carrier, "inbox") > 97_000
    assert max(meanwhile + afterwards) < 1
