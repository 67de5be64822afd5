"""Tables that have grown large. Slowdowns are printed as ratios and never asserted."""

import time
from collections import Counter

import pytest
from sqlalchemy import text

from dostavka import Reject, operations
from dostavka.runtime import retention
from dostavka.store import history
from dostavka.store.records import State
from tests.faults.checks import blamed
from tests.waiting import until
from tests.world import Step, record, steps


def sizes(small, large):
    return [small, pytest.param(large, marks=[pytest.mark.chaos, pytest.mark.timeout(1800)])]


def rows(world, service, table, where="true"):
    return world.query(service, f"SELECT count(*) FROM {table} WHERE {where}")[0][0]


def in_bulk(world, name="catalog"):
    """A subscriber that is cheap enough to show the cost of the library's tables."""
    service = world.service(name)

    @world.on(service, Step, batch=True)
    def handle(events, ctx, work):
        if any(event.note == "bad" for event in events):
            raise Reject("no")
        work.execute(
            "INSERT INTO effects (subscription, effect_key, n) SELECT :name, *"
            " FROM unnest(CAST(:keys AS text[]), CAST(:numbers AS int[]))",
            name=name,
            keys=[event.key for event in events],
            numbers=[event.n for event in events],
        )

    return service


def pass_through(world, shop, catalog, each, start):
    """Send `each` messages on each of 200 keys, and return the seconds until they have taken effect."""
    began = time.monotonic()
    for first in range(start, start + each, 5):
        world.publish(shop, *steps(keys=200, each=5, start=first)[0])
    last = f"(SELECT n FROM effects ORDER BY id DESC LIMIT 1) = {start + each - 1}"
    until(lambda: world.query(catalog, f"SELECT 1 WHERE {last}"), 1500)
    until(lambda: rows(world, catalog, "effects") >= 200 * (start + each), 300)
    return time.monotonic() - began


@pytest.mark.parametrize("count", sizes(10_000, 1_000_000))
def test_three_instances_trim_history_in_small_batches_beside_writers(world, monkeypatch, caplog, count):
    instances, batches, trim = [world.service("catalog") for _ in range(3)], Counter(), history.trim
    catalog = instances[0]

    def handle(event, ctx, work):
        if event.key == "held":
            raise Reject("no")
        record(event, ctx, work)

    def counted(sql, *arguments):
        deleted = trim(sql, *arguments)
        batches[deleted] += 1
        return deleted

    monkeypatch.setattr(history, "trim", counted)
    monkeypatch.setattr(retention, "_INTERVAL", 1)
    for instance in instances:
        world.on(instance, Step)(handle)
    with world.start(catalog):
        world.publish(catalog, Step(key="held", n=0), Step(key="held", n=1))
        until(lambda: world.count(catalog, "inbox", State.PARKED) == 1)
    world.publish(catalog, Step(key="pending", n=0))
    for statement in (
        "UPDATE dostavka_outbox SET created_at = 0",
        "UPDATE dostavka_receipts SET at = 0",
        "UPDATE dostavka_journal SET at = 0",
        "INSERT INTO dostavka_sent (seq, at, service, id, type, body)"
        " SELECT -n, n, :name, n, 'old', '' FROM generate_series(1, :half) n",
        "INSERT INTO dostavka_receipts (at, subscription, id, source, type)"
        " SELECT n, :name, n, 'old', 'old' FROM generate_series(1, :half) n",
    ):
        world.query(catalog, statement, name=catalog.full_name, half=count // 2)

    world.start(*instances)
    written = []

    def write_until_trimmed():
        world.publish(catalog, Step(key="live", n=len(written)))
        written.append(len(written))
        return sum(size * times for size, times in list(batches.items())) >= count

    until(write_until_trimmed, 1500)

    world.expect(catalog, {"pending": [0], "live": written})
    assert max(batches) <= 1000
    assert (
        rows(world, catalog, "dostavka_sent") == rows(world, catalog, "dostavka_receipts") == len(written) + 3
    )
    assert world.count(catalog, "inbox") == 2
    assert blamed(world, catalog) == ["held"]
    assert "retention" not in caplog.text


@pytest.mark.parametrize("count", sizes(2000, 200_000))
def test_delivery_goes_on_under_an_old_snapshot(world, count):
    shop, catalog, each = world.service("shop"), in_bulk(world), count // 200
    world.start(catalog, shop)
    usual = pass_through(world, shop, catalog, each, 0)

    for service in (shop, catalog):
        reader = world.cleanup.enter_context(world.engine(service).connect())
        reader.execution_options(isolation_level="REPEATABLE READ").execute(
            text("SELECT 1 FROM effects LIMIT 1")
        )
        assert (
            rows(
                world,
                service,
                "pg_stat_activity",
                "datname = current_database() AND backend_xmin IS NOT NULL",
            )
            > 1
        )
    slowed = pass_through(world, shop, catalog, each, each)

    assert world.effects(catalog) == {f"k{key}": list(range(2 * each)) for key in range(200)}
    print(
        f"\n{count} messages under an old snapshot: {slowed / usual:.2f} times as long ({usual:.1f} s without)"
    )


@pytest.mark.parametrize("count", sizes(2000, 100_000))
def test_other_keys_keep_moving_past_a_long_line_behind_a_held_key(new_world, count):
    # Without a broker the line forms quickly: a broker confirms one key's messages one by one.
    world = new_world(None)
    shop, catalog, each = world.service("shop"), in_bulk(world), max(5, count // 1000)
    world.start(catalog, shop)
    usual = pass_through(world, shop, catalog, each, 0)

    world.publish(shop, Step(key="held", n=-1, note="bad"))
    for first in range(0, count, 1000):
        world.publish(shop, *[Step(key="held", n=n) for n in range(first, first + 1000)])
    until(lambda: world.count(catalog, "inbox", State.PARKED) == count, 900)
    slowed = pass_through(world, shop, catalog, each, each)
    print(f"\nbeside {count} held messages: {slowed / usual:.2f} times as long ({usual:.1f} s without)")

    operations.discard(catalog, operations.ALL)
    until(lambda: not world.query(catalog, "SELECT 1 FROM dostavka_inbox LIMIT 1"), 900)
    others = {f"k{key}": list(range(2 * each)) for key in range(200)}
    assert world.effects(catalog) == others | {"held": list(range(count))}
