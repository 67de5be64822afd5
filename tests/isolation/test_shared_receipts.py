"""Quick handlers that never use the database have their receipts written together."""

import threading
from collections import Counter, defaultdict

import pytest

from dostavka import operations
from dostavka.handling import shared_receipts
from tests.isolation.support import ONCE, dead, named, on_stacks, start_with
from tests.waiting import until
from tests.world import Step, record, steps

BLOCKING = named("postgresql", "sqlite", "mysql", "psycopg2")
on_blocking_stacks = on_stacks(BLOCKING, always=["postgresql", "sqlite", "mysql"])
on_postgresql = on_stacks(named("postgresql"))


@pytest.fixture(autouse=True)
def every_handler_is_quick(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr(shared_receipts, "QUICK", 60.0)


def receipt_sizes(world, service):
    return [size for (size,) in world.query(service, "SELECT messages FROM dostavka_handled")]


def wait_for_receipts(world, service, count):
    until(lambda: sum(receipt_sizes(world, service)) == count, 30, lambda: receipt_sizes(world, service))


@pytest.fixture
def shared_writes(monkeypatch):
    """The ids of the messages in each receipt that was to be shared. `before` is called with them first."""

    class Writes(list):
        def before(self, ids):
            pass

    writes, write = Writes(), shared_receipts.SharedReceipts.write

    def note_and_write(self, finished):
        writes.append(ids := [context.id for _, context in finished])
        writes.before(ids)
        return write(self, finished)

    monkeypatch.setattr(shared_receipts.SharedReceipts, "write", note_and_write)
    return writes


@on_blocking_stacks
def test_a_keys_next_message_waits_for_the_shared_receipt_of_the_one_before(world, shared_writes):
    service, ids = world.service("catalog"), defaultdict(list)
    seen = defaultdict(list)

    @service.on(Step, retry=ONCE)
    def note(step, ctx):
        for earlier in ids[step.key][-1:]:
            assert not world.query(service, "SELECT 1 FROM dostavka_inbox WHERE id = :id", id=earlier)
        ids[step.key].append(ctx.id)
        seen[step.key].append(step.n)

    events, expected = steps(keys=20, each=5)
    start_with(world, service, events)

    until(lambda: dead(service) or sum(receipt_sizes(world, service)) == len(events))
    assert dead(service) == {}
    assert seen == expected
    assert max(map(len, shared_writes)) > 1
    assert all(operations.has_handled(service, of_key[-1]) for of_key in ids.values())


@on_postgresql
@pytest.mark.parametrize(("concurrency", "group", "most"), [(5, 60, 5), (32, 4, 4), (32, 1, 0)])
def test_no_more_share_a_receipt_than_concurrency_and_group_allow(
    world, shared_writes, concurrency, group, most
):
    service = world.service("catalog", concurrency=concurrency)
    service.on(Step, group=group)(lambda step, ctx: None)
    events, _ = steps(keys=100, each=1)
    start_with(world, service, events)

    wait_for_receipts(world, service, len(events))
    assert bool(shared_writes) == bool(most)
    assert max(map(len, shared_writes), default=0) <= most


@on_postgresql
@pytest.mark.parametrize("reason", ["slow", "statement", "hook", "middleware"])
def test_any_other_handler_commits_its_own_receipt(world, shared_writes, monkeypatch, reason):
    service = world.service("catalog")
    if reason == "slow":
        monkeypatch.setattr(shared_receipts, "QUICK", 0.0)
    if reason == "middleware":
        service.use(lambda ctx: threading.Lock())

    @world.on(service, Step)
    def handle(step, ctx, work):
        if reason == "statement":
            record(step, ctx, work)
        if reason == "hook":
            ctx.on_commit(lambda: None)

    events, _ = steps(keys=30, each=1)
    start_with(world, service, events)

    wait_for_receipts(world, service, len(events))
    assert shared_writes == []


@on_blocking_stacks
def test_a_message_that_is_taken_away_makes_no_other_run_again(world, shared_writes):
    service, calls, taken = world.service("catalog"), Counter(), []
    service.on(Step)(lambda step, ctx: calls.update([ctx.id]))

    def take_one_away(ids):
        if len(ids) > 2 and not taken:
            taken.append(ids[1])
            world.query(service, "DELETE FROM dostavka_inbox WHERE id = :id", id=ids[1])

    shared_writes.before = take_one_away
    events, _ = steps(keys=50, each=1)
    start_with(world, service, events)

    until(lambda: taken and world.count(service, "inbox") == 0)
    wait_for_receipts(world, service, len(events) - 1)
    assert set(calls.values()) == {1}


@on_postgresql
def test_a_lost_receipt_runs_its_messages_again_with_no_attempt_spent(world):
    service, calls = world.service("catalog"), Counter()
    service.on(Step, retry=ONCE)(lambda step, ctx: calls.update([ctx.id]))
    service.setup()
    # A sequence is not rolled back, so only the first shared receipt ends its connection.
    world.query(
        service,
        """CREATE SEQUENCE cuts;
        CREATE FUNCTION cut() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('cuts') = 1 THEN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(5); END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER cut BEFORE INSERT ON dostavka_handled FOR EACH ROW
        WHEN (NEW.messages > 1 AND current_query() NOT LIKE '%unflushed%') EXECUTE FUNCTION cut()""",
    )
    events, _ = steps(keys=50, each=2)
    start_with(world, service, events)

    until(lambda: dead(service) or sum(receipt_sizes(world, service)) == len(events))
    assert dead(service) == {}
    assert set(calls.values()) == {1, 2}


@on_postgresql
def test_a_slow_handler_does_not_keep_earlier_receipts_back(world, release):
    service, quick_ids = world.service("catalog"), []

    @service.on(Step, retry=ONCE)
    def handle(step, ctx):
        if step.key == "k5":
            release.wait(60)
        else:
            quick_ids.append(ctx.id)

    events, _ = steps(keys=10, each=1)
    start_with(world, service, events)

    wait_for_receipts(world, service, len(events) - 1)
    assert len(quick_ids) == len(events) - 1


@on_blocking_stacks
def test_a_stop_writes_the_receipts_of_all_that_has_run(world):
    service, calls = world.service("catalog"), []
    is_under_way = threading.Event()

    @service.on(Step)
    def note(step, ctx):
        calls.append(ctx.id)
        if len(calls) == 40:
            is_under_way.set()

    events, _ = steps(keys=1000, each=1)
    runtime = start_with(world, service, events)
    assert is_under_way.wait(30)
    runtime.stop()

    assert world.count(service, "inbox") + world.count(service, "outbox") == len(events) - len(calls)
