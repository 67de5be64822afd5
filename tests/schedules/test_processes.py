"""Schedules in running services."""

import json
import threading
from datetime import timedelta

import pytest

from dostavka import Retry, operations
from dostavka.publishing import schedules
from dostavka.store import leases
from dostavka.store.records import PARTITIONS, SCHEDULE, Suspicion
from tests.isolation.support import MAIN, named, on_stacks, slow
from tests.schedules.support import Tick, tick, times, written
from tests.stacks import STACKS
from tests.waiting import until
from tests.world import Step, record

SECOND = timedelta(seconds=1)


@pytest.mark.parametrize(
    ("stack", "seconds"),
    [(*named("postgresql"), 6), *(slow(stack, 20) for stack in named("postgresql", "mysql", "sqlite"))],
    ids=lambda value: getattr(value, "name", value),
)
def test_five_processes_killed_at_random_fire_each_occurrence_once(world, python, seconds):
    catalog = world.service("catalog")
    catalog.setup()
    child = python(world, "-m", "tests.schedules.killed", str(seconds))
    assert child.wait(80) == 0, child.output
    assert int(child.output.split()[-1]) >= 4

    ids = written(world, catalog)
    for name in "abcdef":
        fired = times(ids, name)
        assert len(fired) >= seconds / 3
        assert fired == list(range(fired[0], fired[-1] + 1))


@on_stacks(STACKS, always=MAIN[1:])
def test_an_occurrence_reaches_its_handler(world):
    catalog, seen = world.service("catalog"), []
    catalog.schedule(SECOND)(tick)
    world.on(catalog, Tick)(lambda event, ctx, work: seen.append((ctx.id, event.at)))
    world.start(catalog)
    until(lambda: seen)
    message_id, at = seen[0]
    assert message_id == f"tick:{at:%Y-%m-%dT%H:%M:%SZ}"
    [status] = operations.status(catalog).schedules
    assert (status.running, status.problem) == (True, None)


@on_stacks(named("postgresql"))
def test_in_a_rolling_deploy_the_old_timing_holds_until_its_last_process_has_gone(world):
    def version(interval):
        service = world.service("catalog")
        service.schedule(interval, missed="all")(tick)
        return service

    def in_force():
        return [one.timing for one in operations.status(new).schedules if one.next_at]

    old, new = version(timedelta(days=3650)), version(SECOND)
    old_runtime = world.start(old)
    until(in_force)
    world.start(new)
    began = operations.status(new).at
    until(lambda: operations.status(new).at - began > 1.5 * SECOND)
    assert (in_force(), written(world, new)) == (["every 3650 d"], [])
    assert operations.status(new).schedules[0].change == "becomes every 1 s once only this code is running"

    old_runtime.stop()
    until(lambda: written(world, new))
    world.start(version(timedelta(days=3650)))  # an old pod that is restarted
    before = len(written(world, new))
    until(lambda: len(written(world, new)) > before)
    assert in_force() == ["every 1 s"]
    fired = times(written(world, new))
    assert fired == list(range(fired[0], fired[-1] + 1))


@on_stacks(named("sqlite"), always=("sqlite",))
def test_a_function_that_hangs_stops_neither_its_schedule_nor_another(world, release, monkeypatch):
    monkeypatch.setattr(schedules, "TIME_LIMIT", 0.2)
    catalog, first = world.service("catalog"), threading.Lock()

    @catalog.schedule(SECOND)
    def hangs(at):
        if first.acquire(blocking=False):
            release.wait(60)
        return tick(at)

    catalog.schedule(SECOND)(tick)
    runtime = world.start(catalog)
    until(lambda: times(written(world, catalog), "hangs"))
    assert times(written(world, catalog))[0] < times(written(world, catalog), "hangs")[0]
    assert runtime.health().ready


@on_stacks(named("postgresql"))
def test_a_run_that_has_killed_its_process_stops_no_later_one(world):
    service = world.service("catalog")
    world.on(service, Step, retry=Retry(attempts=1))(record)
    service.setup()
    world.publish(service, Step(key="nightly", n=0), Step(key="nightly", n=1))
    world.query(service, "UPDATE dostavka_outbox SET headers = :h", h=json.dumps({SCHEDULE: "nightly"}))
    with service.start(only="relay"):
        until(lambda: world.count(service, "inbox") == 2)

    # What a process leaves behind that died while the first run was its only handler.
    [(name, first)] = world.query(service, "SELECT subscription, min(seq) FROM dostavka_inbox GROUP BY 1")
    world.query(service, f"UPDATE dostavka_inbox SET suspicion = {Suspicion.ALONE:d} WHERE seq = {first}")
    connection = service.database.connection()
    connection.run(leases.take, name, "dead", list(range(PARTITIONS)))
    connection.run(leases.open_claim, name, "dead", "token")
    connection.run(leases.move_horizon, name, "dead", "token", first)
    world.start(service)

    world.expect(service, {"nightly": [1]})
    assert [letter.reason for letter in operations.dead_letters(service)] == ["crashed"]
