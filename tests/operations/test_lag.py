"""Ages, lag and the backlog's history all count from when the producer wrote a message."""

import time

import pika
import pytest

from dostavka import Reject, operations
from dostavka.store.records import State
from tests.console.support import Page, client_of
from tests.waiting import until
from tests.world import Other, Step, record

DAY = 86_400


def backdate(world, shop, seconds):
    """The outbox's messages were written that long ago."""
    world.query(shop, "UPDATE dostavka_outbox SET created_at = :at", at=time.time() - seconds)


def backlogs(service, subscription=None):
    """At 50, 40, 30, 20 and 10 minutes ago, and now."""
    return [point.backlog for point in operations.series(service, subscription, window=3600, points=6)]


def test_a_message_tells_the_broker_when_it_was_written_or_fell_due(served):
    shop, catalog = served.service("shop"), served.subscriber()
    shop.setup()
    catalog.setup()
    served.publish(shop, Step(key="written", n=0), Step(key="nonsense", n=0))
    with served.transaction(shop) as work:
        work.publish(Step(key="delayed", n=0), delay=3600)
    served.query(shop, "UPDATE dostavka_outbox SET created_at = 1700000000.7")
    served.query(shop, "UPDATE dostavka_outbox SET created_at = 'NaN' WHERE message_key = 'nonsense'")
    served.query(shop, "UPDATE dostavka_scheduled SET created_at = 1700000000, due_at = 1700003600")
    served.start(shop)
    until(lambda: served.query(shop, "SELECT count(*) FROM dostavka_sent") == [(3,)])

    with pika.BlockingConnection(pika.URLParameters(served.broker)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=3)
        deliveries = channel.consume(catalog.subscription().queue_name)
        stamps = {next(deliveries)[1].timestamp for _ in range(3)}
    assert stamps == {1_700_000_000, None, 1_700_003_600}


def test_a_backlog_at_the_broker_has_an_age(brokered, cli):
    shop, catalog, audit = (
        brokered.service("shop"),
        brokered.subscriber(),
        brokered.subscriber("audit", Other),
    )
    for service in (shop, catalog, audit):
        service.setup()
    brokered.query(catalog, f"UPDATE dostavka_subscriptions SET created_at = created_at - {3 * DAY}")
    brokered.publish(shop, Step(key="a", n=0), Step(key="b", n=0))
    backdate(brokered, shop, 1500)
    brokered.publish(shop, Step(key="c", n=0), *(Other(key="d", n=n) for n in range(5)))
    brokered.start(shop)
    until(
        lambda: not brokered.count(shop, "outbox") and operations.status(catalog).subscriptions[0].queued == 3
    )
    brokered.query(shop, "UPDATE dostavka_sent SET at = created_at")

    # By itself, the subscriber knows only that nothing has come for three days.
    assert operations.status(catalog).subscriptions[0].queued_age == pytest.approx(3 * DAY, abs=100)
    exact = operations.status(catalog, producers=[shop]).subscriptions[0]
    assert exact.queued_age == pytest.approx(1500, abs=100)
    assert "3 at the broker, for up to 2" in cli.error("status", shop, catalog, "--max-age", "5m", code=3)
    assert "up to 2" in cli("status", shop, catalog, "--max-age", "1h").stdout

    page = Page(client_of(shop, catalog).get("/queue?service=catalog&subscription=catalog&window=1h"))
    assert "Oldest≤ 2" in page.text
    pale_bars = [attrs for tag, attrs in page.tags if tag == "rect" and attrs.get("class") == "pale"]
    assert 23 <= len(pale_bars) <= 28  # one a minute


def test_age_lag_and_backlog_count_from_the_producers_commit(on_server):
    shop, catalog = on_server.service("shop"), on_server.service("catalog")

    @on_server.on(catalog, Step)
    def handle(event, ctx, work):
        if event.note:
            raise Reject(event.note)
        record(event, ctx, work)

    shop.setup()
    catalog.setup()
    operations.pause(catalog)
    on_server.publish(shop, Step(key="a", n=0), Step(key="a", n=1), Step(key="dead", n=0, note="no"))
    backdate(on_server, shop, 1500)
    on_server.publish(shop, Step(key="b", n=0))
    assert backlogs(shop) == [0, 0, 0, 3, 3, 4]

    on_server.start(shop, catalog)
    until(lambda: on_server.count(catalog, "inbox", State.READY) == 4 and not on_server.count(shop, "outbox"))
    assert operations.status(catalog).subscriptions[0].oldest_age == pytest.approx(1500, abs=100)
    assert backlogs(shop) == [0, 0, 0, 3, 3, 0]
    assert backlogs(catalog, "catalog") == [0, 0, 0, 3, 3, 4]

    operations.resume(catalog)
    on_server.wait_dead(catalog)
    until(lambda: operations.series(catalog, "catalog", points=1)[0].messages == 3)
    assert operations.series(catalog, "catalog", points=1)[0].lag == pytest.approx(1500, abs=100)
    assert backlogs(catalog, "catalog") == [0, 0, 0, 3, 3, 0]
    operations.discard(catalog, operations.ALL)
    assert backlogs(catalog, "catalog") == [0, 0, 0, 3, 3, 0]
    assert (
        "Backlog not yet handledpeak 3"
        in Page(client_of(catalog).get("/queue?service=catalog&subscription=catalog")).text
    )


def test_a_producer_whose_clock_is_ahead_makes_no_wait_look_shorter(on_server):
    shop, catalog = on_server.service("shop"), on_server.subscriber()
    shop.setup()
    catalog.setup()
    on_server.publish(shop, Step(key="a", n=0))
    backdate(on_server, shop, -DAY)
    on_server.start(shop, catalog)
    until(lambda: operations.series(catalog, "catalog", points=1)[0].messages)
    assert 0 <= operations.series(catalog, "catalog", points=1)[0].lag < 100
