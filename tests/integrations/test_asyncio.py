"""What is particular to async sessions and handlers. The conformance suite covers the rest."""

import asyncio
import contextlib
import threading

import pytest
from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session
from sqlmodel import Field, SQLModel, select
from sqlmodel.ext.asyncio.session import AsyncSession as ModelSession

from dostavka import RecordsEvents, Service
from dostavka.errors import ConfigurationError, ConnectionLost, TransactionError
from tests import servers
from tests.stacks import ASYNC, Blocking, Work
from tests.waiting import until
from tests.world import QUICKLY, Other, Rollback, Step, record, steps

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
on_postgres = pytest.mark.parametrize("world", ASYNC[:2], ids=lambda stack: stack.name, indirect=True)

EFFECT = text("INSERT INTO effects (subscription, effect_key, n) VALUES ('shop', 'a', :n)")


class Parcel(RecordsEvents, SQLModel, table=True):
    id: int = Field(primary_key=True)
    weight: int = 0


@pytest.fixture(params=ASYNC, ids=lambda stack: stack.name)
def world(request, world_on):
    return world_on(request.param)


async def in_session(engine, publish):
    async with AsyncSession(engine) as session, session.begin():
        await session.execute(EFFECT, {"n": 0})
        await publish(session)


async def in_untouched_session(engine, publish):
    async with AsyncSession(engine) as session:
        await publish(session)
        await session.commit()


async def in_scoped_session(engine, publish):
    scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
    try:
        await publish(scoped)
        await scoped.commit()
    finally:
        await scoped.remove()


async def in_connection(engine, publish):
    async with engine.connect() as connection:
        await connection.execute(EFFECT, {"n": 0})
        await publish(connection)
        await connection.commit()


async def in_untouched_connection(engine, publish):
    async with engine.connect() as connection:
        await publish(connection)
        await connection.commit()


async def in_joined_session(engine, publish):
    async with engine.begin() as connection:
        await publish(AsyncSession(connection))


def test_a_forgotten_await_fails_the_commit_and_leaves_the_pool_clean(world):
    engine = create_async_engine(world.stack.url(world.url("shop")), pool_size=1, max_overflow=0)
    shop = world.service("shop", database=engine)
    shop.setup()
    ways = [in_session, in_untouched_session, in_scoped_session, in_connection, in_untouched_connection]

    async def forget(session):
        shop.publish(session, Step(key="a", n=-1))

    async def main():
        for way in [*ways, in_joined_session]:
            with pytest.raises(TransactionError, match="never awaited"):
                await way(engine, forget)
            await way(engine, lambda session: shop.publish(session, Step(key="a", n=1)))
        async with AsyncSession(engine) as session:
            late = shop.publish(session, Step(key="a", n=-1))
            await session.rollback()
            with pytest.raises(TransactionError, match="has ended"):
                await late
            await session.commit()
        await engine.dispose()

    asyncio.run(main())

    assert world.count(shop, "outbox") == 6
    assert world.effects(shop) == {"a": [0, 0]}


def test_a_forgotten_await_counts_only_in_its_own_transaction(world):
    shop = world.service("shop")
    shop.setup()

    async def main():
        async with AsyncSession(shop.database.async_engine) as session:
            shop.publish(session, Step(key="a", n=-1))
            await session.rollback()
            await shop.publish(session, Step(key="a", n=0))
            await session.commit()

            shop.publish(session, Step(key="a", n=-1))
            with pytest.raises(TransactionError, match="never awaited"):
                await session.commit()
        await shop.database.async_engine.dispose()

    asyncio.run(main())

    assert world.count(shop, "outbox") == 1


def test_autocommit_is_refused(world):
    shop = world.service("shop")
    shop.setup()
    engine = shop.database.async_engine.execution_options(isolation_level="AUTOCOMMIT")

    with pytest.raises(TransactionError, match="autocommit"):
        asyncio.run(in_untouched_connection(engine, lambda one: shop.publish(one, Step(key="a", n=0))))


def test_a_handler_publishes_in_order_with_or_without_await_and_savepoints_take_their_own(world):
    shop, audit = world.service("shop"), world.subscriber("audit", Other)

    @shop.on(Step, retry=QUICKLY)
    async def handle(event, ctx):
        def other(n):
            return Other(key="a", n=n)

        session = ctx.session
        ctx.publish(other(1))
        if ctx.attempt == 1:
            shop.publish(session, other(-1))
            return
        if ctx.attempt == 2:
            await session.rollback()
            return
        with contextlib.suppress(Rollback):
            async with session.begin_nested():
                ctx.publish(other(-2))
                raise Rollback
        async with session.begin_nested():
            assert isinstance(await ctx.publish(other(2)), str)
        await session.execute(text("SAVEPOINT mine"))
        ctx.publish(other(-3))
        await session.execute(text("ROLLBACK TO SAVEPOINT mine"))
        ctx.publish(other(3))
        await shop.publish(session, other(4))
        await ctx.publish_many([other(5)])
        await shop.publish(await session.connection(), other(6))
        assert await ctx.cancel(ctx.publish(other(-4), delay=0)) is True
        await session.commit()
        assert [row async for row in await session.stream_scalars(text("SELECT 7"))] == [7]
        ctx.publish(other(7))

    world.start(shop, audit)
    world.publish(shop, Step(key="a", n=0))

    world.expect(audit, {"a": [1, 2, 3, 4, 5, 6, 7]})


def test_sqlmodel_entities_record_in_the_application_and_in_handlers(world, monkeypatch):
    shop, audit = world.service("shop"), world.subscriber("audit", Other)
    monkeypatch.setattr(Parcel, "__service__", shop)
    Parcel.__table__.create(world.engine(shop))

    @shop.on(Step)
    async def weigh(event, ctx):
        parcel = (await ctx.session.exec(select(Parcel))).one()
        parcel.weight = event.n
        parcel.record(Other(key="a", n=1))
        ctx.publish(Other(key="a", n=2))
        parcel.record(Other(key="a", n=3))

    async def main():
        async with ModelSession(shop.database.async_engine) as session:
            session.add(parcel := Parcel(id=1))
            parcel.record(Other(key="a", n=0))
            await shop.publish(session, Step(key="a", n=9))
            await session.commit()

    world.start(shop, audit)
    asyncio.run(main())

    world.expect(audit, {"a": [0, 1, 2, 3]})
    assert world.query(shop, "SELECT weight FROM parcel") == [(9,)]


def test_handlers_run_on_the_applications_loop_and_blocking_ones_never_do(world):
    shop, loops = world.service("shop"), []
    blocked, release = threading.Event(), threading.Event()
    world.cleanup.callback(release.set)

    @shop.on(Step, retry=QUICKLY)
    def blocking(event, ctx):
        assert isinstance(ctx.session, Session)
        record(event, ctx, Work(shop, ctx.session))
        ctx.publish(Other(key="a", n=2))
        blocked.set()
        assert release.wait(30) and ctx.attempt > 1

    @shop.on(Other)
    async def awaiting(event, ctx):
        loops.append(asyncio.get_running_loop())
        await ctx.session.execute(EFFECT, {"n": event.n})

    async def main():
        shop.setup()  # blocks this loop, and must not need it
        async with shop.lifespan():
            await in_untouched_session(
                shop.database.async_engine, lambda one: shop.publish(one, Step(key="a", n=1))
            )
            assert await asyncio.to_thread(blocked.wait, 30)
            release.set()
            await asyncio.to_thread(world.expect, shop, {"a": [1, 2]})
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())

    assert world.query(shop, "SELECT count(*) FROM dostavka_journal") == [(1,)]
    assert world.query(shop, "SELECT count(*) FROM dostavka_processes") == [(0,)]


def test_a_url_with_only_blocking_handlers_works(world):
    url = world.stack.url(world.url("shop")).render_as_string(hide_password=False)
    shop = world.service("shop", database=url)
    shop.on(Step)(lambda event, ctx: record(event, ctx, Work(shop, ctx.session)))
    world.start(shop)
    world.publish(world.service("shop"), Step(key="a", n=1))

    world.expect(shop, {"a": [1]})


def test_an_overrunning_handler_is_cancelled_and_leaves_the_process_healthy(world):
    shop, cancelled = world.service("shop"), threading.Event()

    @shop.on(Step, retry=QUICKLY, timeout=1)
    async def handle(event, ctx):
        await ctx.session.execute(EFFECT, {"n": ctx.attempt})
        if ctx.attempt == 1:
            try:
                await asyncio.sleep(600)
            finally:
                cancelled.set()

    runtime = world.start(shop)
    world.publish(shop, Step(key="a", n=0))

    world.expect(shop, {"a": [2]})
    assert cancelled.is_set() and not runtime.stuck.is_set()
    until(lambda: runtime.health().live)


def test_the_library_keeps_the_engines_listeners_and_leaves_its_pool_alone(world):
    engine = create_async_engine(world.stack.url(world.url("shop")))
    seen = set()
    event.listen(engine.sync_engine, "connect", lambda *_: seen.add("connect"))
    event.listen(
        engine.sync_engine,
        "before_cursor_execute",
        lambda *call: seen.add(call[2].split()[2:3] == ["effects"]),
    )
    shop, pool = (
        world.subscriber("shop", database=engine.execution_options(logging_token="shop")),
        engine.pool,
    )
    world.start(shop)
    world.publish(world.service("shop"), Step(key="a", n=1))

    world.expect(shop, {"a": [1]})
    assert {"connect", True} <= seen
    assert engine.pool is pool and pool.checkedin() == pool.checkedout() == 0


def test_a_commit_through_the_driver_commits_nothing(world):
    shop = world.service("shop")

    @shop.on(Step, retry=QUICKLY)
    async def handle(event, ctx):
        await ctx.session.execute(EFFECT, {"n": ctx.attempt})
        if ctx.attempt == 1:
            raw = await (await ctx.session.connection()).get_raw_connection()
            await raw.dbapi_connection.driver_connection.execute("COMMIT")

    world.start(shop)
    world.publish(shop, Step(key="a", n=0))

    world.expect(shop, {"a": [2]})


@on_postgres
def test_wake_ups_are_heard_and_a_lost_connection_is_noticed(world):
    shop, heard = world.service("shop"), []
    connection = world.cleanup.enter_context(contextlib.closing(shop.database.connection("listener")))
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    assert connection.listen(heard.append, 0.05)

    world.query(shop, "SELECT pg_notify('dostavka', 'hello')")
    until(lambda: connection.listen(heard.append, 0.05) and heard)
    world.query(shop, f"SELECT pg_terminate_backend(pid) {others}")

    with pytest.raises(ConnectionLost):
        until(lambda: not connection.listen(heard.append, 0.05))
    assert heard == ["hello"] and connection.listen(heard.append, 0.05)


@on_postgres
def test_a_handler_whose_connection_is_cut_runs_again_and_spends_no_attempt(world):
    shop, runs = world.service("shop"), []

    @shop.on(Step)
    async def handle(event, ctx):
        runs.append(ctx.attempt)
        await ctx.session.execute(EFFECT, {"n": len(runs)})
        if len(runs) == 1:
            await ctx.session.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    world.start(shop)
    world.publish(shop, Step(key="a", n=0))

    world.expect(shop, {"a": [2]})
    assert runs == [1, 1]


@pytest.mark.chaos
@on_postgres
def test_a_default_engine_works_through_a_transaction_pooler(world, postgres):
    pooler = world.cleanup.enter_context(servers.PgBouncer(postgres))
    engine = create_async_engine(world.stack.url(pooler.through(world.url("shop"))))
    shop = world.subscriber("shop", database=engine)
    runtime = world.start(shop)
    events, expected = steps(keys=5, each=20)

    async def publish(key):
        own = [event for event in events if event.key == key]
        for start in range(0, 20, 2):
            async with engine.begin() as connection:
                await shop.publish_many(connection, own[start : start + 2])

    async def main():
        await asyncio.gather(*map(publish, expected))
        await engine.dispose()

    asyncio.run(main())

    world.expect(shop, expected)
    assert world.query(shop, "SELECT count(*) FROM dostavka_journal") == [(0,)]
    assert runtime.health().ready


def test_a_blocking_service_takes_async_sessions_but_not_async_handlers(world_on):
    world = world_on(Blocking("postgresql"))
    shop = world.subscriber("shop")
    engine = create_async_engine(ASYNC[0].url(world.url("shop")))

    async def handle(event, ctx):
        pass

    async def main():
        async with shop.running():
            await in_untouched_session(engine, lambda session: shop.publish(session, Step(key="a", n=1)))
            await asyncio.to_thread(world.expect, shop, {"a": [1]})
        await engine.dispose()

    shop.setup()
    asyncio.run(main())
    with pytest.raises(ConfigurationError, match="AsyncEngine"):
        shop.on(Other)(handle)


def test_a_service_cannot_run_on_an_in_memory_database():
    with pytest.raises(ConfigurationError, match="use a file"):
        Service("shop", database="sqlite+aiosqlite://").start()
