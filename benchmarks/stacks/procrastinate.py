"""Procrastinate, with a lock for each key, in an environment of its own.

It has no broker, and its queue is in the consumer's database. A job may run twice, so the task writes a
receipt. Tuned in its favour: an async task on bare psycopg, and finished jobs deleted at once.
"""

import asyncio

import procrastinate
from psycopg_pool import AsyncConnectionPool

from benchmarks import tally
from benchmarks.job import Job, plain

job = Job.current()
url, workers = plain(job.consumer_url), job.options["workers"]
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url, max_size=workers + 4))
pool = AsyncConnectionPool(url, min_size=workers, open=False)

UPSERT = tally.upsert_one("%(key)s", "%(number)s")


@app.task(name="handle")
async def handle(event: dict) -> None:
    async with pool.connection() as database:
        if (await database.execute(tally.RECEIPT, [event["id"]])).rowcount:
            await database.execute(UPSERT, event["data"])


def prepare():
    with app.open():
        app.schema_manager.apply_schema()
        app.connector.get_sync_connector().execute_query(tally.RECEIPTS)


def fill():
    with app.open():
        for chunk in job.chunks():
            jobs = [
                handle.configure(lock=key).make_new_job(event=job.cloud_event(key, number))
                for key, number in chunk
            ]
            app.job_manager.batch_defer_jobs(jobs)


def consumer():
    async def work():
        async with pool, app.open_async():
            await app.run_worker_async(concurrency=workers, delete_jobs="always")

    asyncio.run(work())
