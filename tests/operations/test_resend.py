from datetime import UTC, datetime

import pika
import pytest

from dostavka import Command, Retention, operations
from dostavka.cli import render
from dostavka.declarations.declaration import DAY
from dostavka.runtime.retention import Cleaner
from tests.operations.scenes import fragile
from tests.waiting import until
from tests.world import Other, Step, steps


class Ship(Command, type="test.ship", owner="nobody"):
    n: int


def drained(world, shop):
    until(lambda: world.count(shop, "outbox") == 0)


def test_it_fills_a_new_subscriber_in_order_and_receipts_absorb_repeats(world, cli):
    shop, catalog = world.service("shop"), world.subscriber("catalog", Step, Other)
    world.start(shop, catalog)
    events, effects = steps(5, 20)
    world.publish(shop, *events, Other(key="other", n=0))
    drained(world, shop)
    search = world.subscriber("search")
    world.start(search)
    for _ in range(2):
        assert cli.json("resend", shop, "--to", "search", "--since", "1h")["messages"] == 101
    cli("resend", shop, "--to", "catalog")
    world.publish(shop, Step(key="k0", n=20))
    drained(world, shop)
    world.publish(shop, Step(key="k1", n=20))
    effects |= {"k0": list(range(21)), "k1": list(range(21))}
    world.expect(search, effects)
    world.expect(catalog, effects | {"other": [0]})
    assert operations.dead_letters(search) == []


def test_the_range_and_the_target_are_checked(world, cli):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(shop, catalog)
    world.publish(shop, Step(key="a", n=0))
    drained(world, shop)
    assert cli.json("resend", shop, "--to", "catalog", "--until", "1h")["messages"] == 0
    assert "no subscription 'catalgo'" in cli.error("resend", shop, "--to", "catalgo")
    assert "is empty" in cli.error("resend", shop, "--to", "catalog", "--since", "1h", "--until", "2h")
    assert world.count(shop, "outbox") == 0


@pytest.mark.parametrize(
    "text", ["2026-10-12T09:00:00Z", "2026-10-12t09:00:00z", " 2026-10-12 12:00:00+03:00"]
)
def test_spellings_of_one_instant(text):
    assert render.instant(text, "--since") == datetime(2026, 10, 12, 9, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("2026-10-12", "no time zone"),
        ("2026-10-12T09:00", "no time zone"),
        ("03/04/2026", "day or month"),
        ("20261012", "not a time"),
        ("999999999w", "not a time"),
    ],
)
def test_unclear_times_are_refused(text, problem):
    with pytest.raises(operations.OperationError, match=problem):
        render.instant(text, "--since")


def test_it_repairs_a_deleted_queue(served, cli):
    shop, catalog, audit = served.service("shop"), served.subscriber(), served.subscriber("audit")
    catalog.setup()
    served.start(shop, audit)
    with catalog.start():
        served.publish(shop, Step(key="a", n=0))
        served.expect(catalog, {"a": [0]})
    with pika.BlockingConnection(pika.URLParameters(served.broker)) as connection:
        connection.channel().queue_delete(catalog.subscription().queue_name)
    served.publish(shop, Step(key="a", n=1), Step(key="a", n=2))
    drained(served, shop)
    served.start(catalog)
    advice = operations.status(catalog).subscriptions[0].gap_advice
    assert "`dostavka fill APP catalog --from PRODUCER_APP`" in advice
    assert advice.replace(" APP ", " apps:catalog ") in cli("status", catalog).stdout
    cli("resend", shop, *advice.split("`")[3].split()[3:])
    served.expect(catalog, {"a": [0, 1, 2]})
    cli("resume", catalog, "catalog", "--gap-filled")
    assert operations.status(catalog).subscriptions[0].gap_at is None


def test_a_message_older_than_the_receipts_is_set_aside_unless_it_is_a_first_fill(world, cli):
    shop = world.service("shop")
    world.start(shop, world.subscriber())
    world.publish(shop, Step(key="a", n=0), Step(key="a", n=1))
    drained(world, shop)
    wary, new = (world.subscriber(name, retention=Retention(receipts=0)) for name in ("wary", "new"))
    world.start(wary, new)
    cli("resend", shop, "--to", "wary")
    cli("resend", shop, "--to", "new", "--first-fill")
    world.expect(new, {"a": [0, 1]})
    world.wait_dead(wary, 2)
    assert {letter.reason for letter in operations.dead_letters(wary)} == {"expired"}
    assert world.effects(wary) == {}
    cli("dead", "replay", wary, "--error", "expired")
    world.expect(wary, {"a": [0, 1]})


def test_history_expires_but_pending_work_never_does(world):
    shop, catalog, _ = fragile(world)
    with world.transaction(shop) as work:
        work.publish(Other(key="unrouted", n=0))
        work.call("send", Ship(n=0))
        work.publish(Step(key="later", n=0), delay=100 * DAY)
    world.publish(shop, Step(key="a", n=0, note="bad"), Step(key="a", n=1), Step(key="b", n=0))
    world.wait_dead(catalog)
    world.expect(catalog, {"b": [0]})
    until(lambda: operations.status(shop).outbox.backlog == 0)

    def left_after(days):
        # Other instances, so that the running ones keep the true time.
        for service in (world.service("shop"), world.subscriber()):
            service.database.dialect.advance(days * DAY)
            Cleaner(service, service.database.connection()).trim()
        tables = {shop: ("sent", "outbox", "scheduled"), catalog: ("receipts", "handled", "inbox", "journal")}
        return {
            table: world.query(service, f"SELECT count(*) FROM dostavka_{table}")[0][0]
            for service, names in tables.items()
            for table in names
        }

    kept = {"scheduled": 1, "inbox": 2, "journal": 2}
    assert left_after(6) == kept | {"sent": 3, "outbox": 2, "receipts": 3, "handled": 1}
    assert left_after(8) == kept | {"sent": 0, "outbox": 1, "receipts": 3, "handled": 1}
    assert left_after(31) == kept | {"sent": 0, "outbox": 1, "receipts": 2, "handled": 0}
    assert world.query(shop, "SELECT type FROM dostavka_outbox") == [("test.ship",)]
