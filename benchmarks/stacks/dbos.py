"""DBOS, with one running workflow for each key, in an environment of its own.

It has no broker, and its queue is in the consumer's database. Tuned in its favour: short polls, and READ
COMMITTED in place of its default, SERIALIZABLE.
"""

import threading
import time

from dbos import DBOS, DBOSClient, SQLAlchemyDatasource
from sqlalchemy import text

from benchmarks import tally
from benchmarks.job import Job

job = Job.current()
QUEUE, VERSION = "events", "benchmark"
UPSERT = text(tally.upsert_one(":key", ":number"))

DBOS(
    config={
        "name": "consumer",
        "system_database_url": job.consumer_url,
        "application_version": VERSION,
        "log_level": "ERROR",
    }
)
database = SQLAlchemyDatasource.create(job.consumer_url, {"pool_size": job.options["workers"]})


@database.transaction(isolation_level="READ COMMITTED")
def count(key: str, number: int) -> None:
    database.sql_session().execute(UPSERT, {"key": key, "number": number})


@DBOS.workflow(name="handle")
def handle(event: dict) -> None:
    count(event["key"], event["number"])


def prepare():
    DBOS.launch()
    DBOS.register_queue(
        QUEUE, partition_concurrency=1, worker_concurrency=job.options["workers"], polling_interval_sec=0.01
    )
    DBOS.destroy()


def fill():
    client = DBOSClient(system_database_url=job.consumer_url)
    options = {"queue_name": QUEUE, "workflow_name": "handle", "app_version": VERSION}
    for chunk in job.chunks(job.keys):
        for key, number in chunk:
            client.enqueue(options | {"queue_partition_key": key}, job.cloud_event(key, number)["data"])
        time.sleep(0.002)  # It orders a partition by the millisecond of enqueueing.
    client.destroy()


def consumer():
    DBOS.launch()
    threading.Event().wait()
