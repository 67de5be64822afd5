"""Dostavka with async SQLAlchemy handlers on asyncpg. The job's `handler` option chooses one."""

import asyncio

from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks import tally
from dostavka import Context, Service

from .common import WAIT, OrderChanged, consumer_settings, engine, fill, job, publish, relay, run, sender
from .models import Change

__all__ = ["consumer", "engine", "fill", "prepare", "publish", "relay"]

database = create_async_engine(job.consumer_url.replace("+psycopg", "+asyncpg"))
receiver = Service("consumer", database=database, **consumer_settings)

UPSERT = text(tally.upsert_one(":key", ":number"))


async def core(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        await asyncio.sleep(WAIT)
    await ctx.session.execute(UPSERT, {"key": event.key, "number": event.number})


async def orm(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        await asyncio.sleep(WAIT)
    ctx.session.add(Change(key=event.key, number=event.number))


handler = {"core": core, "orm": orm}[job.options.get("handler", "core")]
receiver.on(OrderChanged)(handler)


def prepare():
    sender.setup()
    receiver.setup()


def consumer():
    run(f"{__name__}:receiver", "handlers")
