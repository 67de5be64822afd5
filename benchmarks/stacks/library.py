"""Dostavka with blocking SQLAlchemy handlers. The job's `handler` option chooses one."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import create_engine, text

from benchmarks import tally
from dostavka import Context, Limit, Retry, Service

from .common import WAIT, OrderChanged, consumer_settings, engine, fill, job, publish, relay, run, sender
from .models import Change, Tally

__all__ = ["consumer", "engine", "fill", "prepare", "publish", "relay"]

receiver = Service("consumer", database=create_engine(job.consumer_url), **consumer_settings)

IS_MYSQL = job.consumer_url.startswith("mysql")
UPSERT = text(tally.MYSQL_UPSERT if IS_MYSQL else tally.upsert_one(":key", ":number"))
UPSERT_MANY = text(tally.upsert_many(":{}"))


def core(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    ctx.session.execute(UPSERT, {"key": event.key, "number": event.number})


def failing(event: OrderChanged, ctx: Context) -> None:
    core(event, ctx)
    if ctx.attempt == 1 and zlib.crc32(f"{event.key} {event.number}".encode()) % 10 == 0:
        raise ConnectionError("one message in ten fails once")


def stepping(event: OrderChanged, ctx: Context) -> None:
    ctx.step("call", lambda key: {"id": key})
    core(event, ctx)


@contextmanager
def empty_middleware(ctx: Context) -> Iterator[None]:
    yield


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


HANDLERS = {
    "core": (core, {}),
    # The default first pause, a second, would be most of what is measured.
    "failing": (failing, {"retry": Retry(delay=0.01)}),
    "limited": (core, {"limit": Limit(rate=100_000, running=1000)}),
    "stepping": (stepping, {}),
    "orm": (orm, {}),
    "orm-update": (orm_update, {}),
    "batch": (batch, {}),
}
handler, options = HANDLERS[job.options.get("handler", "core")]
declare = receiver.on_batch if handler is batch else receiver.on
declare(OrderChanged, **options)(handler)
for _ in range(job.options.get("middlewares", 0)):
    receiver.use(empty_middleware)


def prepare():
    sender.setup()
    receiver.setup()


def consumer():
    run(f"{__name__}:receiver", "handlers")
