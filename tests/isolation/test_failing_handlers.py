"""A handler that keeps failing is slowed down alone, and its messages still get their verdict."""

import threading

import pytest
from sqlalchemy import make_url

from dostavka import Retry, operations
from tests.isolation.support import (
    MAIN,
    POSTGRESQL,
    call_outside,
    dead,
    expect,
    named,
    on_stacks,
    scalar,
    slow,
    start_with,
    status,
    stays,
)
from tests.waiting import until
from tests.world import QUICKLY, Other, Step, record, steps

# The failure policy is the same on every stack, so `make test` tries it on one.
on_each_integration = on_stacks(named(*MAIN), always=["postgresql"])


def buggy_catalog(world, failures, retry=Retry(delay=0.05)):  # noqa: B008
    """Its handler of `Step` fails for every key but "healthy". Its handler of `Other` works."""
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=retry)
    def handle(step, ctx, work):
        if step.key != "healthy":
            failures.append(step.key)
            raise KeyError("a bug")
        record(step, ctx, work)

    world.on(catalog, Other)(record)
    return catalog


def wait_until_slowed(catalog):
    return until(lambda: status(catalog).tripped_at, 60, "the handler was never slowed down")


@on_each_integration
@pytest.mark.parametrize("restart", [False, slow(True)], ids=["running", "restarted"])
def test_healthy_messages_get_past_those_that_fail_from_a_bug(world, restart):
    catalog = buggy_catalog(world, [])
    runtime = start_with(world, catalog, steps(keys=1200, each=1)[0])
    wait_until_slowed(catalog)
    if restart:
        runtime.stop()
        world.start(buggy_catalog(world, []))

    # Too many to get through in time at the pace of probes.
    world.publish(catalog, *[Other(key=f"other{n}", n=0) for n in range(100)])
    others = {f"other{n}": [0] for n in range(100)}
    world.expect(catalog, others, timeout=15)

    world.publish(catalog, Step(key="healthy", n=0), Step(key="healthy", n=1))
    world.expect(catalog, others | {"healthy": [0, 1]}, timeout=60)


@on_each_integration
def test_another_handlers_successes_do_not_hide_that_one_is_failing(world):
    catalog = buggy_catalog(world, [])
    start_with(world, catalog, steps(keys=40, each=1)[0])

    def is_slowed_amid_traffic():
        world.publish(catalog, *[Other(key=f"other{n}", n=0) for n in range(5)])
        return status(catalog).tripped_at

    until(is_slowed_amid_traffic, 15, "the handler was never slowed down")


@on_each_integration
def test_resume_ends_a_slow_down(world):
    failures = []
    catalog = buggy_catalog(world, failures, Retry(attempts=1000, delay=0.05, factor=1))
    start_with(world, catalog, steps(keys=60, each=1)[0])
    slowed_at = wait_until_slowed(catalog)

    operations.resume(catalog)
    failures.clear()

    # The bug is still there, so the handler may be slowed down again, but only after a burst of new attempts.
    assert status(catalog).tripped_at != slowed_at
    until(lambda: len(set(failures)) >= 20, 5, lambda: f"only {len(set(failures))} keys were tried")


@on_each_integration
@pytest.mark.parametrize("keys", [20, slow(200)])
def test_failing_messages_become_dead_letters_however_many_keys_fail(world, keys):
    failures = []
    catalog = buggy_catalog(world, failures, QUICKLY)
    start_with(world, catalog, steps(keys=keys, each=1)[0])

    until(lambda: status(catalog).dead == keys, 90, lambda: status(catalog))

    assert all(failures.count(key) >= QUICKLY.attempts for key in set(failures))
    world.publish(catalog, Step(key="healthy", n=0))
    world.expect(catalog, {"healthy": [0]})
    until(lambda: status(catalog).tripped_at is None)


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_a_batch_whose_dependency_is_down_is_called_a_few_times_and_then_waits(world):
    catalog, up, transactions = world.service("catalog"), threading.Event(), []

    @world.on(catalog, Step, batch=True, retry=Retry(delay=2))
    def handle(batch, ctx, work):
        transactions.append(scalar(work, "SELECT txid_current()"))
        if not up.is_set():
            raise ConnectionError("the search engine is down")
        for step in batch:
            record(step, ctx, work)

    events, expected = steps(keys=500, each=1)
    start_with(world, catalog, events)
    until(lambda: transactions)

    stays(lambda: len(transactions) <= 40, seconds=1.5)
    up.set()

    expect(world, catalog, expected)
    assert len(set(transactions)) == len(transactions)


@on_each_integration
def test_bad_messages_in_a_batch_die_alone(world):
    catalog, bad = world.service("catalog"), {"k3", "k77", "k150"}

    @world.on(catalog, Step, batch=True, retry=Retry(attempts=2, delay=0.01))
    def handle(batch, ctx, work):
        if any(step.key in bad for step in batch):
            raise ValueError("cannot be indexed")
        for step in batch:
            record(step, ctx, work)

    events, expected = steps(keys=200, each=2)
    start_with(world, catalog, events)

    expect(world, catalog, {key: expected[key] for key in expected.keys() - bad}, dead_keys=bad)


def outlast_idle_limit(world, work):
    backend = scalar(work, "SELECT pg_backend_pid()")
    while world.query(work.service, f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend}"):
        call_outside(work, 0.05)


def check_that_it_spends_attempts(world, catalog, overrun):
    outside_calls = []

    @world.on(catalog, Step, retry=Retry(attempts=2, delay=0.01))
    def handle(step, ctx, work):
        record(step, ctx, work)
        outside_calls.append(ctx.attempt)
        overrun(work)

    start_with(world, catalog, [Step(key="a", n=0)])

    until(lambda: dead(catalog) or len(outside_calls) > 2)
    assert outside_calls == [1, 2]
    assert world.effects(catalog) == {}


@on_stacks(POSTGRESQL, always=["asyncpg"])
@pytest.mark.parametrize("queries_again", [False, slow(True)], ids=["then_commits", "then_queries"])
def test_a_handler_that_outlasts_the_databases_idle_limit_spends_an_attempt(world, queries_again):
    catalog = world.service("catalog")
    database = make_url(world.url("catalog")).database
    world.query(catalog, f"ALTER DATABASE {database} SET idle_in_transaction_session_timeout = 500")

    def overrun(work):
        outlast_idle_limit(world, work)
        if queries_again:
            work.execute("SELECT 1")

    check_that_it_spends_attempts(world, catalog, overrun)


@on_stacks(POSTGRESQL, always=["postgresql", "asyncpg"])
def test_a_handler_that_outlasts_an_idle_limit_of_its_own_spends_an_attempt(world):
    def overrun(work):
        work.execute("SET LOCAL idle_in_transaction_session_timeout = 100")
        outlast_idle_limit(world, work)

    check_that_it_spends_attempts(world, world.service("catalog"), overrun)


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_a_handler_that_outlasts_the_statement_limit_spends_an_attempt(world):
    def overrun(work):
        work.execute("SET LOCAL statement_timeout = 50")
        work.execute("SELECT pg_sleep(10)")

    check_that_it_spends_attempts(world, world.service("catalog"), overrun)
