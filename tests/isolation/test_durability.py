"""Nothing acts on a commit that PostgreSQL could still lose: no follow-up message, no hook, no `has_handled`."""

import contextlib
import itertools
import json
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from dostavka import Retry, operations
from tests import servers
from tests.isolation.support import POSTGRESQL, dead, on_stacks, slow, start_with, status, stays
from tests.servers.databases import admin
from tests.servers.process import with_descendants
from tests.waiting import until
from tests.world import Other, Step, World, record, steps


@pytest.fixture
def primary():
    with servers.Postgres(settings={"wal_writer_delay": "10s", "autovacuum": "off"}) as server:
        yield server


@pytest.fixture
def world(stack, primary, rabbitmq, namespace, new_database):
    """The catalog's database is on `primary`. The audit's is on the shared server, which stays up."""
    urls = iter([servers.create_database(primary.url), new_database("postgresql")])
    world = World(stack, rabbitmq, namespace, lambda dialect: next(urls))
    with world.cleanup:
        world.url("catalog")
        yield world


class Catalog:
    """A service that gives each run of its handler a number, so that a lost run differs from its repeat.

    The number goes into the run's own transaction, its follow-up message and its commit hook.
    """

    def __init__(self, world, before_commit=lambda step, work: None, **options):
        self.world = world
        self.service = world.service("catalog")
        self.audit = world.subscriber("audit", Other)
        self.runs = {}
        """The message of each run that reached the end of the handler, and its id."""
        self.hooks = []
        self._numbers = itertools.count()
        self._before_commit = before_commit
        world.query(self.service, "CREATE TABLE runs (number integer, note text)")
        world.on(self.service, Step, retry=Retry(delay=0.01), **options)(self._handle)
        world.start(self.audit)

    def _handle(self, step, ctx, work):
        number = next(self._numbers)
        record(step, ctx, work)
        work.execute("INSERT INTO runs VALUES (:number, :note)", number=number, note=step.note)
        if step.note == "publish":
            ctx.publish(Other(key=step.key, n=number))
        elif step.note == "plain SQL":
            self._insert_into_outbox(work, Other(key=step.key, n=number))
        elif step.note == "hook":
            ctx.on_commit(lambda: self.hooks.append(number))
        self._before_commit(step, work)
        self.runs[number] = step, ctx.id

    def _insert_into_outbox(self, work, event):
        attributes = {
            "specversion": "1.0",
            "source": "catalog",
            "id": str(uuid.uuid4()),
            "type": "test.other",
        }
        body = attributes | {"partitionkey": event.key, "data": event.model_dump()}
        work.execute(
            "INSERT INTO dostavka_outbox (service, id, type, message_key, body)"
            " VALUES (:service, :id, 'test.other', :key, :body)",
            service=self.service.full_name,
            id=body["id"],
            key=event.key,
            body=json.dumps(body).encode(),
        )

    def committed(self, *notes):
        """The numbers of the runs that the database has, among those of messages with these notes."""
        rows = self.world.query(self.service, "SELECT number, note FROM runs")
        return sorted(number for number, note in rows if note in notes)

    def follow_ups(self):
        """The numbers of the runs whose follow-up message the audit has handled."""
        return sorted(itertools.chain(*self.world.effects(self.audit).values()))

    def wait_for_follow_ups(self):
        wanted = self.committed("publish", "plain SQL")
        until(lambda: set(wanted) <= set(self.follow_ups()), 60, "a follow-up message was lost")
        assert self.follow_ups() == wanted, "a follow-up message came from a commit that was lost"

    def lost_commits(self):
        """How many runs were undone although a later message of their key had already run after them."""
        kept = {number for (number,) in self.world.query(self.service, "SELECT number FROM runs")}
        last_run_of = {}
        lost = set()
        for number, (step, _) in sorted(self.runs.items()):
            predecessor = last_run_of.get((step.key, step.n - 1))
            if predecessor is not None and predecessor not in kept:
                lost.add(predecessor)
            last_run_of[step.key, step.n] = number
        return len(lost)


def with_notes(events, notes):
    """Give the events these notes in turn."""
    return [step.model_copy(update={"note": note}) for step, note in zip(events, itertools.cycle(notes))]


@contextlib.contextmanager
def crash_after(server):
    """SIGKILL the server the moment that the block ends.

    Its WAL writer is frozen meanwhile, so a commit that does not wait for the disk stays in memory until one does.
    """
    with admin(server.url) as connection:
        writer = connection.scalar(text("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"))
    # Listed now, since listing them takes longer than a commit stays in memory.
    processes = with_descendants(server.process.pid)
    os.kill(writer, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        server.crash()


def fill_inbox(operator, engine, events):
    with engine.begin() as connection:
        operator.publish_many(connection, events)
    until(lambda: status(operator).backlog >= len(events), 60, lambda: status(operator))


@on_stacks(POSTGRESQL, always=["postgresql"])
@pytest.mark.timeout(600)
@pytest.mark.parametrize("crashes", [2, slow(12)])
def test_crashes_in_mid_drain_repeat_nothing_and_nothing_acts_on_a_lost_commit(world, primary, crashes):
    may_commit = threading.Event()
    catalog = Catalog(world, lambda step, work: work.wait(may_commit))
    world.start(catalog.service)
    world.cleanup.callback(may_commit.set)
    # The test's own engine replaces the connections that a crash has ended.
    engine = world.engine(catalog.service)
    operator = world.service("catalog", database=engine)
    # Most messages have no consequence outside, so that their commits need not wait for the disk.
    # A connection that has written to the outbox may go on waiting for it, so every other round writes none.
    with_follow_ups = ["publish", *[""] * 12, "plain SQL", *[""] * 12, "hook", *[""] * 14]
    with_hooks_only = ["hook", *[""] * 40]

    for crash in range(crashes):
        events, expected = steps(keys=4, each=100, start=100 * crash)
        notes = with_hooks_only if crash % 2 else with_follow_ups
        # The handlers are held back until the events are stored, so that they drain them at full speed.
        may_commit.clear()
        fill_inbox(operator, engine, with_notes(events, notes))
        enough = len(catalog.runs) + 60
        with crash_after(primary):
            may_commit.set()
            until(lambda: len(catalog.runs) >= enough, 60)  # noqa: B023
        primary.start()
        world.expect(catalog.service, expected, timeout=60)

    catalog.wait_for_follow_ups()
    assert catalog.hooks
    assert len(catalog.hooks) == len(set(catalog.hooks))
    assert set(catalog.hooks) <= set(catalog.committed("hook")), "a hook fired for a commit that was lost"
    assert dead(operator) == {}
    print(f"\n{crashes} crashes lost at least {catalog.lost_commits()} commits")


@pytest.fixture
def standby(world, primary):
    """A synchronous standby. The primary stops waiting for it before the world's services are stopped."""

    def wait_for(names):
        with admin(primary.url) as connection:
            connection.execute(text(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'"))
            connection.execute(text("SELECT pg_reload_conf()"))

    def is_synchronous():
        with admin(primary.url) as connection:
            return connection.scalar(text("SELECT sync_state FROM pg_stat_replication")) == "sync"

    with servers.Standby(primary) as server:
        wait_for("*")
        until(is_synchronous)
        yield server
        wait_for("")


@on_stacks(POSTGRESQL, always=["postgresql"])
@pytest.mark.parametrize(
    ("outage", "time_limit"),
    [(1.5, 300), slow(8, 300), slow(8, 4)],
    ids=["short", "long", "past_the_time_limit"],
)
def test_nothing_acts_on_a_commit_until_the_synchronous_standby_has_it(world, standby, outage, time_limit):
    waiting, standby_is_down = [], threading.Event()

    def wait_in_mid_drain(step, work):
        if step.n == 5:
            waiting.append(step.key)
            work.wait(standby_is_down)

    catalog = Catalog(world, wait_in_mid_drain, timeout=time_limit)
    events, expected = steps(keys=4, each=10)
    try:
        # Each key has one kind of consequence.
        start_with(world, catalog.service, with_notes(events, ["publish", "plain SQL", "hook", ""]))
        until(lambda: len(waiting) >= 4, 10)
        standby.stop()
    finally:
        earlier = set(catalog.runs)
        standby_is_down.set()
    until(lambda: len(catalog.runs) >= len(earlier) + 4)

    def nothing_has_acted():
        later = {number: run for number, run in catalog.runs.copy().items() if number not in earlier}
        assert not later.keys() & set(catalog.hooks), "a hook fired"
        assert not later.keys() & set(catalog.follow_ups()), "a follow-up message was sent"
        for step, message_id in later.values():
            if step.n == 5:
                answer = asking.submit(operations.has_handled, catalog.service, message_id)
                assert answer.result(timeout=10) is False, "has_handled was true"
                with pytest.raises(operations.Unsettled):
                    operations.settled(message_id, catalog.service, timeout=0)
        return True

    with ThreadPoolExecutor(1) as asking:
        try:
            stays(nothing_has_acted, outage)
        finally:
            standby.start()

    world.expect(catalog.service, expected, timeout=60)
    catalog.wait_for_follow_ups()
    message_ids = [message_id for _, message_id in catalog.runs.values()]
    until(lambda: all(operations.has_handled(catalog.service, message_id) for message_id in message_ids))
    if outage < time_limit:
        until(lambda: sorted(catalog.hooks) == catalog.committed("hook"), message=lambda: catalog.hooks)
