"""One key's long line, and heaps of dead letters, which must not hold other messages up."""

import threading

import pytest

from dostavka import Service
from dostavka.handling import sweeps
from dostavka.handling.retired import RetiredTypes
from dostavka.store import holds
from dostavka.store.records import State
from tests.faults.checks import drained
from tests.test_query_plans import Explaining
from tests.waiting import until
from tests.world import Other, Step, record


def stuck_on_hot_keys(world, **options):
    """A subscriber in which the first message of each hot key never ends."""
    catalog, release = world.service("catalog", **options), threading.Event()

    @world.on(catalog, Step)
    def handle(step, ctx, work):
        if step.key.startswith("hot"):
            work.wait(release)
            raise ConnectionError("the test is over")
        record(step, ctx, work)

    world.start(catalog)
    world.cleanup.callback(release.set)
    return catalog


@pytest.mark.parametrize(
    ("hot_keys", "backlog", "line"),
    [(1, 200, 700), (3, 200, 700), pytest.param(1, 20_000, 35_000, marks=pytest.mark.chaos)],
)
def test_a_line_longer_than_the_inbox_does_not_keep_other_keys_at_the_broker(world, hot_keys, backlog, line):
    shop = world.service("shop")
    catalog = stuck_on_hot_keys(world, backlog=backlog, broker=f"{world.broker}?prefetch={backlog // 10}")
    world.start(shop)
    # Keyed only in their bodies, so that the relay sends them all at once.
    with world.transaction(shop) as work:
        work.call("publish_many", [Step(key=f"hot {n % hot_keys}", n=n) for n in range(line)])
        work.execute("UPDATE dostavka_outbox SET message_key = NULL")
    drained(world, shop, "outbox")

    world.publish(shop, Step(key="cold", n=0))

    world.expect(catalog, {"cold": [0]})


def test_a_crowded_inbox_is_still_bounded(world):
    shop = world.service("shop")
    catalog = stuck_on_hot_keys(world, backlog=100, broker=f"{world.broker}?prefetch=20")
    world.start(shop)
    with world.transaction(shop) as work:
        work.call("publish_many", [Step(key="hot", n=n) for n in range(700)])
        work.execute("UPDATE dostavka_outbox SET message_key = NULL")
    drained(world, shop, "outbox")

    until(lambda: world.count(catalog, "inbox") >= 490)

    assert world.count(catalog, "inbox") <= 5 * 100 + 2 * 20
    assert catalog.broker.inspect(catalog.full_name).messages >= 700 - 5 * 100 - 2 * 20


DEAD_LETTERS = f"""
WITH numbers AS (SELECT generate_series(1, 30000) n), held AS (
    INSERT INTO dostavka_holds SELECT owner, 'k' || n, n FROM numbers, unnest(ARRAY['dostavka.shop', '>dostavka.shop']) owner
), sent AS (
    INSERT INTO dostavka_outbox (service, state, seq, id, type, message_key, body, reason)
    SELECT 'dostavka.shop', {State.DEAD:d}, n, n, 't', 'k' || n, '', 'refused' FROM numbers
)
INSERT INTO dostavka_inbox
    (subscription, state, seq, id, source, type, message_key, size, body, properties, received_at, reason)
SELECT 'dostavka.shop', {State.DEAD:d}, n, n, 's', 't', 'k' || n, 300, repeat('x', 300)::bytea, '{{}}', 0,
    CASE WHEN mod(n, 100) = 0 THEN 'contract' ELSE 'failed' END
FROM numbers
"""


@pytest.mark.parametrize("analysed", ["while empty", "while full"])
def test_no_statement_of_a_sweep_reads_all_the_dead_letters(new_database, monkeypatch, analysed):
    monkeypatch.setattr(sweeps, "LETTERS_AT_ONCE", 500)
    monkeypatch.setattr(holds, "SWEPT_AT_ONCE", 10)
    service = Service("shop", database=new_database("postgresql"))
    service.on(Step)(lambda step, ctx: None)
    service.setup()
    [subscription] = service.handled

    def measure(sql):
        sql.script(*(["ANALYZE", DEAD_LETTERS] if analysed == "while empty" else [DEAD_LETTERS, "ANALYZE"]))
        with sql.transaction():
            explaining = Explaining(sql.cursor, sql.dialect, sql.driver, begun=True)
            inbox = sweeps.Sweeps(subscription, RetiredTypes(service, subscription), 5)
            outbox = holds.Sweep(holds.outbox_table(service.full_name))
            for _ in range(2):
                inbox.hurry()
                inbox.step(explaining, list(range(128)))
                outbox.step(explaining)
        return explaining.most

    most = service.database.connection().run(measure)
    service.database.engine.dispose()

    assert 0 < most <= 150


@pytest.mark.parametrize("dialect", ["postgresql", "sqlite", pytest.param("mysql", marks=pytest.mark.chaos)])
def test_a_sweep_reaches_what_lies_beyond_its_first_pages(new_world, monkeypatch, dialect):
    monkeypatch.setattr(sweeps, "LETTERS_AT_ONCE", 25)
    monkeypatch.setattr(holds, "SWEPT_AT_ONCE", 7)
    world = new_world(None, dialect)
    old, new = world.subscriber(), world.subscriber("catalog", Step, Other)
    new.setup()
    with old.start():  # it cannot read them, and no `setup` has retired their type
        world.publish(old, *[Other(key=f"k{n:02}", n=0) for n in range(60)], Step(key="k59", n=1))
        world.wait_dead(old, 60)
    # An operator has discarded the last one, and died before lifting its hold.
    world.query(old, f"DELETE FROM dostavka_inbox WHERE state = {State.DEAD:d} AND message_key = 'k59'")
    world.query(old, "UPDATE dostavka_inbox SET reason = 'failed' WHERE message_key < 'k30'")

    world.start(new)

    world.expect(new, {f"k{n}": [0] for n in range(30, 59)} | {"k59": [1]}, timeout=4)
