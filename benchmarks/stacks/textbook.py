"""The hand-written outbox on blocking pika, with a confirm for each message."""

import json

import pika
import psycopg
from sqlalchemy import column, create_engine, insert, table, text

from benchmarks.job import TYPE, Job, plain

from . import plain_outbox

job = Job.current()
engine = create_engine(job.producer_url)
fill = plain_outbox.fill

OUTBOX = insert(table("outbox", column("body")))
NOTIFY = text("NOTIFY outbox")


def open_channel():
    return pika.BlockingConnection(pika.URLParameters(job.broker_url)).channel()


def prepare():
    plain_outbox.create_tables()
    channel = open_channel()
    channel.exchange_declare(job.namespace, "topic", durable=True)
    channel.queue_declare(job.queue, durable=True, arguments={"x-queue-type": "quorum"})
    channel.queue_bind(job.queue, job.namespace, TYPE)
    channel.connection.close()


def publish(session, key, number):
    session.execute(OUTBOX, {"body": plain_outbox.encode(key, number)})
    if job.options.get("notify"):
        session.execute(NOTIFY)


def relay():
    channel = open_channel()
    channel.confirm_delivery()
    properties = pika.BasicProperties(content_type="application/cloudevents+json", delivery_mode=2)
    plain_outbox.relay(
        lambda body: channel.basic_publish(job.namespace, TYPE, body, properties, mandatory=True)
    )


def consumer():
    database = psycopg.connect(plain(job.consumer_url))

    def handle(channel, delivery, _properties, body):
        plain_outbox.handle_once(database, json.loads(body))
        channel.basic_ack(delivery.delivery_tag)

    channel = open_channel()
    channel.basic_qos(prefetch_count=100)
    channel.basic_consume(job.queue, handle)
    channel.start_consuming()
