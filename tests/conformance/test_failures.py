"""Handlers that fail, and what their neighbours see of it."""

import contextlib
import threading
from collections import Counter

from dostavka import Event, Reject, Retry
from dostavka.store import holds, inbox
from dostavka.store.records import State
from tests.waiting import until
from tests.world import QUICKLY, Step, record, steps


def backlog(world, shop, service, events):
    """Start the service on messages that are all waiting, as a backlog."""
    service.setup()
    world.start(shop)
    world.publish(shop, *events)
    until(lambda: world.count(shop, "outbox") == 0)
    return world.start(service)


def dead_seqs(world, service):
    return [seq for (seq,) in world.query(service, "SELECT seq FROM dostavka_inbox WHERE state = 2")]


def test_a_retry_holds_its_key_only_and_runs_no_neighbour_again(world):
    catalog, runs, identities = world.service("catalog"), Counter(), set()

    @world.on(catalog, Step, retry=QUICKLY)
    def handle(event, ctx, work):
        runs[event.key, event.n] += 1
        record(event, ctx, work)
        if (event.key, event.n) == ("k1", 3):
            identities.add((ctx.id, ctx.body, ctx.idempotency_key))
            if ctx.attempt < 3:
                raise RuntimeError("not yet \0 \ud800")

    events, expected = steps(keys=4, each=10)
    backlog(world, world.service("shop"), catalog, events)

    world.expect(catalog, expected)
    assert runs == Counter({(event.key, event.n): 1 for event in events} | {("k1", 3): 3})
    assert len(identities) == 1


def test_a_dead_letter_holds_its_key_until_it_is_replayed_or_discarded(world):
    catalog, broken = world.service("catalog"), {("k0", 1), ("k1", 1)}

    @world.on(catalog, Step, retry=Retry(attempts=9, on={KeyError: QUICKLY}))
    def handle(event, ctx, work):
        record(event, ctx, work)
        if (event.key, event.n) in broken:
            raise Reject("no") if event.key == "k0" else KeyError("no")

    events, expected = steps(keys=3, each=holds.RELEASED_AT_ONCE + 20)
    backlog(world, world.service("shop"), catalog, events)
    world.wait_dead(catalog, 2)
    world.expect(catalog, expected | {"k0": [0], "k1": [0]})
    assert world.query(catalog, "SELECT attempts FROM dostavka_inbox WHERE state = 2 ORDER BY seq") == [
        (1,),
        (3,),
    ]

    broken.clear()
    connection, name = catalog.database.connection(), catalog.full_name
    rejected, failed = sorted(dead_seqs(world, catalog))
    connection.run(inbox.revive, name, rejected, "replayed")
    connection.run(inbox.remove_dead, name, failed, "discarded")
    connection.run(holds.release, holds.inbox_table(name))

    expected["k1"].remove(1)
    world.expect(catalog, expected)
    until(lambda: world.query(catalog, "SELECT count(*) FROM dostavka_holds") == [(0,)])


def test_a_handler_may_let_its_key_go_on(world):
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=QUICKLY, hold_key=False)
    def handle(event, ctx, work):
        record(event, ctx, work)
        assert event.n != 1

    backlog(world, world.service("shop"), catalog, steps(keys=1, each=4)[0])

    world.expect(catalog, {"k0": [0, 2, 3]})
    assert world.count(catalog, "inbox", State.DEAD) == 1


def test_a_swallowed_database_error_never_parts_an_effect_from_its_receipt(world):
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=QUICKLY)
    def handle(event, ctx, work):
        record(event, ctx, work)
        if event.key != "k0":
            with (
                contextlib.suppress(Exception),
                work.savepoint() if event.key == "k1" else contextlib.nullcontext(),
            ):
                work.execute("INSERT INTO nowhere VALUES (1)")

    backlog(world, world.service("shop"), catalog, steps(keys=3, each=1)[0])

    until(
        lambda: (
            world.count(catalog, "inbox") == world.count(catalog, "inbox", State.DEAD)
            and world.effects(catalog)
        )
    )
    unguarded = {} if world.count(catalog, "inbox") else {"k2": [0]}
    assert world.effects(catalog) == {"k0": [0], "k1": [0]} | unguarded


def test_a_failing_batch_is_split_until_the_guilty_message_stands_alone(world):
    catalog, sizes = world.service("catalog"), []

    @world.on(catalog, Step, batch=True, retry=QUICKLY)
    def handle(events, ctx, work):
        sizes.append(len(events))
        assert [one.message for one in ctx.each] == events
        for event in events:
            record(event, ctx, work)
            assert (event.key, event.n) != ("k2", 5)

    events, expected = steps(keys=5, each=20)
    backlog(world, world.service("shop"), catalog, events)

    world.wait_dead(catalog)
    world.expect(catalog, expected | {"k2": [0, 1, 2, 3, 4]})
    assert max(sizes) > 1
    assert world.query(catalog, "SELECT count(DISTINCT seq), count(*) FROM dostavka_journal") == [(1, 3)]


def test_a_handler_that_overruns_its_time_limit_is_undone_and_counted(world):
    catalog, release = world.service("catalog"), threading.Event()
    world.cleanup.callback(release.set)

    @world.on(catalog, Step, retry=QUICKLY, timeout=1.5)
    def handle(event, ctx, work):
        record(event, ctx, work)
        if (event.key, event.n, ctx.attempt) == ("k1", 1, 1):
            work.wait(release)

    events, expected = steps(keys=3, each=3)
    backlog(world, world.service("shop"), catalog, events)

    world.expect(catalog, expected)
    release.set()
    assert world.query(catalog, "SELECT count(*), min(attempt) FROM dostavka_journal") == [(1, 1)]
    assert world.effects(catalog) == expected


def test_an_unknown_version_holds_its_key_until_a_worker_that_knows_it_runs(world):
    class Step2(Event, type="test.step", version=2, key="key"):
        key: str
        number: int

    old = world.subscriber()
    events = [Step(key="a", n=0), Step2(key="a", number=1), Step(key="a", n=2), Step(key="b", n=0)]
    runtime = backlog(world, world.service("shop"), old, events)
    world.wait_dead(old)
    world.expect(old, {"a": [0], "b": [0]})
    runtime.stop()

    new = world.service("catalog")
    new.upcast(Step, Step2)(lambda step: Step2(key=step.key, number=step.n))
    world.on(new, Step2)(lambda event, ctx, work: record(Step(key=event.key, n=event.number), ctx, work))
    world.start(new)

    world.expect(new, {"a": [0, 1, 2], "b": [0]})


def test_the_revision_guard_skips_and_counts_stale_events(world):
    catalog = world.service("catalog")
    world.on(catalog, Step, revision="n")(record)
    backlog(world, world.service("shop"), catalog, [Step(key="a", n=n) for n in (2, 1, 2, 3)])

    world.expect(catalog, {"a": [2, 3]})
    assert world.query(catalog, "SELECT revision, skipped FROM dostavka_revisions") == [(3, 2)]
