"""One limit across real processes. What is slow, or needs a quiet machine, is marked `chaos`."""

import json
import os
import time
from collections import defaultdict
from typing import NamedTuple

import pytest

from dostavka import Limit, operations
from dostavka.store.records import State
from tests.faults.processes import Child
from tests.limits.support import Call, most_at_once, most_within, store_calls
from tests.waiting import until


class Entry(NamedTuple):
    at: float
    pid: int
    key: str
    n: int


class Fleet:
    def __init__(self, world, folder, size, seconds=0, **limit):
        self.world, self.log = world, folder / "calls"
        self.service = world.service("carrier")
        self.service.on(Call, limit=Limit(name="api", **limit))(lambda call, ctx: None)
        self.service.setup()
        self.log.touch()
        settings = {"database": world.url("carrier"), "namespace": world.namespace, "log": str(self.log)}
        environment = os.environ | {"LIMITS_APP": json.dumps(settings | {"limit": limit, "seconds": seconds})}
        self.children = []
        for number in range(size):
            arguments = "-m", "dostavka", "run", "tests.limits.app:service"
            self.children.append(child := Child(arguments, environment, folder / f"{number}.log"))
            world.cleanup.callback(child.kill)
        owners = "SELECT count(*) FROM dostavka_leases GROUP BY process"
        until(lambda: sum(count >= 16 for (count,) in world.query(self.service, owners)) == size, 90)

    def entries(self, event="start"):
        lines = [line.split() for line in self.log.read_text().split("\n")[:-1]]
        return [Entry(float(at), int(pid), key, int(n)) for kind, at, pid, key, n in lines if kind == event]

    def wait_for(self, count, event="end"):
        until(lambda: len(self.entries(event)) >= count, 30, lambda: [one.output for one in self.children])

    def most_at_once(self):
        ends = {(one.key, one.n): one.at for one in self.entries("end")}
        return most_at_once([(one.at, ends.get((one.key, one.n), time.time())) for one in self.entries()])

    def check_order(self):
        by_key = defaultdict(list)
        for entry in self.entries():
            by_key[entry.key].append(entry.n)
        assert all(numbers == sorted(set(numbers)) for numbers in by_key.values())


def keys(count, each=1):
    return [f"k{number}" for _ in range(each) for number in range(count)]


def test_four_processes_exceed_neither_bound_and_keep_the_order(world, tmp_path):
    fleet = Fleet(world, tmp_path, 4, seconds=0.07, rate=50, running=4)
    store_calls(fleet.service, keys(40, 3))
    fleet.wait_for(120)

    assert most_within(1, [one.at for one in fleet.entries()]) <= 55
    assert fleet.most_at_once() <= 4
    assert len({one.pid for one in fleet.entries()}) == 4
    fleet.check_order()


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("dialect", "rate", "different_keys"),
    [
        ("postgresql", 50, 2000),
        ("postgresql", 50, 1),
        ("mysql", 50, 40),
        ("sqlite", 50, 2000),
        ("postgresql", 400, 4000),
    ],
)
def test_four_processes_reach_the_rate(new_world, tmp_path, dialect, rate, different_keys):
    fleet = Fleet(new_world(dialect), tmp_path, 4, rate=rate)
    store_calls(fleet.service, keys(different_keys, max(1, 2000 // different_keys)))
    fleet.wait_for(rate * 6)

    times = sorted(one.at for one in fleet.entries())
    average, most = (len(times) - 1) / (times[-1] - times[0]), most_within(1, times)
    print(f"{average:.2f} a second, and at most {most}")
    # The first start may have been late, which shortens the whole span by up to a twentieth of a second.
    assert 0.9 * rate <= average <= 1.01 * rate
    assert most <= 1.1 * rate
    fleet.check_order()


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("dialect", "running"), [("postgresql", 4), ("mysql", 4), ("sqlite", 4), ("postgresql", 1)]
)
def test_four_processes_fill_the_places_and_take_turns(new_world, tmp_path, dialect, running):
    fleet = Fleet(new_world(dialect), tmp_path, 4, seconds=0.05, running=running)
    store_calls(fleet.service, keys(2000))
    fleet.wait_for(90 * running)

    starts = fleet.entries()
    used = len(starts) * 0.05 / running / (starts[-1].at - starts[0].at)
    print(f"the places were in use for {used:.0%} of the time")
    assert fleet.most_at_once() == running
    assert used > 0.75
    assert len({one.pid for one in starts}) == 4


@pytest.mark.chaos
@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_the_places_of_a_dead_process_are_freed(new_world, tmp_path, dialect):
    world = new_world(dialect)
    fleet = Fleet(world, tmp_path, 2, running=1, rate=100_000)
    store_calls(fleet.service, ["first"], tenant="slow")
    fleet.wait_for(1, "start")
    store_calls(fleet.service, keys(20))
    until(lambda: world.count(fleet.service, "inbox", State.THROTTLED) == 20)
    (holder,) = [child for child in fleet.children if child.pid == fleet.entries()[0].pid]
    assert len(fleet.entries()) == 1

    holder.kill()
    killed_at = time.time()
    (tmp_path / "calls.go").touch()
    fleet.wait_for(21)
    print(f"freed after {fleet.entries()[1].at - killed_at:.1f} s")
    assert fleet.entries()[1].at - killed_at < 5  # its heartbeat is missed after 3 s
    assert world.query(fleet.service, "SELECT max(attempt) FROM dostavka_journal") == [(None,)]


@pytest.mark.chaos
def test_processes_that_are_killed_or_stopped_lose_no_throttled_message(world, tmp_path):
    fleet = Fleet(world, tmp_path, 4, seconds=0.01, rate=100, running=3)
    store_calls(fleet.service, keys(60, 10))
    fleet.wait_for(100)
    fleet.children[0].kill()
    fleet.wait_for(200)
    fleet.children[1].stop()
    until(lambda: world.count(fleet.service, "inbox") == 0)

    starts = fleet.entries()
    assert len({(one.key, one.n) for one in starts}) == 600
    assert len(starts) <= 603  # only what was running when its process was killed runs again
    assert most_within(1, [one.at for one in starts]) <= 110
    for key in keys(60):
        numbers = [one.n for one in starts if one.key == key]
        assert numbers == sorted(numbers)


@pytest.mark.chaos
def test_a_pause_stops_a_process_that_has_starts_in_reserve(world, tmp_path):
    fleet = Fleet(world, tmp_path, 2, rate=100_000)
    store_calls(fleet.service, keys(30))
    fleet.wait_for(30)
    assert len({one.pid for one in fleet.entries()}) == 2

    store_calls(fleet.service, ["refused"], tenant="refused")
    until(lambda: world.query(fleet.service, "SELECT 1 FROM dostavka_limits WHERE paused_until > 0"))
    time.sleep(0.5)  # the others hear of it within a tenth of a second, and nothing shows when they have
    store_calls(fleet.service, keys(30), tenant="later")
    until(lambda: world.count(fleet.service, "inbox", State.THROTTLED) == 30)
    assert len(fleet.entries()) == 31

    operations.resume(fleet.service)
    fleet.wait_for(61)
