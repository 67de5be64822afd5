"""Processes that are killed, or that their own handlers kill."""

import time

import pytest

from dostavka.declarations import subscription
from dostavka.handling import presence
from dostavka.relay import lease
from dostavka.store.records import State
from tests.faults.checks import age_the_dead, blamed, drained
from tests.waiting import until
from tests.world import Step, steps

SEND = "dostavka.transports.rabbitmq.publisher:RabbitPublisher.send"
ARCHIVE = "dostavka.store:outbox.archive"
RECEIVE = "dostavka.store:inbox.receive"
ACK = "dostavka.transports.rabbitmq.consumer:RabbitConsumer.ack"
FINISH = "dostavka.store:inbox.finish"

POINTS = {
    "before_the_confirm": ("shop", "before", SEND),
    "after_the_confirm": ("shop", "after", SEND),
    "after_the_confirm_is_recorded": ("shop", "after", ARCHIVE),
    "before_the_inbox_write": ("catalog", "before", RECEIVE),
    "between_the_inbox_write_and_the_ack": ("catalog", "after", RECEIVE),
    "after_the_ack": ("catalog", "after", ACK),
    "before_the_handlers_commit": ("catalog", "after", FINISH),
    "after_the_handlers_commit": ("catalog", "before", "dostavka.handling.worker:Worker._succeeded"),
}


def kill_at(world, app, point):
    """Kill a process amid traffic. Return its service, not yet running again, the catalog and the right effects."""
    name, when, target = POINTS[point]
    services = {"shop": world.service("shop"), "catalog": world.subscriber()}
    for service in services.values():
        service.setup()
    events, expected = steps(keys=4, each=20)
    world.publish(services["shop"], *events)
    world.start(services["catalog" if name == "shop" else "shop"])
    app(world, name).run(trap=["SIGKILL", when, target]).wait_killed()
    return services[name], services["catalog"], expected


@pytest.mark.parametrize("point", POINTS)
def test_a_kill_at_any_point_leaves_one_effect(world, app, point):
    victim, catalog, _ = kill_at(world, app, point)

    age_the_dead(world, victim)
    world.start(victim)
    # Whatever is repeated comes ahead of these.
    last, expected = steps(keys=4, each=1, start=20)
    world.publish(world.service("shop"), *last)

    world.expect(catalog, expected)
    assert not blamed(world, catalog)


@pytest.mark.parametrize("point", ["after_the_confirm", "before_the_handlers_commit"])
def test_a_dead_processes_work_is_taken_over_within_seconds(world, app, point):
    # Each is the silence that counts as death, and the time between two looks at it.
    assert lease.LEASE + 0.55 < 5
    assert presence.SILENT + 1 < 5
    victim, catalog, expected = kill_at(world, app, point)
    died = time.monotonic()

    world.start(victim)

    world.expect(catalog, expected, timeout=25)
    print(f"\nkilled {point}: all handled after {time.monotonic() - died:.1f} s")


def poisoned(world, note):
    shop, catalog = world.service("shop"), world.subscriber()
    catalog.setup()
    world.start(shop)
    events, expected = steps(keys=4, each=5)
    events[10:10] = [Step(key="poison", n=0, note=note), Step(key="poison", n=1)]
    world.publish(shop, *events)
    drained(world, shop, "outbox")
    return catalog, expected


def test_a_handler_that_kills_its_process_ends_as_a_dead_letter(world, app):
    catalog, expected = poisoned(world, "exit")
    supervised, deaths = app(world, "catalog", attempts=2), 0

    while True:
        process = supervised.run()
        until(lambda: process.poll() or world.count(catalog, "inbox", State.DEAD), 90)  # noqa: B023
        if process.poll() is None:
            break
        deaths += 1
        assert (process.returncode, deaths < 8) == (9, True), process.output
        age_the_dead(world, catalog)

    world.expect(catalog, expected)
    assert blamed(world, catalog) == ["poison"] * 2
    assert world.query(catalog, "SELECT reason FROM dostavka_inbox WHERE state = 2") == [("crashed",)]
    process.stop()


def test_a_handler_that_never_returns_ends_as_a_dead_letter_and_its_process_is_recycled(world, app):
    assert subscription.TIMEOUT == 300
    catalog, expected = poisoned(world, "hang")

    process = app(world, "catalog", attempts=2, timeout=1.5).run()

    until(lambda: world.count(catalog, "inbox", State.DEAD), 90, lambda: process.output)
    world.expect(catalog, expected)
    process.wait_for("restarting the process")
    process.wait_for("catalog is running", times=2)
    world.publish(world.service("shop"), Step(key="later", n=0))
    world.expect(catalog, expected | {"later": [0]})
    assert blamed(world, catalog) == ["poison"] * 2
    assert world.query(catalog, "SELECT reason FROM dostavka_inbox WHERE state = 2") == [("timeout",)]
