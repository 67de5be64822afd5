"""The outbox as tutorials write it: 100 rows per claim, a confirm and a transaction per message."""

import json

import pika
import psycopg
from sqlalchemy import column, create_engine, insert, table, text

from benchmarks import tally
from benchmarks.job import TYPE, Job, cloud_event, plain

job = Job.current()
engine = create_engine(job.producer_url)

OUTBOX = insert(table("outbox", column("body")))
NOTIFY = text("NOTIFY outbox")
CLAIM = "SELECT id, body FROM outbox ORDER BY id LIMIT 100 FOR UPDATE SKIP LOCKED"
RECEIPT = "INSERT INTO receipts VALUES (%s) ON CONFLICT DO NOTHING"
UPSERT = tally.upsert_one("%(key)s", "%(number)s")


def encode(key, number):
    return json.dumps(cloud_event(key, number), separators=(",", ":")).encode()


def open_channel():
    return pika.BlockingConnection(pika.URLParameters(job.broker_url)).channel()


def prepare():
    with psycopg.connect(plain(job.producer_url)) as database:
        database.execute("CREATE TABLE outbox (id bigserial PRIMARY KEY, body bytea NOT NULL)")
    with psycopg.connect(plain(job.consumer_url)) as database:
        database.execute("CREATE TABLE receipts (id text PRIMARY KEY)")
    channel = open_channel()
    channel.exchange_declare(job.namespace, "topic", durable=True)
    channel.queue_declare(job.queue, durable=True, arguments={"x-queue-type": "quorum"})
    channel.queue_bind(job.queue, job.namespace, TYPE)
    channel.connection.close()


def fill():
    with (
        psycopg.connect(plain(job.producer_url)) as database,
        database.cursor().copy("COPY outbox (body) FROM STDIN") as copy,
    ):
        for chunk in job.chunks():
            for event in chunk:
                copy.write_row([encode(*event)])


def publish(session, key, number):
    session.execute(OUTBOX, {"body": encode(key, number)})
    if job.options.get("notify"):
        session.execute(NOTIFY)


def relay():
    database = psycopg.connect(plain(job.producer_url), autocommit=True)
    database.execute("LISTEN outbox")
    channel = open_channel()
    channel.confirm_delivery()
    properties = pika.BasicProperties(content_type="application/cloudevents+json", delivery_mode=2)
    while True:
        with database.transaction():
            rows = database.execute(CLAIM).fetchall()
            for _, body in rows:
                channel.basic_publish(job.namespace, TYPE, body, properties, mandatory=True)
            if rows:
                database.execute("DELETE FROM outbox WHERE id = ANY(%s)", [[row[0] for row in rows]])
        if len(rows) < 100:
            list(database.notifies(timeout=1, stop_after=1))


def consumer():
    database = psycopg.connect(plain(job.consumer_url))

    def handle(channel, delivery, _properties, body):
        event = json.loads(body)
        if database.execute(RECEIPT, [event["id"]]).rowcount:
            database.execute(UPSERT, event["data"])
        database.commit()
        channel.basic_ack(delivery.delivery_tag)

    channel = open_channel()
    channel.basic_qos(prefetch_count=100)
    channel.basic_consume(job.queue, handle)
    channel.start_consuming()
