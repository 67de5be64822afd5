"""Dostavka with a handler that runs its statement and also publishes an event.

The new events wait in the consumer's outbox until the clock has stopped. A third service then tallies
them in the producer's database, so that they too are checked for loss, repeats and order.
"""

import time

from sqlalchemy import create_engine, text

from benchmarks import tally
from dostavka import Context, Event, Service

from .common import (
    WAIT,
    OrderChanged,
    consumer_settings,
    engine,
    fill,
    job,
    publish,
    relay,
    run,
    sender,
    shared,
)

__all__ = ["auditor", "consumer", "engine", "fill", "prepare", "publish", "relay"]

receiver = Service("consumer", database=create_engine(job.consumer_url), **consumer_settings)
audit = Service("audit", database=engine, **shared)

UPSERT = text(tally.upsert_one(":key", ":number"))
UPSERT_MANY = text(tally.upsert_many(":{}"))


class OrderCounted(Event, type="order.counted", key="key"):
    key: str
    number: int
    note: str


@receiver.on(OrderChanged)
def count_and_publish(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    ctx.session.execute(UPSERT, {"key": event.key, "number": event.number})
    ctx.publish(OrderCounted(key=event.key, number=event.number, note=event.note))


@audit.on_batch(OrderCounted)
def count_published(events: list[OrderCounted], ctx: Context) -> None:
    ctx.session.execute(UPSERT_MANY, tally.fold((event.key, event.number) for event in events))


def prepare():
    for service in sender, receiver, audit:
        service.setup()


def consumer():
    run(f"{__name__}:receiver", "handlers")


def auditor():
    with receiver.start(only="relay"):
        run(f"{__name__}:audit", "handlers")
