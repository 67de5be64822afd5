"""Rolling deploys under traffic. Each runtime is a worker of its own, with its own claims."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dostavka import Event, operations
from tests.waiting import until
from tests.world import Other, Step, record

KEYS = [f"k{n}" for n in range(8)]


class StepV2(Event, type="test.step", version=2, key="name"):
    name: str
    number: int


class Widened(Step, type="test.step"):
    colour: str = "none"


class Traffic:
    """A producer that numbers each key's events, and writes them as whichever contracts are deployed."""

    def __init__(self, world):
        self._world, self._shop = world, world.service("shop")
        self._done = threading.Event()
        self._builders = [lambda key, n: Step(key=key, n=n)]
        self.rounds = 0
        world.start(self._shop)
        self._writing = world.cleanup.enter_context(ThreadPoolExecutor(1)).submit(self._write)
        world.cleanup.callback(self._done.set)

    def _write(self):
        while not self._done.wait(0.05):
            builders = self._builders
            build = builders[self.rounds % len(builders)]
            self._world.publish(self._shop, *(build(key, self.rounds) for key in KEYS))
            self.rounds += 1

    def deploy(self, build):
        """Old and new instances write in turns, and then only the new."""
        for builders in ([*self._builders, build], [build]):
            self._builders = builders
            self.flow()

    def flow(self):
        goal = self.rounds + 4
        until(lambda: self.rounds >= goal)

    def finish(self):
        self._done.set()
        self._writing.result()
        return {key: list(range(self.rounds)) for key in KEYS}


def new_version(world):
    catalog = world.service("catalog")
    catalog.upcast(Step, StepV2)(lambda old: StepV2(name=old.key, number=old.n))
    world.on(catalog, StepV2)(lambda new, ctx, work: record(Step(key=new.name, n=new.number), ctx, work))
    return catalog, lambda key, n: StepV2(name=key, number=n), "unknown version 2 of test.step"


def added_field(world):
    return (
        world.subscriber("catalog", Widened),
        lambda key, n: Widened(key=key, n=n),
        "unknown field 'colour'",
    )


def new_type(world):
    return world.subscriber("catalog", Step, Other), lambda key, n: Other(key=key, n=n), "type 'test.other'"


@pytest.mark.parametrize("change", [new_version, added_field, new_type])
@pytest.mark.parametrize("first", ["consumer", "producer"])
def test_a_rolling_upgrade_loses_nothing_and_keeps_each_keys_order(world, change, first):
    old = [world.start(world.subscriber()) for _ in range(2)]
    catalog, build, refusal = change(world)
    traffic = Traffic(world)
    until(lambda: len(world.effects(catalog)) == len(KEYS))
    catalog.setup()
    if first == "producer":
        traffic.deploy(build)
        world.wait_dead(catalog, len(KEYS))
        assert all(refusal in letter.error for letter in operations.dead_letters(catalog))

    for worker in old:
        world.cleanup.enter_context(change(world)[0].start())
        traffic.flow()
        worker.stop()
    if first == "consumer":
        traffic.deploy(build)
    world.expect(catalog, traffic.finish(), timeout=120)
    assert operations.dead_letters(catalog) == []


def test_new_versions_get_through_while_an_old_worker_still_runs(world):
    shop, (new, build, _) = world.service("shop"), new_version(world)
    world.start(world.subscriber(), shop)
    world.publish(shop, *(event for key in KEYS for event in (build(key, 0), Step(key=key, n=1))))
    world.wait_dead(new, len(KEYS))
    world.start(new)
    world.expect(new, {key: [0, 1] for key in KEYS}, timeout=120)


def test_a_new_type_that_nobody_is_bound_to_waits_in_its_own_order(world):
    shop, old = world.service("shop"), world.subscriber()
    world.start(old)
    world.start(shop)
    world.publish(shop, Other(key="a", n=1), Other(key="a", n=2), Step(key="a", n=0))
    world.expect(old, {"a": [0]})
    world.start(new_type(world)[0])
    world.expect(old, {"a": [0, 1, 2]}, timeout=120)


def test_a_reader_that_ignores_unknown_fields_needs_no_upgrade(world):
    class Lenient(Step, type="test.step", unknown_fields="ignore"):
        pass

    shop, catalog = world.service("shop"), world.subscriber("catalog", Lenient)
    world.start(catalog, shop)
    world.publish(shop, Widened(key="a", n=0))
    world.expect(catalog, {"a": [0]})
