"""Dostavka with blocking SQLAlchemy handlers. The job's `handler` option chooses one."""

import time

from sqlalchemy import create_engine, text

from benchmarks import tally
from dostavka import Context, Service

from .common import WAIT, OrderChanged, consumer_settings, engine, fill, job, publish, relay, run, sender
from .models import Change, Tally

__all__ = ["consumer", "engine", "fill", "prepare", "publish", "relay"]

receiver = Service("consumer", database=create_engine(job.consumer_url), **consumer_settings)

UPSERT = text(tally.upsert_one(":key", ":number"))
UPSERT_MANY = text(tally.upsert_many(":{}"))


def core(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    ctx.session.execute(UPSERT, {"key": event.key, "number": event.number})


def orm(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    ctx.session.add(Change(key=event.key, number=event.number))


def orm_update(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    row = ctx.session.get(Tally, event.key)
    if row is None:
        row = Tally(key=event.key, **tally.empty_row(event.number))
        ctx.session.add(row)
    tally.count(row, event.number)


def batch(events: list[OrderChanged], ctx: Context) -> None:
    ctx.session.execute(UPSERT_MANY, tally.fold((event.key, event.number) for event in events))


handler = {"core": core, "orm": orm, "orm-update": orm_update, "batch": batch}[
    job.options.get("handler", "core")
]
declare = receiver.on_batch if handler is batch else receiver.on
declare(OrderChanged)(handler)


def prepare():
    sender.setup()
    receiver.setup()


def consumer():
    run(f"{__name__}:receiver", "handlers")
