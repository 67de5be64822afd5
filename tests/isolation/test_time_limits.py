"""The time limit covers the whole attempt: reading the message, the handler, the commit and its hooks."""

import asyncio
import threading

from sqlalchemy import event

from dostavka import Event, operations
from tests.isolation.support import (
    ASYNC,
    ONCE,
    POSTGRESQL,
    application,
    expect,
    named,
    on_stacks,
    start_with,
)
from tests.stacks import STACKS
from tests.waiting import until
from tests.with_django.stack import DJANGO
from tests.world import Step, record

LIMIT = 1.0
BLOCKING = [stack for stack in STACKS if stack not in ASYNC]


class NewerStep(Event, type="test.step", version=2, key="key"):
    key: str
    n: int


def start_hanging(world, catalog, entered):
    """Start with one message that hangs. Once it does, publish one of another key."""
    runtime = start_with(world, catalog, [Step(key="hanging", n=0)])
    until(entered)
    world.publish(catalog, Step(key="other", n=0))
    return runtime


def expect_a_timeout(world, catalog):
    expect(world, catalog, {"other": [0]}, dead_keys=["hanging"], timeout=10)
    assert [letter.reason for letter in operations.dead_letters(catalog)] == ["timeout"]


@on_stacks(STACKS, always=["asyncpg"])
def test_an_upcaster_that_hangs_is_timed_out(world, release):
    catalog, entered = world.service("catalog", concurrency=1), threading.Event()

    @catalog.upcast(Step, NewerStep)
    def upcast(step):
        if step.key == "hanging":
            entered.set()
            release.wait(60)
        return NewerStep(key=step.key, n=step.n)

    world.on(catalog, NewerStep, retry=ONCE, timeout=LIMIT)(record)
    runtime = start_hanging(world, catalog, entered.is_set)

    expect_a_timeout(world, catalog)
    until(lambda: not runtime.health().live, 10, "health is fine while a thread is stuck")


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_a_commit_that_hangs_is_timed_out_and_undone(world):
    catalog = world.service("catalog", concurrency=1)
    world.query(
        catalog,
        """
        CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_sleep(60);
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER hang AFTER INSERT ON effects INITIALLY DEFERRED
            FOR EACH ROW WHEN (NEW.effect_key = 'hanging') EXECUTE FUNCTION hang()
        """,
    )
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
    world.on(catalog, Step, retry=ONCE, timeout=LIMIT)(record)
    start_hanging(world, catalog, lambda: world.query(catalog, sleeping))

    expect_a_timeout(world, catalog)
    until(lambda: not world.query(catalog, sleeping), 10, "the commit still runs in the database")


@on_stacks(named("postgresql", "mysql"), always=())
def test_a_before_commit_listener_that_hangs_is_timed_out(world, release):
    app, entered = application(world), threading.Event()

    @event.listens_for(app.sessions, "before_commit")
    def hang(session):
        if session.info["key"] == "hanging":
            entered.set()
            release.wait(60)

    @world.on(app.service, Step, retry=ONCE, timeout=LIMIT)
    def handle(step, ctx, work):
        work.session.info["key"] = step.key
        record(step, ctx, work)

    start_hanging(world, app.service, entered.is_set)

    expect_a_timeout(world, app.service)


@on_stacks(BLOCKING, always=["django_postgresql"])
def test_a_hook_that_hangs_holds_no_key_and_shows_in_health(world, release):
    from django.db import transaction

    catalog, entered = world.service("catalog", concurrency=1, connections=1), threading.Event()

    def hang():
        entered.set()
        release.wait(60)

    @world.on(catalog, Step, retry=ONCE, timeout=LIMIT)
    def handle(step, ctx, work):
        record(step, ctx, work)
        if (step.key, step.n) != ("hanging", 0):
            return
        if world.stack in DJANGO:
            transaction.on_commit(hang, using=work.alias)
        else:
            ctx.on_commit(hang)

    runtime = start_hanging(world, catalog, entered.is_set)
    world.publish(catalog, Step(key="hanging", n=1))

    # The message had committed, so it is neither run again nor a dead letter.
    expect(world, catalog, {"hanging": [0, 1], "other": [0]}, timeout=10)
    until(lambda: not runtime.health().live, 10, "health is fine while a thread is stuck")


@on_stacks(ASYNC)
def test_an_async_hook_that_hangs_is_cancelled(world):
    catalog, entered, ended = world.service("catalog", concurrency=1), threading.Event(), threading.Event()

    async def hang():
        entered.set()
        try:
            await asyncio.sleep(60)
        finally:
            ended.set()

    @world.on(catalog, Step, retry=ONCE, timeout=LIMIT)
    def handle(step, ctx, work):
        record(step, ctx, work)
        if step.key == "hanging":
            ctx.on_commit(hang)

    runtime = start_hanging(world, catalog, entered.is_set)

    until(ended.is_set, 10)
    expect(world, catalog, {"hanging": [0], "other": [0]}, timeout=10)
    assert runtime.health().live
