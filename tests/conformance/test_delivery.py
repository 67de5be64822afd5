"""From one service's commit to the others'."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from dostavka.errors import MessageTooLarge
from dostavka.store.records import State
from tests.waiting import until
from tests.world import Other, Rollback, Step, record, steps


def test_each_subscription_gets_every_committed_event_once_and_in_order(world):
    shop, catalog, audit = world.service("shop"), world.subscriber(), world.subscriber("audit")
    world.on(audit, Step, subscription="search")(record)
    world.start(shop, catalog, audit)
    world.start(world.service("shop"), world.subscriber())
    events, expected = steps(keys=10, each=30)
    for start in range(0, len(events), 20):
        with pytest.raises(Rollback), world.transaction(shop) as work:
            work.publish(Step(key="k0", n=-1))
            raise Rollback
        world.publish(shop, *events[start : start + 20])

    # On SQLite all five take turns to write, which is slow on a busy machine.
    world.expect(catalog, expected, timeout=90)
    world.expect(audit, expected, timeout=90)
    world.expect(audit, expected, "search", timeout=90)
    until(lambda: world.count(shop, "outbox") == world.count(catalog, "inbox") == 0)


def test_a_list_that_takes_several_statements_is_written_whole_and_in_order(world):
    shop = world.service("shop")
    shop.setup()
    events = [Step(key="a", n=n, note="5% 'x' " * (20_000 if n in (3, 4, 5) else 1)) for n in range(200)]
    for table, options in ("outbox", {}), ("scheduled", {"delay": 60}):
        with world.transaction(shop) as work:
            ids = work.call("publish_many", events, **options)

        bodies = world.query(shop, f"SELECT body FROM dostavka_{table} ORDER BY seq")
        written = [json.loads(bytes(body)) for (body,) in bodies]
        assert [one["id"] for one in written] == ids
        assert [Step(**one["data"]) for one in written] == events


def test_a_savepoint_takes_its_messages_with_it_and_a_refused_one_writes_nothing(world):
    shop, catalog = world.service("shop", max_size=100_000), world.subscriber()
    world.start(shop, catalog)
    with pytest.raises(Rollback), world.transaction(shop) as work:
        with work.savepoint():
            work.publish(Step(key="a", n=-1))
        raise Rollback
    with world.transaction(shop) as work:
        work.publish(Step(key="a", n=1))
        with pytest.raises(Rollback), work.savepoint():
            work.publish(Step(key="a", n=-2))
            raise Rollback
        with pytest.raises(MessageTooLarge):
            work.call("publish_many", [Step(key="a", n=-3), Step(key="a", n=-4, note="x" * 100_000)])
        work.publish(Step(key="a", n=2, note="x" * 90_000))

    world.expect(catalog, {"a": [1, 2]})


@pytest.mark.parametrize("batch", [False, True])
def test_a_backlog_of_large_and_small_messages_arrives_whole_and_in_order(world, batch):
    shop, catalog, notes = world.service("shop"), world.service("catalog"), {}
    sent = {(f"k{n % 8}", n // 8): f"{n}," * (10 if n % 3 == 0 else 10_000) for n in range(40)}

    def keep(events, ctx, work):
        for event in events if batch else [events]:
            notes[event.key, event.n] = event.note
            record(event, ctx, work)

    world.on(catalog, Step, batch=batch)(keep)
    world.start(shop, catalog, only="relay")
    world.publish(shop, *[Step(key=key, n=n, note=note) for (key, n), note in sent.items()])
    until(lambda: world.count(shop, "outbox") == 0)
    world.start(catalog, only="handlers")

    world.expect(catalog, {f"k{key}": list(range(5)) for key in range(8)})
    assert notes == sent


def test_follow_up_messages_commit_with_the_effect_and_continue_the_chain(world):
    shop, catalog, audit = world.service("shop"), world.service("catalog"), world.service("audit")
    seen = []

    @world.on(catalog, Step)
    def forward(event, ctx, work):
        ctx.publish(Other(key=event.key, n=ctx.attempt))
        work.publish(Other(key=event.key, n=10 * ctx.attempt))
        if ctx.attempt == 1:
            raise RuntimeError("not yet")

    @world.on(audit, Other)
    def note(event, ctx, work):
        seen.append(
            (ctx.source, ctx.key, ctx.correlation_id, ctx.causation_id, json.loads(ctx.body)["id"] == ctx.id)
        )
        record(event, ctx, work)

    world.start(shop, catalog, audit)
    [first] = world.publish(shop, Step(key="a", n=0))

    world.expect(audit, {"a": [2, 20]})
    assert seen == [("catalog", "a", first, first, True)] * 2


def test_the_same_id_twice_is_one_message_but_ids_and_keys_are_compared_exactly(world):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(shop, catalog)
    for n, chosen in enumerate(["id", "id", "ID", "id ", "íd", "50%:x{now}'"]):
        with world.transaction(shop) as work:
            assert work.publish(Step(key="ключ 100% '?", n=n), id=chosen) == chosen

    world.expect(catalog, {"ключ 100% '?": [0, 2, 3, 4, 5]})


def test_events_wait_for_their_first_subscriber_and_keep_their_order_across_types(world):
    shop = world.service("shop")
    world.start(shop)
    world.publish(shop, *[(Step, Other)[n % 3 == 0](key=f"k{n % 2}", n=n) for n in range(20)])
    until(lambda: world.count(shop, "outbox", State.UNROUTED) == 20)

    catalog = world.subscriber("catalog", Step, Other)
    world.start(catalog)
    world.publish(shop, Step(key="k0", n=20), Other(key="k1", n=21))

    world.expect(catalog, {"k0": list(range(0, 22, 2)), "k1": list(range(1, 22, 2))})


def test_a_type_without_subscribers_holds_back_nothing(world):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(shop, catalog)
    for n in range(3):
        world.publish(shop, Other(key="a", n=-1), Step(key="a", n=n))
        world.expect(catalog, {"a": list(range(n + 1))})

    until(lambda: world.count(shop, "outbox", State.UNROUTED) == 3)


def test_setup_removes_the_bindings_of_handlers_that_have_been_gone_for_the_retention_period(world):
    shop = world.service("shop")
    world.subscriber("catalog", Step, Other).setup()
    catalog = world.subscriber("catalog", Step)
    catalog.setup()
    world.query(catalog, "UPDATE dostavka_retiring SET handled_at = handled_at - 8 * 86400")
    world.start(shop, catalog)
    world.publish(shop, Other(key="a", n=0), Step(key="a", n=1))

    world.expect(catalog, {"a": [1]})
    until(lambda: world.count(shop, "outbox", State.UNROUTED) == 1)


def test_a_delayed_message_joins_its_key_when_due_unless_it_is_cancelled(world):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(shop, catalog)
    with world.transaction(shop) as work:
        work.publish(Step(key="a", n=3), at=datetime.now(UTC) + timedelta(hours=2))
        due = work.publish(Step(key="a", n=2), delay=3600)
        unwanted = work.publish(Step(key="a", n=-1), delay=timedelta(hours=1))
        work.publish(Step(key="a", n=1))
    world.expect(catalog, {"a": [1]})
    with world.transaction(shop) as work:
        assert work.call("cancel", unwanted) is True

    shop.database.dialect.advance(7201)

    world.expect(catalog, {"a": [1, 2, 3]})
    with world.transaction(shop) as work:
        assert work.call("cancel", due) is False
