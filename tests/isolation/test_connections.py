"""How many connections and threads a process takes, when it takes them, and what it does when it cannot."""

import contextlib
import sqlite3
import threading
import time

import pytest
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.orm import sessionmaker

from dostavka import operations
from tests import servers
from tests.isolation.support import (
    ONCE,
    POSTGRESQL,
    SERVERS,
    SQLALCHEMY,
    call_outside,
    expect,
    named,
    new_engine,
    on_stacks,
    scalar,
    slow,
    start_with,
)
from tests.waiting import until
from tests.world import Step, record, steps

OTHER_CONNECTIONS = """
    SELECT state FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'
"""


@on_stacks(SQLALCHEMY)
def test_a_handler_takes_no_connection_until_it_uses_the_database(world, release):
    catalog, waiting = world.service("catalog", connections=1), []

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        if step.key != "quick":
            waiting.append(ctx.session)
            work.wait(release)
        record(step, ctx, work)

    events, expected = steps(keys=20, each=1)
    start_with(world, catalog, events)
    until(lambda: len(waiting) == 20, 10, lambda: f"only {len(waiting)} handlers run at once")

    world.publish(catalog, Step(key="quick", n=0))
    expect(world, catalog, {"quick": [0]})
    release.set()
    expect(world, catalog, expected | {"quick": [0]})


@on_stacks(named("sqlite", "aiosqlite"), always=["sqlite", "aiosqlite"])
def test_a_handler_that_has_not_used_sqlite_leaves_its_write_lock_free(world, release):
    catalog, entered = world.service("catalog"), threading.Event()

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        if step.n == 2:
            entered.set()
            work.wait(release)
        record(step, ctx, work)

    start_with(world, catalog, steps(keys=1, each=3)[0])
    until(entered.is_set)

    with contextlib.closing(sqlite3.connect(make_url(world.url("catalog")).database, timeout=3)) as request:
        request.execute("INSERT INTO effects (subscription, effect_key, n) VALUES ('catalog', 'request', 0)")
        request.commit()
    release.set()
    expect(world, catalog, {"k0": [0, 1, 2], "request": [0]})


@on_stacks(SERVERS, always=["postgresql"])
def test_all_subscriptions_together_hold_no_more_than_the_services_connections(world):
    catalog, holding, peaks, used = world.service("catalog", connections=3), set(), [], set()
    own_id = "SELECT pg_backend_pid()" if world.stack.dialect == "postgresql" else "SELECT connection_id()"
    names = ["search", "audit", "mail"]

    def handle(step, ctx, work):
        connection = scalar(work, own_id)
        used.add(connection)
        holding.add(connection)
        peaks.append(len(holding))
        call_outside(work, 0.03)
        record(step, ctx, work)
        holding.remove(connection)

    for name in names:
        world.on(catalog, Step, subscription=name, retry=ONCE)(handle)
    events, expected = steps(keys=10, each=2)
    start_with(world, catalog, events)

    for name in names:
        expect(world, catalog, expected, subscription=name)
    assert max(peaks) == 3
    assert len(used) == 3


@on_stacks(SERVERS, always=["postgresql"])
def test_waiting_for_a_free_connection_does_not_fail_a_handler(world):
    """Each handler is far within its time limit, and the line for the one connection is longer than that."""
    catalog = world.service("catalog", connections=1)

    @world.on(catalog, Step, retry=ONCE, timeout=1)
    def handle(step, ctx, work):
        record(step, ctx, work)
        call_outside(work, 0.08)

    events, expected = steps(keys=25, each=1)
    runtime = start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert runtime.health().live


@on_stacks(named("postgresql"))
def test_handlers_leave_the_applications_pool_to_its_requests(world, release):
    engine = create_engine(world.url("catalog"), pool_size=1, max_overflow=0, pool_timeout=3)
    world.cleanup.callback(engine.dispose)
    sessions, entered = sessionmaker(engine), []
    catalog = world.service("catalog", database=sessions)

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        entered.append(step)
        work.wait(release)

    start_with(world, catalog, steps(keys=3, each=1)[0])
    until(lambda: len(entered) == 3, 10)

    with sessions.begin() as request:
        assert request.scalar(text("SELECT count(*) FROM effects")) == 0


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_an_idle_service_leaves_no_transaction_open(world):
    catalog = world.subscriber()
    events, expected = steps(keys=10, each=5)
    start_with(world, catalog, events)
    expect(world, catalog, expected)

    until(lambda: set(world.query(catalog, OTHER_CONNECTIONS)) == {("idle",)}, 5)


@on_stacks(POSTGRESQL, always=["postgresql"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("CONNECTION LIMIT 0", "too many connections"),
        ("PASSWORD 'rotated'", "password authentication failed"),
    ],
    ids=["limit", "password"],
)
def test_a_process_that_cannot_connect_its_handlers_says_so_and_gives_up_its_work(world, role, change, cause):
    healthy, backends = world.service("catalog"), set()
    world.query(healthy, f"ALTER ROLE {role} LOGIN PASSWORD 'first'; GRANT ALL ON SCHEMA public TO {role}")
    url = make_url(world.url("catalog")).set(username=role, password="first")
    locked_out = world.service("catalog", database=new_engine(world, url))

    def handle(step, ctx, work):
        backends.add(scalar(work, "SELECT pg_backend_pid()"))
        record(step, ctx, work)

    for instance in (healthy, locked_out):
        world.on(instance, Step, retry=ONCE)(handle)
    runtime = start_with(world, locked_out, [Step(key="first", n=0)])
    expect(world, healthy, {"first": [0]})

    # Connections that are open stay open, but for the handlers' own.
    world.query(healthy, f"ALTER ROLE {role} {change}")
    for backend in list(backends):
        world.query(healthy, f"SELECT pg_terminate_backend({backend})")
    events, expected = steps(keys=30, each=2)
    world.publish(healthy, *events)

    def errors():
        return [finding.text for finding in operations.doctor(healthy) if finding.level == "error"]

    until(lambda: cause in str(runtime.health().problems), 15, runtime.health)
    until(lambda: cause in str(errors()), 15, errors)
    assert not runtime.health().ready

    world.start(healthy)
    expect(world, healthy, expected | {"first": [0]})


def check_fifty_subscriptions(world, python, messages):
    catalog, app = world.service("catalog"), "tests.isolation.apps.fifty:service"
    started = time.monotonic()
    setup = python(world, "-m", "dostavka", "setup", app)
    # Far above what it takes, and far below a pause for each subscription.
    assert setup.wait(40) == 0, setup.output
    setup_seconds = time.monotonic() - started

    process = python(world, "-m", "dostavka", "run", app)
    process.wait_for("catalog is running")
    world.publish(catalog, *steps(keys=messages, each=1)[0])
    counts = []

    def all_handled():
        counts.append(len(world.query(catalog, OTHER_CONNECTIONS)))
        return world.query(catalog, "SELECT count(*) FROM effects") == [(50 * messages,)]

    until(all_handled, 90, lambda: process.output)
    [(threads,)] = world.query(catalog, "SELECT max(n) FROM effects")
    print(f"\nsetup {setup_seconds:.1f} s; at most {max(counts)} connections and {threads} threads")
    assert max(counts) < 20
    assert threads < 60


@on_stacks(POSTGRESQL, always=["postgresql"])
@pytest.mark.parametrize("messages", [4, slow(40)])
def test_fifty_subscriptions_share_connections_and_threads(world, python, messages):
    check_fifty_subscriptions(world, python, messages)


@on_stacks(named("postgresql"), always=())
def test_fifty_subscriptions_at_a_broker_share_connections_and_threads(world_with_broker, python):
    for index in range(50):
        servers.forget_later(world_with_broker.broker, f"{world_with_broker.namespace}.part{index}")
    check_fifty_subscriptions(world_with_broker, python, messages=40)
