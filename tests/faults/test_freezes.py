"""Processes that stop with their connections open, and wake after their work has been taken over."""

import signal
import time

import pytest

from dostavka.handling import presence
from tests.faults.checks import blamed, drained
from tests.faults.test_crashes import FINISH, RECEIVE, SEND
from tests.waiting import until
from tests.world import Other, Step, steps

POINTS = {
    "relay_after_its_claim": ("shop", "before", SEND),
    "relay_holding_its_lease_row": ("shop", "after", "dostavka.store:outbox.set_unrouted"),
    "intake_with_deliveries_in_hand": ("catalog", "before", RECEIVE),
    "worker_after_its_claim": ("catalog", "before", "dostavka.handling.worker:Worker._attempt"),
    "worker_holding_its_rows": ("catalog", "after", FINISH),
}


# The database itself frees the lease row, after a time that a test cannot shorten.
CASES = [(point, "scaled") for point in POINTS if "lease" not in point]
CASES += [pytest.param(point, "default", marks=pytest.mark.chaos) for point in POINTS]


@pytest.mark.parametrize(("point", "timing"), CASES)
def test_a_frozen_process_is_taken_over_and_does_no_harm_when_it_wakes(
    world, app, monkeypatch, point, timing
):
    assert presence.FROZEN + presence.SILENT + presence.BEAT < 60
    broker = world.broker
    if timing == "scaled":
        monkeypatch.setattr(presence, "FROZEN", presence.SILENT)
        # A relay keeps its connection, so that what it sends on waking does arrive.
        broker += "" if "relay" in point else "?heartbeat=1"
    name, when, target = POINTS[point]
    shop, catalog = world.service("shop"), world.subscriber()
    successor, other = (shop, catalog) if name == "shop" else (catalog, shop)
    successor.setup()
    other.setup()
    world.publish(shop, Other(key="unheard", n=0), *steps(keys=1, each=10)[0])
    world.start(other)
    frozen = app(world, name, service={"broker": broker}).run(trap=["SIGSTOP", when, target])
    frozen.wait_frozen()
    began = time.monotonic()

    runtime = world.cleanup.enter_context(successor.start())
    world.publish(shop, Step(key="k0", n=10), Step(key="free", n=0))
    world.expect(catalog, {"k0": list(range(11)), "free": [0]}, timeout=60)
    print(f"\nfrozen {point}, {timing} timing: all handled after {time.monotonic() - began:.1f} s")

    # The woken process is left to work alone, so whatever it still had in hand comes first.
    frozen.send_signal(signal.SIGCONT)
    runtime.stop()
    world.publish(shop, Step(key="k0", n=11))
    with frozen.awaited():
        world.expect(catalog, {"k0": list(range(12)), "free": [0]})
    frozen.stop()
    assert world.effects(catalog) == {"k0": list(range(12)), "free": [0]}
    assert not blamed(world, catalog)


def test_other_keys_move_while_a_frozen_worker_keeps_its_own(world, app, monkeypatch):
    monkeypatch.setattr(presence, "FROZEN", 3600)
    shop, catalog = world.service("shop"), world.subscriber()
    runtime = world.start(shop, catalog, only="relay")
    world.publish(shop, Step(key="stuck", n=0))
    drained(world, shop, "outbox")
    frozen = app(world, "catalog", service={"broker": f"{world.broker}?heartbeat=1"})
    frozen = frozen.run(trap=["SIGSTOP", "after", FINISH])
    frozen.wait_frozen()
    runtime.stop()

    world.start(catalog)
    world.publish(shop, Step(key="stuck", n=1), Step(key="free", n=0))
    world.expect(catalog, {"free": [0]})
    until(lambda: world.count(catalog, "inbox") == 2)

    frozen.send_signal(signal.SIGCONT)
    world.expect(catalog, {"stuck": [0, 1], "free": [0]})
