"""Handlers in processes that fork, or that run on gevent."""

import contextlib
import os
import re
import signal
import time

from tests.isolation.support import MAIN, expect, named, on_stacks
from tests.waiting import until
from tests.world import Step, steps

FORKING = ("-m", "dostavka", "run", "tests.isolation.apps.forking:service")


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@on_stacks(named(*MAIN, "mysql", "django_mysql"), always=["postgresql"])
def test_a_forked_child_that_outlives_its_process_does_not_delay_the_takeover(world_with_broker, python):
    world = world_with_broker
    catalog = world.subscriber()
    catalog.setup()
    world.publish(catalog, Step(key="forking", n=0, note="fork and hang"))
    process = python(world, *FORKING)
    process.wait_for("forked")
    world.cleanup.callback(kill, int(re.search(r"forked (\d+)", process.output)[1]))

    process.kill()
    died = time.monotonic()
    events, expected = steps(keys=5, each=2)
    world.publish(catalog, *events)
    world.start(catalog)

    # Connections that the child kept open would make the process look frozen, which takes 30 s to settle.
    world.expect(catalog, expected | {"forking": [0]}, timeout=18)
    print(f"\nall handled after {time.monotonic() - died:.1f} s")


@on_stacks(named(*MAIN, "mysql", "sqlite"), always=["postgresql"])
def test_a_forked_child_can_be_terminated_and_its_end_disturbs_nothing(world, python):
    catalog = world.subscriber()
    catalog.setup()
    notes = ["terminate a child", "let a child finish", ""]
    world.publish(catalog, *[Step(key="a", n=n, note=note) for n, note in enumerate(notes)])

    process = python(world, *FORKING)

    expect(world, catalog, {"a": [0, 1, 2]})
    process.stop()
    assert re.findall(r"child ended with (\S+)", process.output) == [str(-signal.SIGTERM), "0"]


@on_stacks(named("postgresql", "django_postgresql"), always=["postgresql"])
def test_under_gevent_a_commit_waits_for_another_greenlets_lock_cooperatively(world, python):
    catalog = world.subscriber()
    catalog.setup()
    world.query(catalog, "CREATE TABLE names (name text UNIQUE INITIALLY DEFERRED)")
    world.publish(catalog, Step(key="a", n=0))

    process = python(world, "-m", "gevent.monkey", "--module", "tests.isolation.apps.greenlets")

    process.wait_for("the request holds the name")
    until(lambda: "the request has let go" in process.output, 15, lambda: f"it is frozen: {process.output}")
    expect(world, catalog, {"a": [0]})
    assert process.wait(30) == 0, process.output
