"""What is particular to psycopg2. The conformance suite has the rest."""

import pytest
from psycopg2.extras import RealDictCursor
from sqlalchemy import create_engine, event, text

from dostavka import Service
from tests.stacks import PSYCOPG2, Work
from tests.waiting import until
from tests.world import Step, World, record, steps


@pytest.fixture
def world(namespace, new_database):
    world = World(PSYCOPG2, None, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.mark.parametrize("watches_pool", [False, True])
def test_rows_stream_and_the_server_has_nothing_to_warn_of(world, watches_pool):
    service, connections = world.service("shop"), []
    event.listen(service.database.engine, "connect", lambda connection, _: connections.append(connection))
    if watches_pool:
        event.listen(service.database.engine, "checkin", lambda *_: None)

    @service.on(Step)
    def stream(message, ctx):
        streamed = {"stream_results": True}
        rows = ctx.session.execute(text("SELECT generate_series(1, 3)"), execution_options=streamed)
        assert rows.scalars().all() == [1, 2, 3]
        record(message, ctx, Work(service, ctx.session))

    world.start(service)
    for start in (0, 5):
        events, effects = steps(3, 5, start)
        world.publish(service, *events)
        world.expect(service, effects)

    assert [notice for one in connections for notice in one.notices if notice.startswith("WARNING")] == []


def test_the_librarys_statements_keep_their_percent_signs_and_their_kind_of_rows(world):
    url = PSYCOPG2.url(world.url("shop"))
    engine = create_engine(url)
    world.cleanup.callback(engine.dispose)
    engine.connect().close()  # SQLAlchemy's own first statements need tuples
    event.listen(
        engine, "checkout", lambda connection, *_: setattr(connection, "cursor_factory", RealDictCursor)
    )
    connection = Service("shop", database=engine).database.connection()

    assert connection.run(lambda sql: sql.rows("SELECT '5%', CAST('a' AS bytea)")) == [("5%", b"a")]


def test_another_process_is_woken(world):
    service, other, heard = world.service("shop"), world.service("shop"), []
    listener = service.database.connection("listener")
    world.cleanup.callback(listener.close)
    assert listener.listen(heard.append, 0)

    other.database.connection().run(lambda sql: sql.script("NOTIFY dostavka, 'wake up'"))

    until(lambda: listener.listen(heard.append, 1) and heard == ["wake up"])
