"""The harness on every database and integration."""

import asyncio
import threading

import pytest
from sqlalchemy import StaticPool, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from dostavka import Event, Retry, Service
from dostavka.errors import ConfigurationError
from dostavka.store.records import State
from dostavka.store.schema import TABLES
from dostavka.testing import Harness
from tests.stacks import STACKS
from tests.testing_kit.conftest import UNREACHABLE
from tests.waiting import until
from tests.with_django.stack import DJANGO
from tests.world import Other, Rollback, Step, World, record


@pytest.fixture
def world(request, new_database):
    world = World(request.param, UNREACHABLE, "shop", new_database)
    with world.cleanup:
        yield world


def on(stacks):
    return pytest.mark.parametrize("world", stacks, indirect=True, ids=lambda stack: stack.name)


def rows(world, service):
    return {table.name: world.query(service, f"SELECT * FROM dostavka_{table.name}") for table in TABLES}


@on(STACKS)
def test_a_hostile_test_crosses_databases_and_leaves_their_rows_as_they_were(world):
    shop, billing = world.service("shop"), world.service("billing", broker=None)
    world.on(shop, Other)(record)
    runs = []

    @world.on(billing, Step, retry=Retry(delay=100))
    def bill(event, ctx, work):
        runs.append(ctx.attempt)
        record(event, ctx, work)
        ctx.publish(Other(key=event.key, n=event.n), delay=1000)
        if ctx.attempt == 1:
            raise KeyError("not yet")

    billing.setup()
    world.publish(billing, Step(key="waiting", n=0))
    before = rows(world, billing)

    with Harness(shop, billing, hostile=True, seed=1) as harness:
        with pytest.raises(Rollback), world.transaction(shop) as work:
            work.publish(Step(key="undone", n=0))
            raise Rollback
        world.publish(shop, Step(key="a", n=1))
        assert harness.published() == [Step(key="a", n=1)]
        assert runs == []
        with pytest.raises(KeyError, match="not yet"):
            harness.drain()
        harness.advance(126)
        assert harness.scheduled() == [Other(key="a", n=1)]
        harness.advance(1000)
        assert harness.published(by=billing) == [Other(key="a", n=1)]
        assert harness.dead_letters() == []

    assert runs.count(2) > 1
    assert world.effects(billing) == world.effects(shop) == {"a": [1]}
    assert rows(world, billing) == before
    assert [name for name, found in rows(world, shop).items() if found] == ["schema"]


@on(STACKS[:2])
def test_no_thread_runs_and_two_harnesses_on_one_database_do_not_meet(world, monkeypatch):
    first, second = world.subscriber(), world.subscriber()
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread} started"))
    with Harness(first) as one, Harness(second) as other:
        world.publish(first, Step(key="a", n=1))
        other.drain()
        assert (other.published(), world.effects(first)) == ([], {})
        one.drain()
        assert world.effects(first) == {"a": [1]}


@on(STACKS[1:2])
def test_a_running_relay_sends_nothing_to_a_test(world):
    class Theirs(Event, type="theirs", exchange="erp"):
        pass

    world.broker = None
    live, tested = world.service("erp"), world.service("catalog")
    tested.on(Theirs)(lambda event, ctx: pytest.fail("it took a message of the running service"))
    world.start(live)
    with Harness(tested) as harness:
        world.publish(live, Theirs())
        until(lambda: world.count(live, "outbox", State.READY) == 0)
        harness.drain()
    assert world.count(live, "outbox", State.UNROUTED) == 1


@on(DJANGO)
def test_within_a_django_test_case_everything_is_rolled_back(world):
    from django.db import connections, transaction

    service = world.subscriber()
    service.broker, alias = None, service.database.alias
    service.setup()
    with transaction.atomic(alias):
        connections[alias].atomic_blocks[-1]._from_testcase = True
        with Harness(service, hostile=True) as harness:
            world.publish(service, Step(key="a", n=1))
            harness.drain()
            assert harness.published() == [Step(key="a", n=1)]
        with connections[alias].cursor() as cursor:
            cursor.execute("SELECT n FROM effects")
            assert list(cursor.fetchall()) == [(1,)]
        transaction.set_rollback(True, alias)
    assert world.effects(service) == {}


@pytest.mark.parametrize("url", ["sqlite+aiosqlite://", "postgresql"])
def test_an_async_test_lends_its_loop_and_the_lifespan_starts_nothing(url, new_database):
    if url == "postgresql":
        engine = create_async_engine(new_database(url).replace("+psycopg", "+asyncpg"))
    else:
        engine = create_async_engine(url, poolclass=StaticPool)
    service, loops = Service("shop", database=engine, broker=UNREACHABLE), []

    @service.on(Step)
    async def handle(event, ctx):
        loops.append(asyncio.get_running_loop())
        await ctx.session.execute(text("INSERT INTO seen VALUES (:n)"), {"n": event.n})

    async def test():
        async with engine.begin() as connection:
            await connection.execute(text("CREATE TABLE seen (n integer)"))
        with Harness(service) as harness:
            harness.deliver(Step(key="a", n=1))
            harness.drain()
            async with service.lifespan():
                async with AsyncSession(engine) as session, session.begin():
                    await service.publish(session, Step(key="a", n=2), delay=60)
                assert not service.wakeups.attached
                with pytest.raises(ConfigurationError, match="await drain_async"):
                    harness.drain()
            await harness.advance_async(60)
        assert loops[1] is asyncio.get_running_loop()
        async with engine.connect() as connection:
            assert list(await connection.scalars(text("SELECT n FROM seen ORDER BY n"))) == [1, 2]

    async def main():
        try:
            await test()
        finally:
            await engine.dispose()

    asyncio.run(main())
