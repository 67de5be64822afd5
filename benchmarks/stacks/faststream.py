"""faststream-outbox relaying to a FastStream consumer, in an environment of its own.

Tuned in its favour: uvloop, no log line per message, short polls, and bare asyncpg in the handler.
"""

import asyncio

import asyncpg
import uvloop
from faststream.rabbit import Channel, ExchangeType, QueueType, RabbitBroker, RabbitExchange, RabbitQueue
from faststream_outbox import OutboxBroker, make_outbox_table
from sqlalchemy import MetaData
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks import tally
from benchmarks.job import TYPE, Job, plain

job = Job.current()
options = job.options
metadata = MetaData()
engine = create_async_engine(
    job.producer_url.replace("+psycopg", "+asyncpg"), pool_size=options["workers"] + 2
)
outbox = OutboxBroker(engine, outbox_table=make_outbox_table(metadata, table_name="outbox"), logger=None)
rabbit = RabbitBroker(job.broker_url, logger=None)
exchange = RabbitExchange(job.namespace, type=ExchangeType.TOPIC, durable=True)
queue = RabbitQueue(job.queue, queue_type=QueueType.QUORUM, durable=True, routing_key=TYPE)

RECEIPT = "INSERT INTO receipts VALUES ($1) ON CONFLICT DO NOTHING RETURNING true"
UPSERT = tally.upsert_one("$1", "$2")


def blocking(role):
    return lambda: uvloop.run(role())


@blocking
async def prepare():
    async with engine.begin() as connection:
        await connection.run_sync(metadata.create_all)
    await engine.dispose()
    database = await asyncpg.connect(plain(job.consumer_url))
    await database.execute(tally.RECEIPTS)
    await database.close()
    await rabbit.connect()
    await (await rabbit.declare_queue(queue)).bind(await rabbit.declare_exchange(exchange), TYPE)
    await rabbit.stop()


@blocking
async def fill():
    for chunk in job.chunks(1000):
        async with engine.begin() as connection:
            events = [job.cloud_event(*event) for event in chunk]
            await outbox.publish_batch(*events, queue="events", session=connection)
    await engine.dispose()


@blocking
async def relay():
    @rabbit.publisher(exchange=exchange, routing_key=TYPE, persist=True)
    @outbox.subscriber(
        "events",
        max_workers=options["workers"],
        fetch_batch_size=options["fetch"],
        terminal_flush_batch_size=options["flush"],
        min_fetch_interval=0.005,
        max_fetch_interval=0.1,
    )
    async def forward(body: dict) -> dict:
        return body

    await rabbit.connect()
    await outbox.start()
    await asyncio.Event().wait()


@blocking
async def consumer():
    free = asyncio.Queue()  # asyncpg's own pool would spend a query on resetting each connection.
    for _ in range(options["connections"]):
        free.put_nowait(await asyncpg.connect(plain(job.consumer_url)))

    @rabbit.subscriber(queue, exchange, channel=Channel(prefetch_count=options["prefetch"]), no_reply=True)
    async def handle(event: dict) -> None:
        database = await free.get()
        try:
            async with database.transaction():
                if await database.fetchval(RECEIPT, event["id"]):
                    await database.execute(UPSERT, event["data"]["key"], event["data"]["number"])
        finally:
            free.put_nowait(database)

    await rabbit.start()
    await asyncio.Event().wait()
