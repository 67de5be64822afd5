"""Real processes, killed in a handler that has three steps."""

import os
import stat

import pytest

from dostavka import operations
from tests.isolation.support import named, on_stacks
from tests.stacks import STACKS
from tests.world import Step


def kill_at(world, python, *points):
    """Start a process for each point. Returns the service, the message's id and the processes."""
    catalog = world.subscriber()
    catalog.setup()
    [message_id] = world.publish(catalog, Step(key="a", n=1))
    children = []
    for point in points:
        children.append(python(world, "-m", "tests.steps.killed", point))
        children[-1].wait_killed()
        world.query(catalog, "DELETE FROM dostavka_processes")  # spares the next one the wait for a heartbeat
    return catalog, message_id, children


def finish(world, python, catalog, children):
    """Let one more process handle the message. Returns all the calls, and all the results that handlers got."""
    last = python(world, "-m", "tests.steps.killed", "nowhere")
    world.expect(catalog, {"a": [1]}, timeout=60)
    lines = [line.split() for child in (*children, last) for line in child.output.splitlines()]
    return ([tuple(line[1:]) for line in lines if line[:1] == [word]] for word in ("called", "got"))


@on_stacks(STACKS, always=("sqlite",))
def test_killed_at_every_point_between_three_steps_it_calls_each_provider_once(world, python):
    points = "before charge", "after charge", "after label", "after mail"
    catalog, _, children = kill_at(world, python, *points)
    calls, results = finish(world, python, catalog, children)

    assert [name for name, _ in calls] == ["charge", "label", "mail"]
    assert len({key for _, key in calls}) == 3
    assert set(results) == set(calls)
    assert len(results) == 1 + 2 + 3 + 3


@on_stacks(named("postgresql", "aiosqlite"), always=())
def test_killed_between_a_call_and_its_record_it_calls_again_with_the_same_key(world, python):
    catalog, _, children = kill_at(world, python, "within charge", "within label", "within mail")
    calls, _ = finish(world, python, catalog, children)

    assert [name for name, _ in calls] == ["charge", "charge", "label", "label", "mail", "mail"]
    assert len(set(calls)) == 3


@pytest.mark.parametrize("stack", named("sqlite"), ids=["sqlite"])
def test_what_a_crash_leaves_in_the_side_file_is_traced_and_forgotten(world, python):
    database = world.url("catalog").removeprefix("sqlite:///")
    os.chmod(database, 0o600)
    catalog, message_id, _ = kill_at(world, python, "after label")

    assert world.query(catalog, "SELECT * FROM dostavka_steps") == []
    assert stat.S_IMODE(os.stat(f"{database}-steps").st_mode) == 0o600
    [reception] = operations.trace(message_id, catalog).messages[0].receptions
    assert [one.name for one in reception.steps] == ["charge", "label"]

    operations.forget("a", catalog, drop_unhandled=True)
    assert world.query(catalog, "SELECT * FROM dostavka_steps") == []
    with open(f"{database}-steps", "rb") as file:
        assert b"charge" not in file.read()
