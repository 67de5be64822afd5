"""Steps in a running service, on every stack."""

import asyncio
import threading

import pytest

from dostavka import Retry, operations
from dostavka.errors import ConnectionLost
from dostavka.store import steps as stored_steps
from tests.isolation.support import (
    ASYNC,
    MAIN,
    ONCE,
    POSTGRESQL,
    SERVERS,
    call_outside,
    dead,
    expect,
    named,
    on_stacks,
    start_with,
)
from tests.servers import Proxy
from tests.stacks import STACKS
from tests.steps.support import Providers, step
from tests.waiting import until
from tests.world import QUICKLY, Step, record, steps


def stored(world, service):
    return world.query(service, "SELECT count(*) FROM dostavka_steps")[0][0]


@on_stacks(STACKS, always=(*MAIN, "mysql", "sqlite", "aiosqlite", "django_sqlite"))
def test_a_retry_gets_the_results_from_before_and_after_the_first_use_of_the_session(world):
    catalog, providers, seen = world.service("catalog"), Providers(), []

    @world.on(catalog, Step, retry=QUICKLY)
    def handle(event, ctx, work):
        before = step(work, ctx, "before", providers("before"))
        record(event, ctx, work)
        with work.savepoint():
            after = step(work, ctx, "after ünïcode", providers("after"))
        seen.append(
            (before, after, step(work, ctx, "nothing", lambda key: providers("nothing")(key) and None))
        )
        if ctx.attempt < 3:
            raise KeyError("not yet")

    start_with(world, catalog, [Step(key="a", n=1)])
    expect(world, catalog, {"a": [1]})
    assert seen == [({"call": 1}, {"call": 2}, None)] * 3
    assert providers.names == ["before", "after", "nothing"]
    until(lambda: stored(world, catalog) == 3)


@on_stacks(STACKS, always=("postgresql", "aiosqlite"))
def test_handlers_that_hold_every_connection_can_still_run_steps(world):
    catalog, providers = world.service("catalog", connections=1), Providers()

    @world.on(catalog, Step)
    def handle(event, ctx, work):
        record(event, ctx, work)
        call_outside(work, 0.006)
        step(work, ctx, "call", providers("call"))

    events, effects = steps(keys=8, each=2)
    start_with(world, catalog, events)
    expect(world, catalog, effects)
    assert len(set(providers.calls)) == len(providers.calls) == 16


@on_stacks(POSTGRESQL, always=("postgresql",))
def test_a_step_is_stored_whatever_role_and_search_path_the_handler_has_set(world, role):
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=ONCE)
    def handle(event, ctx, work):
        record(event, ctx, work)
        work.execute(f"SET LOCAL ROLE {role}")
        work.execute("SET LOCAL search_path = nowhere")
        step(work, ctx, "call", lambda key: 1)

    start_with(world, catalog, [Step(key="a", n=1)])
    expect(world, catalog, {"a": [1]})
    assert stored(world, catalog) == 1


@on_stacks(SERVERS, always=("postgresql",))
def test_an_outage_during_a_call_neither_repeats_it_nor_passes_for_its_failure(world):
    providers, hidden = Providers(), threading.Event()
    proxy = world.cleanup.enter_context(Proxy.to(world.url("catalog")))
    database = world.cleanup.enter_context(world.stack.database(proxy.through(world.url("catalog"))))
    catalog = world.service("catalog", database=database)

    def charge(key):
        proxy.refuse()
        proxy.cut()
        return providers("charge")(key)

    @world.on(catalog, Step, retry=ONCE)
    def handle(event, ctx, work):
        try:
            step(work, ctx, "charge", charge)
        except ConnectionLost:
            proxy.heal()
            hidden.set()
            event = Step(key="declined", n=0)
        record(event, ctx, work)

    start_with(world, catalog, [Step(key="a", n=1)])
    world.expect(catalog, {"a": [1]})
    assert hidden.is_set()
    assert providers.names == ["charge"]


@on_stacks(named("postgresql", "mysql", "sqlite"), always=("mysql",))
def test_of_two_processes_that_make_one_call_both_get_the_first_result(world):
    catalog, seen = world.service("catalog"), []

    @world.on(catalog, Step, retry=ONCE)
    def handle(event, ctx, work):
        def call(key):
            # What the process that has taken over from this frozen one would do meanwhile.
            one = ctx.delivery
            address = stored_steps.StepAddress(one.id, one.source, one.seq, "call")
            ctx.transaction.step_store.record(stored_steps.StepResult(address, 1, 1, '"first"')).result()
            ctx.transaction.step_store.close()  # on SQLite, it moves to the table
            return "second"

        seen.append(step(work, ctx, "call", call))
        record(event, ctx, work)

    start_with(world, catalog, [Step(key="a", n=1)])
    expect(world, catalog, {"a": [1]})
    assert seen == ["first"]


@on_stacks(named("postgresql", "sqlite"), always=("postgresql",))
def test_a_call_that_outlasts_the_time_limit_is_stored_and_the_next_is_not_made(world, release):
    catalog, providers, ended = world.service("catalog"), Providers(), threading.Event()

    def slow(key):
        release.wait(30)
        return providers("slow")(key)

    @world.on(catalog, Step, retry=Retry(attempts=5, delay=600), timeout=0.3)
    def handle(event, ctx, work):
        try:
            step(work, ctx, "slow", slow)
            step(work, ctx, "next", providers("next"))
            record(event, ctx, work)
        finally:
            ended.set()

    start_with(world, catalog, [Step(key="a", n=1)])
    until(lambda: operations.retrying(catalog))
    release.set()
    assert ended.wait(30)
    assert providers.names == ["slow"]
    operations.retry_now(catalog, operations.ALL)
    expect(world, catalog, {"a": [1]})
    assert providers.names == ["slow", "next"]


@on_stacks(ASYNC, always=("asyncpg",))
def test_a_gathered_step_is_finished_and_stored_when_another_fails(world):
    catalog, providers, results = world.service("catalog"), Providers(), []

    @catalog.on(Step, retry=QUICKLY)
    async def handle(event, ctx):
        has_started = asyncio.Event()

        async def slow(key):
            result = providers("slow")(key)
            has_started.set()
            await asyncio.sleep(0.3)
            return result

        async def flaky(key):
            if ctx.attempt == 1:
                await has_started.wait()
                raise KeyError("not yet")
            return "done"

        results.append(await asyncio.gather(ctx.step("slow", slow), ctx.step("flaky", flaky)))

    start_with(world, catalog, [Step(key="a", n=1)])
    until(lambda: results or dead(catalog))
    assert results == [[{"call": 1}, "done"]]
    assert providers.names == ["slow"]


@on_stacks(ASYNC, always=("aiosqlite",))
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_step_that_is_not_awaited_fails_and_threads_need_not_await(world):
    catalog, results = world.service("catalog"), []

    @catalog.on(Step)
    async def handle(event, ctx):
        if event.key == "forgotten":
            ctx.step("charge", lambda key: 1)
        else:
            results.append(await asyncio.to_thread(ctx.step, "charge", lambda key: "thread"))

    @catalog.on(Step, subscription="plain")
    def plain(event, ctx):
        results.append(ctx.step("charge", lambda key: "plain"))

    start_with(world, catalog, [Step(key="forgotten", n=1), Step(key="thread", n=1)])
    until(lambda: dead(catalog) and len(results) == 3)
    assert "write `await ctx.step(...)`" in dead(catalog)["forgotten"]
    assert sorted(results) == ["plain", "plain", "thread"]


@on_stacks(named("postgresql"))
def test_a_service_without_steps_has_no_thread_for_them_and_one_that_stops_ends_its_own(world):
    def threads():
        return [one for one in threading.enumerate() if one.name == "dostavka steps" and one not in earlier]

    catalog, earlier = world.service("catalog"), threading.enumerate()

    @world.on(catalog, Step)
    def handle(event, ctx, work):
        if event.n == 2:
            step(work, ctx, "call", lambda key: 1)
        record(event, ctx, work)

    runtime = start_with(world, catalog, [Step(key="a", n=1)])
    expect(world, catalog, {"a": [1]})
    assert not threads()
    world.publish(catalog, Step(key="a", n=2))
    expect(world, catalog, {"a": [1, 2]})
    assert len(threads()) == 1
    runtime.stop()
    until(lambda: not threads())
