"""After a failover, a number that a process remembers may belong to another message."""

import threading
from contextlib import suppress

import pytest

from dostavka import Reject, RetryAfter
from dostavka.contracts import encode
from dostavka.errors import Superseded
from dostavka.store import inbox, throttled
from dostavka.store.records import PARTITIONS, State, Suspicion
from tests.limits.support import store_calls
from tests.waiting import until
from tests.world import Other, Step, record


def give_number_to_newer(world, service):
    """Make the inbox's only row that of another message."""
    body = encode(Step(key="a", n=1), source=service.name, id="newer").body
    world.query(service, "UPDATE dostavka_inbox SET id = 'newer', type = 'test.step', body = :b", b=body)


@pytest.mark.parametrize("error", [Reject("forgotten"), RetryAfter(3600)], ids=["reject", "retry_after"])
def test_a_forgotten_messages_failure_is_not_pinned_on_the_one_that_got_its_number(new_world, error):
    world = new_world(None)
    catalog, entered, release = world.service("catalog"), threading.Event(), threading.Event()

    @world.on(catalog, Step)
    def handle(step, ctx, work):
        if ctx.id != "newer":
            entered.set()
            work.wait(release)
            raise error
        record(step, ctx, work)

    world.start(catalog)
    world.cleanup.callback(release.set)
    world.publish(catalog, Step(key="a", n=0))
    until(entered.is_set)
    give_number_to_newer(world, catalog)

    release.set()

    world.expect(catalog, {"a": [1]}, timeout=10)


def test_a_forgotten_message_does_not_run_with_the_body_of_the_one_that_got_its_number(new_world):
    world = new_world(None)
    catalog, release, calls = world.service("catalog"), threading.Event(), []

    @world.on(catalog, Step)
    def handle(step, ctx, work):
        calls.append(step.n)
        work.wait(release)
        record(step, ctx, work)

    catalog.setup()
    world.publish(catalog, Step(key="a", n=0), Step(key="a", n=9, note="read late " * 2000))
    with catalog.start("relay"):
        until(lambda: world.count(catalog, "inbox") == 2)
    world.start(catalog)
    world.cleanup.callback(release.set)
    until(lambda: calls)
    body = encode(Step(key="a", n=1), source=catalog.name, id="newer").body
    world.query(catalog, "UPDATE dostavka_inbox SET id = 'newer', body = :b WHERE size > 10000", b=body)

    release.set()

    world.expect(catalog, {"a": [0, 1]}, timeout=10)
    assert calls == [0, 1]


CHANGES = {
    "postpone": lambda sql, name, read: inbox.postpone(sql, name, read),
    "suspect": lambda sql, name, read: inbox.set_suspicion(sql, name, read, Suspicion.LIKELY),
    "throttle": lambda sql, name, read: throttled.put(sql, name, {"limit": [read[1:]]}),
    "park": lambda sql, name, read: throttled.put(sql, name, {"limit": [read]}),
}


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_no_change_to_a_forgotten_message_reaches_the_one_that_got_its_number(new_world, dialect):
    world = new_world(None, dialect)
    catalog = world.subscriber()
    catalog.setup()
    store_calls(catalog, ["a", "a"])
    run, name = catalog.database.connection().run, catalog.full_name
    read, _ = run(inbox.ready, name, 2, list(range(PARTITIONS)), [], [])
    world.query(catalog, "UPDATE dostavka_inbox SET id = 'newer' WHERE seq = :seq", seq=read[1].seq)

    for change, make in CHANGES.items():
        with suppress(Superseded):
            run(make, name, read)

        newer = world.query(catalog, "SELECT state, suspicion FROM dostavka_inbox WHERE id = 'newer'")
        assert newer == [(State.READY, Suspicion.NONE)], change


def test_a_dead_letter_is_released_though_an_unreadable_one_had_its_number(new_world):
    world = new_world(None)
    world.subscriber("catalog", Step, Other).setup()
    catalog = world.subscriber()
    runtime = world.cleanup.enter_context(catalog.start())
    [worker] = runtime.engine.workers
    world.publish(catalog, Other(key="a", n=0))
    world.wait_dead(catalog)
    until(lambda: worker.dispatcher.hurry(sweep=True) or worker.dispatcher._sweeps._refused._unreadable)

    give_number_to_newer(world, catalog)

    until(lambda: worker.dispatcher.hurry(sweep=True) or world.effects(catalog) == {"a": [1]}, timeout=10)
