"""Start-up, shutdown and dead-letter hooks when things go wrong, and in the test harness."""

import asyncio
import contextlib
import runpy

import pytest

from dostavka import Reject, Service
from dostavka.errors import ConfigurationError
from dostavka.runtime.announcer import REPEAT_AFTER, Announcer
from dostavka.testing import Harness
from tests.docs import Page
from tests.wiring.support import on
from tests.world import Rollback, Step


def fail(*arguments):
    raise Rollback


def reject(step, ctx):
    raise Reject


@on("sqlite", "aiosqlite")
def test_a_start_up_that_fails_closes_what_it_has_opened_and_runs_nothing(world):
    catalog, seen = world.subscriber(), []

    @catalog.on_startup
    @contextlib.contextmanager
    def first():
        yield
        seen.append("first closed")

    @contextlib.asynccontextmanager
    async def fail_later():
        yield fail()

    catalog.on_shutdown(fail)
    catalog.on_startup(fail if world.stack.name == "sqlite" else fail_later)
    catalog.on_shutdown(lambda: seen.append("was never reached"))

    with pytest.raises(Rollback):
        world.start(catalog)

    assert seen == ["first closed"]
    assert world.query(catalog, "SELECT id FROM dostavka_processes") == []


@on("aiosqlite")
@pytest.mark.parametrize("is_live", [True, False], ids=["live", "harness"])
def test_an_async_resource_is_opened_on_the_applications_loop(world, is_live):
    catalog, loops = world.subscriber(), []
    catalog.setup()

    async def note_loop():
        loops.append(asyncio.get_running_loop())

    catalog.on_startup(note_loop)
    catalog.on_shutdown(note_loop)

    async def application():
        if is_live:
            async with catalog.lifespan():
                await note_loop()
        else:
            with Harness(catalog) as harness:
                await harness.drain_async()
                await note_loop()

    asyncio.run(application())
    assert len(loops) == 3 and len(set(loops)) == 1


@pytest.mark.parametrize("startup_hooks", [True, False])
def test_the_harness_runs_the_hooks(dostavka_harness, startup_hooks):
    catalog, seen = Service("catalog", database="sqlite://"), []
    catalog.on_startup(lambda: seen.append("up"))
    catalog.on_shutdown(lambda: seen.append("down"))
    catalog.on_dead_letter(lambda letter: seen.append(letter.reason))
    catalog.on(Step)(reject)

    harness = dostavka_harness(catalog, startup_hooks=startup_hooks)
    harness.deliver(b"not a message")
    harness.deliver(Step(key="a", n=0))
    harness.drain(raising=False)

    letters = ["unreadable", "rejected"]
    assert seen == (["up", *letters, "down"] if startup_hooks else letters)


def test_the_harness_raises_a_dead_letter_hooks_error(dostavka_harness):
    catalog = Service("catalog", database="sqlite://")
    catalog.on_dead_letter(fail)
    catalog.on(Step)(reject)
    harness = dostavka_harness(catalog)
    harness.deliver(Step(key="a", n=0))
    with pytest.raises(Rollback):
        harness.drain(raising=False)


@on("postgresql", "mysql", "sqlite")
@pytest.mark.parametrize("ending", [Rollback, SystemExit], ids=["raises", "dies"])
def test_a_letter_whose_hook_did_not_finish_is_announced_again_by_any_process(world, ending):
    catalog, calls = world.service("catalog"), []
    catalog.on(Step)(reject)
    with Harness(catalog) as harness:
        harness.deliver(Step(key="a", n=0))
        harness.drain(raising=False)
        first, second = (Announcer(catalog, catalog.database.connection()) for _ in range(2))

        @catalog.on_dead_letter
        def alert(letter):
            calls.append(letter.key)
            assert second.step() > 0  # another process finds nothing to do meanwhile
            if len(calls) == 1:
                raise ending

        with contextlib.suppress(SystemExit):
            first.step()
        assert second.step() > 0 and calls == ["a"]
        for _ in range(2):
            harness.advance(REPEAT_AFTER + 1)
            assert calls == ["a", "a"]


async def coroutine():
    pass


@contextlib.contextmanager
def manager():
    yield


@pytest.mark.parametrize(
    ("kind", "hook", "names"),
    [
        ("on_startup", coroutine, "AsyncEngine"),
        ("on_startup", manager.__wrapped__, "@contextlib.contextmanager"),
        ("on_startup", lambda app: None, "no arguments"),
        ("on_shutdown", manager, "use on_startup"),
        ("on_dead_letter", lambda: None, "one argument"),
    ],
)
def test_a_hook_that_could_not_run_is_refused(kind, hook, names):
    with pytest.raises(ConfigurationError, match=names):
        getattr(Service("catalog", database="sqlite://"), kind)(hook)


def test_the_manuals_middleware_and_hooks(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "billing")
    Page("how-to/middleware.md", tmp_path)
    app, seen = runpy.run_path("app.py"), []
    service, resources = app["service"], app["resources"]

    @service.on(Step)
    def handle(step, ctx):
        seen.append((ctx.headers["user"], resources.client.is_closed))
        if step.n:
            raise Reject

    with Harness(service) as harness:
        with service.database.engine.begin() as connection:
            _, dead = service.publish_many(connection, [Step(key="a", n=0), Step(key="a", n=1)])
        harness.drain(raising=False)

    assert seen == [("nobody", False)] * 2 and resources.client.is_closed
    took, *logged = [record.getMessage() for record in caplog.records if record.name == "billing"]
    assert took.startswith("test.step took")
    assert logged == [
        f"test.step {dead} failed",
        f"test.step {dead} is dead in billing: rejected",
        "all handlers have finished",
    ]
