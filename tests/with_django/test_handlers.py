"""Handlers on Django's ORM. An effect and its receipt must never part."""

import contextlib
import threading

import pytest
from django.db import close_old_connections, connections, transaction

from dostavka import Retry
from dostavka.errors import ConfigurationError, TransactionError
from dostavka.store.records import State
from tests.waiting import until
from tests.with_django.models import Account, Entry
from tests.with_django.stack import DJANGO
from tests.world import QUICKLY, Other, Step

ONCE = Retry(attempts=1)


@pytest.fixture
def drain(world, service):
    """Handle events that are all waiting, one after another."""
    service.subscription(concurrency=1)

    def run(events):
        world.start(service, only="relay")
        world.publish(service, *events)
        until(lambda: world.count(service, "inbox") == len(events))
        world.start(service, only="handlers")
        until(lambda: world.count(service, "inbox") == world.count(service, "inbox", State.DEAD), 90)

    return run


def names():
    return set(Account.objects.values_list("name", flat=True))


def swallowed(action):
    def meddle(db):
        with contextlib.suppress(Exception):
            action(db)

    return meddle


def statement(sql):
    return lambda db: db.cursor().execute(sql)


def bad_save(db):
    Account.objects.create(name=None)


def in_block(action, **options):
    return lambda db: transaction.atomic(db.alias, **options)(action)(db)


HARMLESS = {
    "error_in_block": swallowed(in_block(bad_save)),
    "rollback_in_block": in_block(lambda db: db.set_rollback(True)),
    "swallowed_commit": swallowed(lambda db: transaction.commit(db.alias)),
    "close": lambda db: db.close(),
    "close_old": lambda db: close_old_connections(),
    "iterator": lambda db: list(Account.objects.select_for_update().iterator()),
}
HARMFUL = {
    "swallowed_error": swallowed(bad_save),
    "set_rollback": lambda db: transaction.set_rollback(True, db.alias),
    "commit": lambda db: transaction.commit(db.alias),
    "rollback": lambda db: transaction.rollback(db.alias),
    "autocommit": lambda db: transaction.set_autocommit(True, db.alias),
    "durable": in_block(lambda db: None, durable=True),
    "open_block": lambda db: transaction.atomic(db.alias).__enter__(),
    "sql_commit": statement("/* done */ commit"),
    "script_commit": statement("UPDATE effects SET n = 0; COMMIT"),
    "script_rollback": statement("UPDATE effects SET n = 0; ROLLBACK"),
    "cursor_commit": lambda db: db.connection.cursor().execute("COMMIT"),
    "driver_commit": lambda db: db.connection.commit(),
    "driver_rollback": lambda db: db.connection.rollback(),
    "foreign_key": lambda db: Entry.objects.create(account_id=999_999),
}


def test_a_handler_that_meddles_takes_effect_wholly_or_not_at_all(world, service, alias, drain):
    ways, called = HARMLESS | HARMFUL, []
    if world.stack.dialect == "mysql":
        ways["implicit_commit"] = statement("CREATE TABLE surprise (n int)")

    @service.on(Step, retry=ONCE)
    def handle(event, ctx):
        Account.objects.create(name=event.key)  # a repeat would break its unique index
        transaction.on_commit(lambda: called.append(event.key), alias)
        ways.get(event.key, id)(ctx.session)

    keys = [key for n, way in enumerate(ways) for key in (way, f"neighbour{n}")]
    drain([Step(key=key, n=0) for key in keys])

    guilty = ways.keys() - HARMLESS.keys()
    assert {key for (key,) in world.query(service, "SELECT message_key FROM dostavka_inbox")} in (
        guilty,
        {key.encode() for key in guilty},
    )
    assert names() == set(keys) - guilty
    until(lambda: sorted(called) == sorted(names()), message=lambda: called)


def test_callbacks_follow_the_commit_and_one_that_raises_harms_nothing(world, service, alias, drain, caplog):
    seen = []

    @service.on(Step, retry=ONCE)
    def first(event, ctx):
        Account.objects.create(name=event.key)
        transaction.on_commit(lambda: 1 / 0, alias)
        transaction.on_commit(lambda: seen.append((event.key, names())), alias)

    @service.on(Step, retry=ONCE)
    def second(event, ctx):
        assert event.key != "b"

    drain([Step(key=key, n=0) for key in "abc"])

    until(lambda: len(seen) == 2)
    assert seen == [("a", {"a"}), ("c", {"a", "c"})]
    assert caplog.text.count("an on_commit callback failed") == 2


def test_a_handlers_recorded_messages_share_its_fate(world, service, drain):
    audit, kept = world.subscriber("audit", Other), Account(name="kept")
    kept.record(Other(key="kept", n=0))
    world.start(audit)

    @service.on(Step, retry=QUICKLY)
    def handle(event, ctx):
        account = Account(name=event.key)
        account.record(Other(key=event.key, n=ctx.attempt))
        account.save()
        ctx.publish(Other(key=event.key, n=10))
        kept.save()
        assert ctx.attempt > 1

    drain([Step(key="a", n=0)])

    world.expect(audit, {"a": [2, 10], "kept": [0]})


def test_connections_are_tidied_between_messages(world, service, alias, drain):
    other, logged = world.service("other").database.alias, []

    @service.on(Step)
    def handle(event, ctx):
        logged.append(
            (len(ctx.session.queries), len(connections[other].queries), connections[other].connection)
        )
        Account.objects.exists()
        Account.objects.using(other).exists()

    drain([Step(key="a", n=n) for n in range(4)])

    assert logged[1:] == [(0, 0, None)] * 3


@pytest.mark.parametrize("late", ["save", "publish"])
def test_a_handler_past_its_time_limit_can_write_no_more(world, service, drain, late):
    release, errors = threading.Event(), []
    world.cleanup.callback(release.set)

    @service.on(Step, retry=ONCE, timeout=0.5)
    def handle(event, ctx):
        Account.objects.create(name="early")
        release.wait(60)
        try:
            Account.objects.create(name="late") if late == "save" else ctx.publish(Other(key="a", n=0))
        except Exception as error:
            errors.append(type(error))

    drain([Step(key="a", n=0)])
    release.set()

    assert until(lambda: errors) == [TransactionError]
    assert (names(), world.count(service, "outbox")) == (set(), 0)


@pytest.mark.parametrize("world", [stack for stack in DJANGO if stack.dialect != "sqlite"], indirect=True)
def test_workers_outlive_their_connections(world, service, alias, drain):
    own, kill = {
        "postgresql": ("SELECT pg_backend_pid()", "SELECT pg_terminate_backend({})"),
        "mysql": ("SELECT CONNECTION_ID()", "KILL {}"),
    }[world.stack.dialect]
    used = []

    @service.on(Step, retry=ONCE)
    def handle(event, ctx):
        with ctx.session.cursor() as cursor:
            cursor.execute(own)
            used.append(cursor.fetchone()[0])
        Account.objects.create(name=event.key)

    drain([Step(key="a", n=0)])
    world.query(service, kill.format(used[0]))
    world.publish(service, Step(key="b", n=0))

    until(lambda: names() == {"a", "b"})
    assert used[-1] != used[0]


def test_an_async_handler_is_refused(service):
    async def handle(event, ctx):
        pass

    with pytest.raises(ConfigurationError, match="no async transactions"):
        service.on(Step)(handle)
