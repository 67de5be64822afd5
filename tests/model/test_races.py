"""Narrow races that a short random search would miss, played out on the same machine and model."""

import contextlib

import pytest

from tests.model.machine import Machine


@pytest.fixture(params=["broker", "database"])
def play(request, new_site):
    """`with play() as (machine, relay)` starts from rest, and checks every promise at its end."""
    site = new_site("sqlite")

    @contextlib.contextmanager
    def play():
        machine = Machine(site, request.param == "broker")
        try:
            machine.start(claim=3, released=2, drafts=[])
            machine.flow(0.7, 2)
            yield machine, machine.system.processes[0].actors[0]
        finally:
            machine.teardown()

    return play


def publish(machine, *types):
    machine.publish([(kind, "x", "calm") for kind in types], "commit", 0)


@pytest.mark.parametrize("points", range(3))
def test_a_relay_that_wakes_without_its_lease_sends_nothing_past_an_unrouted_message(play, points):
    with play() as (machine, relay):
        machine.system.clock.advance(1)
        relay.turn(points)
        relay.frozen = True
        publish(machine, "c")
        machine.flow(2.0, 3)
        machine.subscribe_late(0)
        publish(machine, "c")
        relay.frozen = False
        relay.turn()


def test_a_type_that_was_never_offered_stays_behind_an_older_unrouted_one(play):
    with play() as (machine, relay):
        publish(machine, "c")
        relay.turn()
        relay.turn()
        publish(machine, "d")
        machine.subscribe_late(0)
        relay.turn()
