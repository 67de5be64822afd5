"""A handler that asks to end the program, or its event loop, fails only its own attempt."""

import asyncio
import sys

import pytest
from sqlalchemy import text

from tests.isolation.support import ASYNC, ONCE, expect, on_stacks, slow, start_with
from tests.stacks import STACKS
from tests.world import Step, record

INSERT = text("INSERT INTO effects (subscription, effect_key, n) VALUES ('catalog', :key, :n)")


async def throw(error):
    raise error


async def exit_in_a_task():
    await asyncio.create_task(throw(SystemExit(1)))


async def interrupt_in_gather():
    await asyncio.gather(asyncio.sleep(0), throw(KeyboardInterrupt()))


async def exit_in_a_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(throw(SystemExit(1)))


async def exit_in_a_thread():
    await asyncio.to_thread(sys.exit, 1)


async def cancel_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


async def exit_in_a_callback():
    asyncio.get_running_loop().call_soon(sys.exit, 1)
    await asyncio.sleep(0.01)
    raise RuntimeError("nothing tells a handler of its callback's fate, so it fails by itself")


def check_that_the_rest_go_on(world, catalog):
    runtime = start_with(world, catalog, [Step(key="exiting", n=0), Step(key="a", n=0)])
    expect(world, catalog, {"a": [0]}, dead_keys=["exiting"], timeout=10)

    world.publish(catalog, Step(key="a", n=1))
    expect(world, catalog, {"a": [0, 1]}, dead_keys=["exiting"], timeout=10)
    assert runtime.health().ready


@on_stacks(ASYNC)
@pytest.mark.parametrize(
    "leave",
    [
        exit_in_a_task,
        interrupt_in_gather,
        cancel_itself,
        slow(exit_in_a_task_group),
        slow(exit_in_a_thread),
        slow(exit_in_a_callback),
    ],
)
def test_an_exit_under_an_async_handler_fails_only_that_attempt(world, leave):
    catalog = world.service("catalog")

    @catalog.on(Step, retry=ONCE)
    async def handle(step, ctx):
        await ctx.session.execute(INSERT, {"key": step.key, "n": step.n})
        if step.key == "exiting":
            await leave()

    check_that_the_rest_go_on(world, catalog)


@on_stacks(STACKS, always=["postgresql"])
def test_an_exit_in_the_handler_itself_fails_only_that_attempt(world):
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        if step.key == "exiting":
            sys.exit(1)

    check_that_the_rest_go_on(world, catalog)
