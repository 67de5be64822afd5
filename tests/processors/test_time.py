"""Idle time counts only while nothing is stuck on the way, and workers' order changes no window."""

import threading

import pytest

from dostavka import Reject, Retry
from dostavka.processors import Tumbling, clock, key_state
from dostavka.store import processors, registry
from tests.processors.support import (
    attach,
    expect,
    idle_seconds,
    idle_until,
    pass_time,
    reading,
    readings,
    results,
    settle,
    spans,
    time_out,
    watch,
    watching,
)
from tests.waiting import until

ANSWERED = [["a", "closed", 120, 1]]


def opened(world, **options):
    """A watcher with one timer, and a producer that is set up and not running."""
    service, producer = world.service("watcher"), world.service("producer")
    attach(world, service, watching(), **options)
    runtime = world.start(service)
    with world.start(producer):
        world.publish(producer, reading("a", 0, "open"))
        settle(world, service, 1)
    return service, producer, runtime


def test_an_old_events_timer_waits_for_its_whole_time_and_fires_once(world):
    service, _, _ = opened(world)
    pass_time(world, service, 400)
    assert idle_seconds(world, service) >= 400 and results(world, service) == []
    pass_time(world, service, 300)
    expect(world, service, [["a", "limit", 600, 1]])
    assert world.query(service, "SELECT pending, due FROM dostavka_states") == [(None, None)]


def test_time_stands_still_while_a_producers_outbox_is_behind(world):
    service, producer, _ = opened(world)
    world.publish(producer, reading("a", 120, "close"))
    pass_time(world, service, 5000)
    assert idle_seconds(world, service) < 600
    world.start(producer)
    expect(world, service, ANSWERED)


def test_time_stands_still_while_the_inbox_is_behind(world):
    service, producer, runtime = opened(world)
    service.database.connection().run(registry.set_paused, f"{world.namespace}.p", True)
    until(lambda: runtime.engine.dispatchers[0].is_paused)
    world.start(producer)
    world.publish(producer, reading("b", 0))
    until(lambda: world.count(service, "inbox") == 1 and world.count(producer, "outbox") == 0)
    pass_time(world, service, 5000)
    assert idle_seconds(world, service) < 600


@pytest.mark.parametrize("fault", ["intake is down", "a frozen process holds the deliveries"])
def test_time_stands_still_while_the_broker_has_the_answer(new_world, fault):
    world = new_world(broker=True)
    service, producer, runtime = opened(world)
    runtime.stop()
    subscription = service.subscriptions["p"]
    connection = service.database.connection()
    if fault != "intake is down":
        consumer = service.broker.consumer(subscription.queue)
        world.cleanup.callback(consumer.close)
        connection.run(
            registry.beat, "frozen", service.full_name, {"subscriptions": [subscription.queue_name]}
        )
        world.query(service, "UPDATE dostavka_processes SET seen_at = seen_at - 10")
    world.start(producer)
    world.publish(producer, reading("a", 120, "close"))
    until(lambda: world.count(producer, "outbox") == 0)
    if fault != "intake is down":
        until(lambda: consumer.take(1) and not service.broker.inspect(subscription.queue_name).messages)
    service.database.dialect.advance(5000)
    subscription.tasks[0](connection)
    assert idle_seconds(world, service) < 600 and world.count(service, "inbox") == 0


@pytest.mark.parametrize("when", ["before", "after"])
def test_time_that_moves_while_the_clock_is_read_counts_once(world, monkeypatch, when):
    service, _, runtime = opened(world)
    runtime.stop()
    world.query(service, "DELETE FROM dostavka_clocks")
    read_clock, advance = processors.read_clock, service.database.dialect.advance

    def racing(sql, name):
        monkeypatch.setattr(processors, "read_clock", read_clock)
        advance(200 * (when == "before"))
        found = read_clock(sql, name)
        advance(200 * (when == "after"))
        return found

    monkeypatch.setattr(processors, "read_clock", racing)
    step, connection = service.subscriptions["p"].tasks[0], service.database.connection()
    step(connection)
    advance(100)
    step(connection)
    assert 300 <= idle_seconds(world, service) < 400


def test_downtime_is_not_idle_time(world):
    service, _, runtime = opened(world)
    runtime.stop()
    restarted = world.service("watcher")
    restarted.database.dialect.advance(5000)
    attach(world, restarted, watching())
    restarted.subscriptions["p"].tasks[0](restarted.database.connection())
    assert 0 < idle_seconds(world, service) < 600 and world.count(service, "inbox") == 0


@pytest.mark.parametrize(
    ("what", "wanted"), [("close", ANSWERED), ("open", [])], ids=["cancelled", "replaced"]
)
def test_a_timer_whose_wake_is_in_the_inbox_can_still_be_withdrawn(world, what, wanted):
    mended = threading.Event()

    def fragile(event):
        if event.at.minute == 2 and not mended.is_set():
            raise Reject("not yet")
        return True

    service = world.service("watcher")
    attach(world, service, readings().filter(fragile).stateful(int, watch, on_timer=time_out))
    world.start(service)
    world.publish(service, reading("a", 0, "open"), reading("b", 0, "open"), reading("a", 120, what))
    world.wait_dead(service)
    until(lambda: world.count(service, "inbox") == 1 and world.count(service, "outbox") == 0)
    other = [["b", "limit", 600, 1]]
    idle_until(service, 5000, lambda: results(world, service) == other)  # a held key stops no other's time
    until(lambda: world.count(service, "inbox") == 2)
    mended.set()
    world.query(service, "UPDATE dostavka_inbox SET state = 0 WHERE state = 2")
    settle(world, service, 3)
    assert results(world, service) == other + wanted


def test_a_slow_key_is_not_made_late_by_others_under_the_new_key(world):
    mended = threading.Event()

    def slow(event):
        if event.key == "slow" and not mended.is_set():
            raise OSError("not yet")
        return True

    service = world.service("counter")
    counts = readings().filter(slow).key_by(lambda e: e.group).window(Tumbling(100), grace=0).count()
    attach(world, service, spans(counts), retry=Retry(attempts=100, delay=0.05))
    world.start(service)
    world.publish(service, reading("a", 1), reading("slow", 2), reading("b", 500), reading("c", 900))
    until(lambda: world.query(service, "SELECT 1 FROM dostavka_states WHERE pending LIKE '%7700000000%'"))
    pass_time(world, service, 30)
    assert results(world, service) == []
    mended.set()
    expect(world, service, [["g", 0, 100, 2], ["g", 500, 600, 1]])
    assert world.query(service, "SELECT record FROM dostavka_late") == []


def counting(world):
    service = world.service("counter")
    attach(
        world, service, spans(readings().key_by(lambda e: e.group).window(Tumbling(900), grace=60).count())
    )
    return service


def test_a_backlog_that_the_relay_sends_key_by_key_gives_the_files_windows(new_world):
    world = new_world(broker=True)
    service = counting(world)
    service.setup()
    # Each key's first event is sent before any key's second.
    world.publish(service, *(reading(f"k{n}", n * 900 + step) for n in range(5) for step in range(3)))
    world.start(service)
    settle(world, service, 15)
    idle_until(service, 2000, lambda: len(results(world, service)) == 5)
    assert results(world, service) == [["g", n * 900, n * 900 + 900, 3] for n in range(5)]


def test_a_long_backlog_closes_windows_without_idle_time(world, monkeypatch):
    monkeypatch.setattr(key_state, "REACH", 5)
    monkeypatch.setattr(key_state, "_MARK_NUMBERS", 1)
    service = counting(world)
    service.subscriptions["p"].tasks.clear()
    world.start(service)
    for n in range(7):
        world.publish(service, reading(f"k{n}", n * 900))
        settle(world, service, n + 1)
    assert results(world, service)[0] == ["g", 0, 900, 1]


def test_a_dead_letter_holds_back_no_window(world):
    def reject(event):
        if event.key == "bad":
            raise Reject("never")
        return True

    service = world.service("counter")
    counts = readings().filter(reject).key_by(lambda e: e.group).window(Tumbling(100), grace=0).count()
    attach(world, service, spans(counts))
    world.start(service)
    world.publish(service, reading("bad", 0), reading("bad", 1), reading("a", 2), reading("b", 500))
    expect(world, service, [["g", 0, 100, 1]])


def test_a_timer_fires_in_real_time_though_the_subscription_is_never_quiet(world, monkeypatch):
    monkeypatch.setattr(clock, "LAG", 20.0)  # a loaded machine is no fault here

    def soon(event, ctx):
        if event.key == "a":
            ctx.set_timer("soon", after=0.5)

    service = world.service("watcher")
    attach(world, service, readings().stateful(int, soon, on_timer=lambda name, ctx: [name], grace=0))
    world.start(service)
    world.publish(service, reading("a", 0))
    until(lambda: world.publish(service, reading("busy", 0)) and results(world, service) == ["soon"])
