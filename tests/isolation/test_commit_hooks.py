"""`ctx.on_commit`, and Django's `on_commit`: once, after the commit, and never for a failed attempt."""

import asyncio
import re
import time
from contextvars import ContextVar
from functools import partial

import pytest

from dostavka import Command, Reject, operations
from tests.isolation.support import (
    ASYNC,
    MAIN,
    ONCE,
    POSTGRESQL,
    expect,
    named,
    on_stacks,
    start_with,
    status,
)
from tests.stacks import STACKS
from tests.waiting import until
from tests.with_django.stack import DJANGO
from tests.world import QUICKLY, Step, record, steps

customer = ContextVar("customer", default="nobody")


class Reserve(Command, type="catalog.reserve", owner="catalog", key="key"):
    key: str


@on_stacks(STACKS)
def test_a_hook_runs_once_after_the_commit_in_its_handlers_context(world):
    catalog, fired = world.service("catalog"), []

    @world.on(catalog, Step, retry=QUICKLY)
    def handle(step, ctx, work):
        message_id, attempt = ctx.id, ctx.attempt

        def hook():
            is_visible = step.n in world.effects(catalog).get(step.key, [])
            is_handled = operations.has_handled(catalog, message_id)
            fired.append((customer.get(), step.n, attempt, is_visible, is_handled))

        ctx.on_commit(hook)
        customer.set(step.key)
        record(step, ctx, work)
        if attempt == 1:
            raise RuntimeError("once")

    events, expected = steps(keys=3, each=2)
    runtime = start_with(world, catalog, events)

    expect(world, catalog, expected)
    runtime.stop()
    assert sorted(fired) == sorted((step.key, step.n, 2, True, True) for step in events)


@on_stacks(ASYNC)
def test_an_async_hook_is_awaited_on_its_handlers_loop_and_in_its_context(world):
    catalog, fired = world.service("catalog"), []

    async def notify(loop, name):
        await asyncio.sleep(0.001)
        fired.append((customer.get(), name, asyncio.get_running_loop() is loop))

    @catalog.on(Step, retry=ONCE)
    async def handle(step, ctx):
        loop = asyncio.get_running_loop()
        customer.set(step.key)
        ctx.on_commit(partial(notify, loop, "partial"))
        ctx.on_commit(lambda: notify(loop, "lambda"))

    start_with(world, catalog, steps(keys=3, each=1)[0])

    until(lambda: len(fired) == 6, message=lambda: fired)
    assert sorted(fired) == [
        (key, name, True) for key in ("k0", "k1", "k2") for name in ("lambda", "partial")
    ]


@on_stacks(STACKS, always=["postgresql"])
def test_the_hooks_of_a_key_run_in_order_even_if_no_handler_uses_the_database(world):
    catalog, fired = world.service("catalog"), []

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        ctx.on_commit(lambda: fired.append((step.n, "first")))
        ctx.on_commit(lambda: fired.append((step.n, "second")))

    start_with(world, catalog, steps(keys=1, each=20)[0])

    until(lambda: len(fired) == 40, message=lambda: fired)
    assert fired == [(n, which) for n in range(20) for which in ("first", "second")]


@on_stacks(POSTGRESQL)
def test_no_hook_runs_after_a_rejection_a_refusal_or_a_failed_commit(world):
    catalog, fired = world.service("catalog"), []
    world.query(catalog, "CREATE TABLE names (name text UNIQUE INITIALLY DEFERRED)")

    @world.on(catalog, Step, Reserve, retry=ONCE)
    def handle(message, ctx, work):
        ctx.on_commit(lambda: fired.append(message.key))
        if message.key == "rejected":
            raise Reject("no")
        if message.key == "refused":
            ctx.refuse("sold out")
        if message.key == "uncommittable":
            work.execute("INSERT INTO names VALUES ('twice'), ('twice')")
        record(message, ctx, work)

    runtime = start_with(
        world, catalog, [Step(key=key, n=0) for key in ("rejected", "uncommittable", "good")]
    )
    with world.transaction(catalog) as work:
        work.call("send", Reserve(key="refused"))

    expect(world, catalog, {"good": [0]}, dead_keys=["rejected", "uncommittable"])
    until(lambda: not operations.status(catalog).outbox.backlog and not status(catalog).backlog)
    runtime.stop()
    assert fired == ["good"]


@on_stacks(STACKS, always=["postgresql"])
def test_a_hooks_error_is_only_logged(world, caplog):
    catalog, runs, fired = world.service("catalog"), [], []

    def fail(error):
        raise error

    @world.on(catalog, Step, retry=QUICKLY)
    def handle(step, ctx, work):
        runs.append(step.n)
        record(step, ctx, work)
        ctx.on_commit(partial(fail, SystemExit(3) if step.n == 1 else OSError("the cache is down")))
        ctx.on_commit(lambda: fired.append(step.n))

    events, expected = steps(keys=1, each=3)
    runtime = start_with(world, catalog, events)

    expect(world, catalog, expected)
    until(lambda: fired == [0, 1, 2], 10, lambda: fired)
    assert runs == [0, 1, 2]
    assert runtime.health().ready
    assert "OSError" in caplog.text


@on_stacks(STACKS, always=["postgresql"])
def test_a_batch_that_is_split_runs_only_the_hooks_of_the_calls_that_committed(world):
    catalog, fired = world.service("catalog"), []

    @world.on(catalog, Step, batch=True, retry=ONCE)
    def handle(batch, ctx, work):
        ctx.on_commit(lambda: fired.extend(step.key for step in batch))
        for step in batch:
            record(step, ctx, work)
        if any(step.key == "bad" for step in batch):
            raise RuntimeError("no")

    events, expected = steps(keys=7, each=1)
    runtime = start_with(world, catalog, [*events[:3], Step(key="bad", n=0), *events[3:]])

    expect(world, catalog, expected, dead_keys=["bad"])
    runtime.stop()
    assert sorted(fired) == sorted(expected)


@on_stacks(DJANGO)
@pytest.mark.parametrize("keys", [1, 60])
def test_stopping_runs_every_on_commit_callback_that_is_due(world, keys):
    """The callbacks of all the messages together would take three times as long as `stop` allows."""
    from django.db import transaction

    catalog, mailed = world.service("catalog"), []

    def mail(step):
        time.sleep(0.1)
        mailed.append((step.key, step.n))

    @world.on(catalog, Step)
    def handle(step, ctx, work):
        record(step, ctx, work)
        transaction.on_commit(partial(mail, step), using=work.alias)

    runtime = start_with(world, catalog, steps(keys=keys, each=60 // keys)[0])
    until(lambda: mailed)

    runtime.stop(timeout=2)

    assert sorted(mailed) == sorted(world.query(catalog, "SELECT effect_key, n FROM effects"))


@on_stacks(named(*MAIN), always=())
def test_sigterm_runs_every_hook_that_is_due(world, python):
    catalog = world.subscriber()
    catalog.setup()
    world.publish(catalog, *steps(keys=1, each=60)[0])
    process = python(world, "-m", "dostavka", "run", "tests.isolation.apps.mailing:service")
    process.wait_for("mailed")

    process.stop()

    mailed = [int(n) for n in re.findall(r"mailed (\d+)", process.output)]
    assert mailed == world.effects(catalog)["k0"]
