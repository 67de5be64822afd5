"""On psycopg, what a handler publishes travels with its commit. It must fare as if it had been written at once."""

import contextlib

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from dostavka import Retry
from dostavka.testing import Harness
from tests.isolation.support import ONCE, dead, named, on_stacks
from tests.waiting import until
from tests.world import Other, Step, record

pytestmark = on_stacks(named("postgresql"))

LATEST_NUMBER = "SELECT last_value FROM dostavka_outbox_seq_seq"


class Undo(Exception):
    pass


def other(n, key="a"):
    return Other(key=key, n=n)


def published_by(world, catalog, handle):
    """Handle one message. Returns the numbers of the events that came of it, in order for each key."""
    catalog.on(Step, retry=ONCE)(handle)
    world.on(catalog, Other)(record)
    with Harness(catalog) as harness:
        world.publish(catalog, Step(key="step", n=0))
        harness.drain(raising=False)
    return world.effects(catalog)


def test_the_last_messages_are_written_with_the_commit_and_its_text_does_not_show_them(world):
    catalog, written_early = world.service("catalog"), []
    catalog.setup()
    world.query(
        catalog,
        """
        CREATE TABLE statements (statement text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO statements VALUES (current_query());
            RETURN NULL;
        END $$;
        CREATE TRIGGER note AFTER INSERT ON dostavka_outbox FOR EACH ROW EXECUTE FUNCTION note()
        """,
    )
    key = "O'Brien \\ 100% é"

    def handle(step, ctx):
        ctx.session.execute(text("SELECT 1"))
        before = world.query(catalog, LATEST_NUMBER)
        ctx.publish(other(0, key))
        ctx.publish_many([other(1, key), other(2, key)])
        written_early.append(world.query(catalog, LATEST_NUMBER) != before)

    assert published_by(world, catalog, handle) == {key: [0, 1, 2]}
    assert written_early == [False]
    statements = world.query(catalog, "SELECT statement FROM statements")
    assert len(statements) == 4
    assert "Brien" not in str(statements)


def savepoint_of_the_session(ctx):
    with contextlib.suppress(Undo), ctx.session.begin_nested():
        ctx.publish(other(-1))
        raise Undo


def savepoint_in_sql(ctx):
    ctx.session.execute(text("SAVEPOINT in_sql"))
    ctx.publish(other(-1))
    ctx.session.execute(text("ROLLBACK TO in_sql"))


def savepoint_on_the_drivers_cursor(ctx):
    cursor = ctx.session.connection().connection.cursor()
    cursor.execute("SAVEPOINT unseen")
    ctx.publish(other(-1))
    cursor.execute("ROLLBACK TO unseen")


def savepoint_of_the_driver(ctx):
    with contextlib.suppress(Undo), ctx.session.connection().connection.driver_connection.transaction():
        ctx.publish(other(-1))
        raise Undo


def cancelling(ctx):
    assert ctx.cancel(ctx.publish(other(-1), delay=0))


@pytest.mark.parametrize(
    "publish_and_undo",
    [
        savepoint_of_the_session,
        savepoint_in_sql,
        savepoint_on_the_drivers_cursor,
        savepoint_of_the_driver,
        cancelling,
    ],
)
def test_only_the_message_that_is_undone_is_left_out(world, publish_and_undo):
    def handle(step, ctx):
        ctx.publish(other(0))
        publish_and_undo(ctx)
        ctx.publish(other(1))

    assert published_by(world, world.service("catalog"), handle) == {"a": [0, 1]}


def test_they_keep_their_place_among_messages_that_are_written_at_once(world):
    catalog = world.service("catalog")

    def handle(step, ctx):
        ctx.publish(other(0))
        ctx.publish_many(map(other, range(1, 10)))
        ctx.publish(other(10))
        catalog.publish(ctx.session, other(11))

    assert published_by(world, catalog, handle) == {"a": list(range(12))}


def test_they_are_written_whatever_the_role_and_the_handlers_last_checks_still_run_under_it(world, role):
    catalog = world.service("catalog")
    world.query(
        catalog,
        """
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO effects (subscription, effect_key, n) VALUES ('audit', current_user, NEW.n);
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON effects INITIALLY DEFERRED
            FOR EACH ROW WHEN (NEW.subscription = 'watched') EXECUTE FUNCTION audit()
        """,
    )

    def handle(step, ctx):
        ctx.session.execute(text(f"SET LOCAL ROLE {role}"))
        ctx.session.execute(
            text("INSERT INTO effects (subscription, effect_key, n) VALUES ('watched', 'a', 7)")
        )
        ctx.session.execute(text("SET LOCAL search_path = pg_catalog, public"))
        ctx.publish(other(0))
        ctx.publish(other(1, "delayed"), delay=0)

    assert published_by(world, catalog, handle) == {"a": [0], "delayed": [1]}
    assert world.effects(catalog, "audit") == {role: [7]}


@pytest.mark.parametrize("hides_error", [False, True])
def test_one_that_cannot_be_written_fails_the_attempt_and_the_next_attempt_works(world, hides_error):
    catalog = world.service("catalog", connections=1)
    catalog.setup()
    world.query(catalog, "ALTER TABLE dostavka_outbox ADD CHECK (message_key <> 'attempt 1')")

    @catalog.on(Step, retry=Retry(attempts=2, delay=0.01))
    def handle(step, ctx):
        insert = "INSERT INTO effects (subscription, effect_key, n) VALUES ('catalog', 'handled', :n)"
        ctx.session.execute(text(insert), {"n": ctx.attempt})
        ctx.publish(other(0, f"attempt {ctx.attempt}"))
        if hides_error:
            with contextlib.suppress(DBAPIError), ctx.session.begin_nested():
                ctx.session.execute(text("SELECT 1"))

    world.on(catalog, Other)(record)
    world.start(catalog)
    world.publish(catalog, Step(key="step", n=0))

    world.expect(catalog, {"handled": [2], "attempt 2": [0]})


def test_a_connection_that_the_server_ends_for_sitting_idle_costs_the_attempt(world):
    catalog = world.service("catalog")

    @catalog.on(Step, retry=ONCE)
    def handle(step, ctx):
        pid = ctx.session.scalar(text("SELECT pg_backend_pid()"))
        ctx.session.execute(text("SET LOCAL idle_in_transaction_session_timeout = 200"))
        ctx.publish(other(0))
        until(lambda: not world.query(catalog, "SELECT 1 FROM pg_stat_activity WHERE pid = :pid", pid=pid))

    world.start(catalog)
    world.publish(catalog, Step(key="step", n=0))

    assert list(until(lambda: dead(catalog))) == ["step"]
    assert world.query(catalog, LATEST_NUMBER) == [(1,)]
