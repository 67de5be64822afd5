"""Each message has a transaction of its own, and the library works under whatever a handler sets in it."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Mapped, mapped_column

from dostavka import RecordsEvents, Retry
from tests.isolation.support import (
    ONCE,
    POSTGRESQL,
    SERVERS,
    Base,
    call_outside,
    expect,
    named,
    on_stacks,
    scalar,
    slow,
    start_with,
    with_session,
)
from tests.waiting import until
from tests.with_django.stack import DJANGO
from tests.world import Other, Step, record, steps


class Account(RecordsEvents, Base):
    """The SQLAlchemy twin of the Django tests' model, on the same table."""

    __tablename__ = "with_django_account"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


def save_account(world, work, name, event):
    """Save an entity that has recorded an event."""
    if world.stack in DJANGO:
        from tests.with_django import models

        account = models.Account(name=name)
        account.record(event)
        account.save(using=work.alias)
    else:
        account = Account(name=name)
        account.record(event)
        work.session.add(account)
        with_session(work, lambda session: session.flush())


def create_stock(world, service, rows):
    world.query(service, "CREATE TABLE stock (id integer PRIMARY KEY, sold integer)")
    world.query(service, "INSERT INTO stock VALUES " + ", ".join(f"({row}, 0)" for row in range(rows)))


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_nothing_local_to_a_transaction_reaches_the_next_message(world):
    catalog, transactions, inherited = world.service("catalog", connections=1), set(), set()
    leftovers = """
        SELECT concat_ws(' ',
            nullif(current_setting('app.tenant', true), ''),
            to_regclass('pg_temp.scratch'),
            (SELECT min(name) FROM pg_cursors WHERE name = 'report'),
            (SELECT min(locktype) FROM pg_locks WHERE pid = pg_backend_pid() AND objid = 4242)
        )
    """

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        inherited.add(scalar(work, leftovers))
        transactions.add(scalar(work, "SELECT txid_current()"))
        work.execute("SET LOCAL app.tenant = 'acme'")
        work.execute("CREATE TEMPORARY TABLE scratch (n int) ON COMMIT DROP")
        work.execute("DECLARE report CURSOR FOR SELECT 1")
        work.execute("SELECT pg_advisory_xact_lock(4242)")
        record(step, ctx, work)

    events, expected = steps(keys=2, each=5)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert inherited == {""}
    assert len(transactions) == len(events)


@on_stacks(POSTGRESQL)
def test_a_handler_may_begin_by_setting_its_isolation_level(world):
    catalog, levels = world.service("catalog", connections=1), {}

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        if step.n % 2:
            work.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        levels[step.n] = scalar(work, "SHOW transaction_isolation")
        record(step, ctx, work)

    events, expected = steps(keys=1, each=6)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert list(levels.values()) == ["read committed", "serializable"] * 3


@on_stacks(POSTGRESQL)
@pytest.mark.parametrize("setting", ["role", "search_path"])
def test_a_handler_publishes_and_commits_under_its_own_role_or_search_path(world, role, setting):
    catalog, before, after = world.service("catalog", connections=1), set(), set()
    # The role and its schema have one name, which is the value of either setting.
    world.query(
        catalog,
        f"""
        CREATE SCHEMA {role} AUTHORIZATION {role};
        CREATE TABLE {role}.with_django_account (id serial PRIMARY KEY, name text);
        ALTER TABLE {role}.with_django_account OWNER TO {role}
        """,
    )

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        before.add(scalar(work, f"SHOW {setting}"))
        work.execute(f"SET LOCAL {setting} = {role}")
        ctx.publish(Other(key="published", n=step.n))
        ctx.publish(Other(key="delayed", n=step.n), delay=600, id=f"delayed-{step.n}")
        save_account(world, work, f"account {step.n}", Other(key="recorded", n=step.n))
        assert work.call("cancel", f"delayed-{step.n}")
        after.add(scalar(work, f"SHOW {setting}"))

    world.on(catalog, Other, retry=ONCE)(record)
    start_with(world, catalog, steps(keys=1, each=3)[0])

    expect(world, catalog, {"published": [0, 1, 2], "recorded": [0, 1, 2]})
    assert world.query(catalog, f"SELECT count(*) FROM {role}.with_django_account") == [(3,)]
    assert after == {role}
    assert role not in before


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_a_deferred_trigger_runs_under_the_role_that_the_handler_set(world, role):
    """The library needs its own role for the receipt, and must not lend it to the handler's last checks."""
    catalog = world.service("catalog")
    world.query(
        catalog,
        """
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO effects (subscription, effect_key, n) VALUES ('audit', current_user, NEW.n);
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON effects INITIALLY DEFERRED
            FOR EACH ROW WHEN (NEW.subscription = 'catalog') EXECUTE FUNCTION audit()
        """,
    )

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        work.execute(f"SET LOCAL ROLE {role}")
        record(step, ctx, work)

    events, expected = steps(keys=1, each=2)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert world.effects(catalog, "audit") == {role: [0, 1]}


@on_stacks(SERVERS, always=["postgresql"])
def test_a_messages_row_locks_are_free_while_the_next_handler_runs(world, release):
    catalog, entered = world.service("catalog"), threading.Event()
    create_stock(world, catalog, rows=6)

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        work.execute("UPDATE stock SET sold = 1 WHERE id = :id", id=step.n)
        if step.n == 5:
            entered.set()
            work.wait(release)

    start_with(world, catalog, steps(keys=1, each=6)[0])
    until(entered.is_set)

    unlocked = world.query(catalog, "SELECT id, sold FROM stock ORDER BY id FOR UPDATE SKIP LOCKED")
    assert unlocked == [(row, 1) for row in range(5)]


@on_stacks(SERVERS, always=["postgresql"])
def test_web_requests_that_lock_rows_in_order_never_deadlock_with_handlers(world):
    catalog, chance, done = world.service("catalog"), random.Random(1), threading.Event()
    create_stock(world, catalog, rows=50)
    events = [Step(key=f"k{index}", n=chance.randrange(50)) for index in range(300)]
    runs = []

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        runs.append(step.key)
        work.execute("UPDATE stock SET sold = sold + 1 WHERE id = :id", id=step.n)

    def serve_requests():
        while not done.is_set():
            with world.engine(catalog).begin() as connection:
                for row in sorted(chance.sample(range(50), 2)):
                    connection.execute(text("SELECT 1 FROM stock WHERE id = :id FOR UPDATE"), {"id": row})

    with ThreadPoolExecutor() as pool:
        servers = [pool.submit(serve_requests) for _ in range(2)]
        try:
            start_with(world, catalog, events)
            until(lambda: world.query(catalog, "SELECT sum(sold) FROM stock") == [(len(events),)], 60)
        finally:
            done.set()

    assert [server.exception() for server in servers] == [None, None]
    assert len(runs) == len(events), "a handler lost a deadlock, and ran again"


@on_stacks(POSTGRESQL)
@pytest.mark.parametrize(
    "change", ["ALTER name TYPE varchar(200)", slow("ADD price integer")], ids=["widened", "added"]
)
def test_a_changed_column_costs_running_handlers_one_attempt_at_most(world, change):
    catalog = world.service("catalog", connections=4)
    world.query(catalog, "CREATE TABLE products AS SELECT CAST('tea' AS varchar(20)) AS name")

    @world.on(catalog, Step, retry=Retry(attempts=2, delay=0.01))
    def handle(step, ctx, work):
        # Often and slowly enough that every connection of the pool prepares the statement.
        for _ in range(6):
            scalar(work, "SELECT * FROM products")
        call_outside(work, 0.02)
        record(step, ctx, work)

    events, expected = steps(keys=8, each=3)
    start_with(world, catalog, events)
    expect(world, catalog, expected)

    world.query(catalog, f"ALTER TABLE products {change}")

    # One message alone could meet a stale connection at each of its attempts.
    world.publish(catalog, Step(key="first", n=0))
    expect(world, catalog, expected | {"first": [0]})
    events, expected = steps(keys=8, each=1, start=3)
    world.publish(catalog, *events)
    expect(world, catalog, expected | {"first": [0]})


@on_stacks(named("postgresql", "django_postgresql"))
def test_setting_the_isolation_level_too_late_fails_and_undoes_nothing_in_silence(world):
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        is_django = world.stack in DJANGO
        driver = (
            work.session.connection if is_django else work.session.connection().connection.driver_connection
        )
        driver.execute("INSERT INTO effects (subscription, effect_key, n) VALUES ('catalog', 'a', 0)")
        work.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")

    start_with(world, catalog, [Step(key="a", n=0)])

    expect(world, catalog, {}, dead_keys=["a"], timeout=10)
