"""Two services that follow the released manual, so that both releases can run them.

As a program, `app.py ACTION DATABASE NAMESPACE [BROKER]` is what the released code runs.
"""

import sys
import time

from sqlalchemy import text
from sqlalchemy.orm import Session

from dostavka import Event, Reject, Retry, Service
from dostavka.processors import Call, source

HOUR = 3600


class Step(Event, type="test.step", key="key"):
    key: str
    n: int


class Unwanted(Event, type="test.unwanted", key="key"):
    """Nothing subscribes to it before the upgrade."""

    key: str
    n: int


class Spent(Event, type="test.spent", key="order_id"):
    order_id: int
    amount: int


class Paid(Event, type="order.paid", key="order_id"):
    """What the manual's plain SQL publishes."""

    order_id: int
    amount: int


def take_effect(ctx, key, n):
    statement = text("INSERT INTO effects (subscription, effect_key, n) VALUES ('catalog', :key, :n)")
    ctx.session.execute(statement, {"key": key, "n": n})


def add_up(event, ctx):
    """Gives an order's total so far. It counts on the state and the timer that the last payment left."""
    had_timer = ctx.cancel_timer("reminder")
    assert had_timer == (ctx.state is not None)
    ctx.state = (ctx.state or 0) + event.amount
    ctx.set_timer("reminder", after=1000 * HOUR)
    yield Step(key=f"order {event.order_id}", n=ctx.state)


def declare(database, namespace, broker=None, *, mended):
    """Until it is mended, the catalog fails on two keys and ignores one type."""
    shop = Service("shop", database=database, namespace=namespace, broker=broker)
    catalog = Service("catalog", database=database, namespace=namespace, broker=broker)

    @catalog.on(Step, *([Unwanted] if mended else []), retry=Retry(delay=HOUR, max_delay=HOUR))
    def handle(event, ctx):
        if not mended and event.key == "retried":
            raise RuntimeError("try again")
        if not mended and event.key == "dead":
            raise Reject("never")
        take_effect(ctx, event.key, event.n)

    @catalog.on(Paid)
    def note_payment(event, ctx):
        take_effect(ctx, f"order {event.order_id}", event.amount)

    totals = source("totals", Spent).stateful(int, add_up, on_timer=lambda name, ctx: None)
    totals.to(Call(lambda total, ctx: take_effect(ctx, total.key, total.n))).attach(catalog)
    return shop, catalog


def publish(shop, *events, **options):
    with Session(shop.database.engine) as session, session.begin():
        return [shop.publish(session, event, **options) for event in events]


def wait_for_rows(shop, count, rows):
    deadline = time.monotonic() + 60
    while True:
        with shop.database.engine.connect() as connection:
            found = connection.scalar(text(f"SELECT count(*) FROM {rows}"))
        if found == count:
            return
        assert time.monotonic() < deadline, f"{rows}: {found} rows, not {count}"
        time.sleep(0.02)


def fill(shop, catalog):
    """Leave a message at every stage of its way. The numbers are the states of version 1 of the tables."""
    catalog.setup()
    shop.setup()

    publish(shop, Step(key="handled", n=1), id="handled once")
    publish(shop, *(Step(key=key, n=n) for n in (1, 2) for key in ("retried", "dead")))
    publish(shop, Unwanted(key="unrouted", n=1), Unwanted(key="unrouted", n=2))
    publish(shop, Spent(order_id=7, amount=10))
    publish(shop, Step(key="delayed", n=1), delay=HOUR)
    with shop.start(), catalog.start():
        wait_for_rows(shop, 2, "effects")
        wait_for_rows(shop, 1, "dostavka_inbox WHERE state = 1")  # waits for its retry
        wait_for_rows(shop, 1, "dostavka_inbox WHERE state = 2")  # a dead letter
        wait_for_rows(shop, 4, "dostavka_inbox")  # and one behind each
        wait_for_rows(shop, 2, "dostavka_outbox WHERE state = 4")  # unrouted

    publish(shop, Step(key="sent", n=1), Step(key="retried", n=3), Spent(order_id=7, amount=20))
    with shop.start():
        wait_for_rows(shop, 2, "dostavka_outbox")

    publish(shop, Step(key="handled", n=1), id="handled once")
    publish(shop, Step(key="handled", n=2), Step(key="sent", n=2), Step(key="dead", n=3))
    publish(shop, Step(key="unsent", n=1), Step(key="unsent", n=2), Spent(order_id=7, amount=30))


def go_on_publishing(shop, catalog):
    publish(shop, Step(key="old writer", n=1), Step(key="old writer", n=2))
    publish(shop, Step(key="old writer", n=3), delay=0.01)
    [withdrawn] = publish(shop, Step(key="old writer", n=-1), delay=HOUR)
    with Session(shop.database.engine) as session, session.begin():
        assert shop.cancel(session, withdrawn)


def finish(shop, catalog):
    """Deliver all that can be delivered, two hours later."""
    for service in (catalog, shop):
        service.database.dialect.advance(2 * HOUR)
        service.setup()
    with shop.start(), catalog.start():
        wait_for_rows(shop, 0, "dostavka_scheduled")
        wait_for_rows(shop, 0, "dostavka_outbox")
        wait_for_rows(shop, 3, "dostavka_inbox")  # the dead letter's key


if __name__ == "__main__":
    import dostavka

    print(dostavka.__file__)
    action = {"fill": fill, "publish": go_on_publishing, "finish": finish}[sys.argv[1]]
    action(*declare(*sys.argv[2:], mended=action is finish))
