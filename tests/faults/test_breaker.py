"""A dependency is down: its handler is slowed down and probes, and keeps its backlog."""

import threading

from dostavka import Event, Reject, Retry
from dostavka.handling import policy, slowdowns
from dostavka.store.records import State
from tests.faults.checks import blamed, nudge, start_on_backlog
from tests.waiting import until
from tests.world import Step, record, steps


def tripped(world, service):
    return world.query(service, "SELECT 1 FROM dostavka_slowdowns")


def probes(world, service):
    return world.query(service, "SELECT count(*) FROM dostavka_journal WHERE event = 'probe'")[0][0]


def dependent(world, up, attempts=6):
    """A service that fails while `up` is clear, for all keys but "independent"."""
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=Retry(attempts=attempts, delay=0.2))
    def handle(event, ctx, work):
        record(event, ctx, work)
        if not up.is_set() and event.key != "independent":
            raise ConnectionError("the search engine is down")

    return catalog


def test_an_outage_slows_the_handler_down_until_a_probe_succeeds(world, monkeypatch):
    assert slowdowns.LONGEST_BETWEEN_PROBES <= 30
    monkeypatch.setattr(slowdowns, "LONGEST_BETWEEN_PROBES", 0.2)
    up = threading.Event()
    catalog = dependent(world, up)
    events, expected = steps(keys=60, each=3)
    runtime = start_on_backlog(world, catalog, events)
    until(lambda: probes(world, catalog))
    runtime.stop()
    spent = world.query(catalog, "SELECT sum(attempts) FROM dostavka_inbox")

    world.start(dependent(world, up))
    enough = probes(world, catalog) + 6
    until(lambda: probes(world, catalog) >= enough)
    assert world.query(catalog, "SELECT sum(attempts) FROM dostavka_inbox") == spent
    assert world.count(catalog, "inbox", State.DEAD) == 0

    up.set()
    world.expect(catalog, expected)
    until(lambda: not tripped(world, catalog))


def test_a_good_message_ends_a_pause_that_bad_messages_caused(world):
    catalog = dependent(world, threading.Event())
    start_on_backlog(world, catalog, steps(keys=policy.FAILING_KEYS, each=1)[0])
    until(lambda: tripped(world, catalog))

    world.publish(catalog, Step(key="independent", n=0))

    world.expect(catalog, {"independent": [0]})


def test_nineteen_failing_keys_do_not_pause_a_subscription(world):
    catalog = dependent(world, threading.Event(), attempts=3)
    start_on_backlog(world, catalog, steps(keys=19, each=1)[0])

    world.wait_dead(catalog, 19)
    assert not tripped(world, catalog)
    assert not probes(world, catalog)


def test_rejections_and_contract_refusals_do_not_pause_a_subscription(world):
    class Newer(Event, type="test.step", version=2, key="key"):
        key: str

    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=Retry(delay=0.01))
    def handle(event, ctx, work):
        # On its second attempt, since a first failure never counts.
        raise Reject("no") if ctx.attempt == 2 else RuntimeError("not yet")

    refused = [Newer(key=f"newer{n}") for n in range(30)]
    runtime = start_on_backlog(world, catalog, refused + steps(keys=30, each=1)[0])

    world.wait_dead(catalog, 60)
    nudge(runtime)
    world.publish(catalog, Step(key="last", n=0))
    world.wait_dead(catalog, 61)
    assert not tripped(world, catalog)
    assert blamed(world, catalog).count("last") == 2
    assert not probes(world, catalog)
