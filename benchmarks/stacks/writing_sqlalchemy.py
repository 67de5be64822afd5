"""Business transactions on SQLAlchemy's ORM, blocking or async.

The job's `event` option says how the event is written: "insert" by hand, "publish", or "hook" with the save.
"""

import asyncio

from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Mapped, mapped_column, sessionmaker

from benchmarks.job import Job
from dostavka import RecordsEvents, Service

from . import plain_outbox
from .models import Base, OrderChanged
from .textbook import OUTBOX

job = Job.current()
how, is_async = job.options["event"], job.options.get("async")
if is_async:
    sessions = async_sessionmaker(create_async_engine(job.producer_url.replace("+psycopg", "+asyncpg")))
    loop = asyncio.new_event_loop()
else:
    sessions = sessionmaker(create_engine(job.producer_url))
service = Service("producer", database=sessions, broker=job.broker_url, namespace=job.namespace)


class Order(*([RecordsEvents] if how == "hook" else []), Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str]
    number: Mapped[int]
    note: Mapped[str]


def write(session, key, number):
    """Return what an async caller must await, if anything."""
    session.add(order := Order(key=key, number=number, note=job.note))
    if how == "insert":
        return session.execute(OUTBOX, {"body": plain_outbox.encode(key, number)})
    event = OrderChanged(key=key, number=number, note=job.note)
    if how == "publish":
        return service.publish(session, event)
    order.record(event)
    return None


async def transact_async(key, number):
    async with sessions.begin() as session:
        if written := write(session, key, number):
            await written


def transact(key, number):
    if is_async:
        loop.run_until_complete(transact_async(key, number))
        return
    with sessions.begin() as session:
        write(session, key, number)


def prepare():
    plain_outbox.create_tables()
    service.setup()


def fill():
    pass
