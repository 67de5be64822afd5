"""Celery behind a hand-written outbox, in an environment of its own.

The outbox and the receipts are the textbook's. The solo pool is the only one that keeps order, and also the
one with the least overhead. Tuned in its favour: a large prefetch, no results, no events, and bare psycopg.
"""

import functools
import json

import psycopg
from celery import Celery

from benchmarks.job import Job, plain

from . import plain_outbox

job = Job.current()
app = Celery(broker=job.broker_url)
app.conf.update(
    task_default_queue=job.queue,
    task_default_queue_type="quorum",
    task_acks_late=True,
    task_ignore_result=True,
    worker_prefetch_multiplier=100,
    worker_enable_remote_control=False,
    broker_transport_options={"confirm_publish": True},
)

fill = plain_outbox.fill


@functools.cache
def database():
    return psycopg.connect(plain(job.consumer_url))


@app.task(name="handle")
def handle(event: dict) -> None:
    plain_outbox.handle_once(database(), event)


def prepare():
    plain_outbox.create_tables()
    with app.connection_for_write() as connection:
        app.amqp.queues[job.queue](connection).declare()


def relay():
    with app.producer_or_acquire() as producer:
        plain_outbox.relay(lambda body: handle.apply_async([json.loads(body)], producer=producer))


def consumer():
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    app.worker_main(["--quiet", "worker", "--pool=solo", "--concurrency=1", *quiet])
