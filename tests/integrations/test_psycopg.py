"""Publishing on plain psycopg connections, and a chosen PostgreSQL schema."""

import asyncio
import contextlib

import psycopg
import pytest
from psycopg.rows import dict_row

from dostavka.errors import SchemaError, TransactionError
from tests.docs import Page
from tests.stacks import ASYNC, Blocking
from tests.waiting import until
from tests.world import QUICKLY, Rollback, Step, record


def dsn(url):
    return url.replace("+psycopg", "")


@pytest.fixture
def world(world_on):
    return world_on(Blocking("postgresql"))


def test_messages_share_the_transaction_and_wake_the_relay_after_it(world, monkeypatch):
    shop, woken = world.subscriber("shop"), []
    shop.setup()
    with (
        monkeypatch.context() as patch,
        psycopg.connect(dsn(world.url("shop")), row_factory=dict_row) as connection,
    ):
        patch.setattr(shop, "wake_relay", lambda: woken.append(world.count(shop, "outbox")))
        shop.publish_many(connection, [Step(key="a", n=1), Step(key="a", n=2)])
        with contextlib.suppress(Rollback), connection.transaction():
            shop.publish(connection, Step(key="a", n=-1))
            raise Rollback
        assert shop.cancel(connection, shop.publish(connection, Step(key="a", n=-2), delay=0)) is True
        connection.commit()
        assert woken == [2]
        shop.publish(connection, Step(key="a", n=-3))
        connection.rollback()
        connection.autocommit = True
        with pytest.raises(TransactionError, match="autocommit"):
            shop.publish(connection, Step(key="a", n=-4))
        with connection.transaction():
            shop.publish(connection, Step(key="a", n=3))
    world.start(shop)

    world.expect(shop, {"a": [1, 2, 3]})


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_write_that_nobody_awaits_is_written_in_its_place(world):
    shop = world.subscriber("shop")
    world.start(shop)

    async def main():
        async with await psycopg.AsyncConnection.connect(dsn(world.url("shop"))) as connection:
            shop.publish(connection, Step(key="a", n=1))
            await connection.commit()
            assert await shop.publish(connection, Step(key="a", n=2), id="two") == "two"
            with contextlib.suppress(Rollback):
                async with connection.transaction():
                    shop.publish(connection, Step(key="a", n=-1))
                    raise Rollback
            ids = await asyncio.gather(
                *(shop.publish(connection, Step(key="a", n=n), id=f"{n}") for n in (3, 4))
            )
            assert ids == ["3", "4"]
            shop.publish(connection, Step(key="a", n=5))

    asyncio.run(main())

    world.expect(shop, {"a": [1, 2, 3, 4, 5]})


def test_another_database_missing_tables_and_a_pipeline_are_refused(world, new_database):
    shop, event = world.service("shop"), Step(key="a", n=0)
    with (
        psycopg.connect(dsn(new_database("postgresql"))) as other,
        pytest.raises(TransactionError, match="outbox"),
    ):
        shop.publish(other, event)
    with psycopg.connect(dsn(world.url("shop"))) as connection:
        with connection.pipeline(), pytest.raises(TransactionError, match="pipeline"):
            shop.publish(connection, event)
        with pytest.raises(SchemaError, match="dostavka setup"):
            shop.publish(connection, event)


@pytest.mark.parametrize("stack", [Blocking("postgresql"), ASYNC[0]], ids=lambda stack: stack.name)
def test_a_chosen_schema_holds_every_table_through_retries_and_delays(world_on, stack):
    world = world_on(stack)
    shop = world.service("shop", schema="Our-mail")

    @world.on(shop, Step, retry=QUICKLY, revision="n")
    def handle(event, ctx, work):
        record(event, ctx, work)
        assert ctx.attempt == 2
        if event.n == 1:
            ctx.publish(Step(key="a", n=3), delay=0)

    world.start(shop, shop)
    world.publish(shop, Step(key="a", n=1), Step(key="a", n=2))

    world.expect(shop, {"a": [1, 2, 3]})
    found = world.query(shop, "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'dostavka%'")
    assert found == [("Our-mail",)]


def test_the_manuals_programs_run(world, tmp_path, capfd):
    page = Page("databases.md", tmp_path, DATABASE_URL=dsn(world.url("shop")), SCHEMA="messaging")
    page.run("dostavka", "setup", "app:service")
    page.run("python", "place.py")

    with page.start("dostavka", "run", "app:service"):
        handled = "SELECT sum(messages) FROM messaging.dostavka_handled"
        until(lambda: world.query(world.service("shop"), handled) == [(2,)], 90)

    assert capfd.readouterr().out.count("placed") == 2
    page.run("dostavka", "status", "app:service")
