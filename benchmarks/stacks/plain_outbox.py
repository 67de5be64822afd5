"""The outbox and receipts as tutorials write them: 100 rows per claim, and a transaction per message."""

import json
from collections.abc import Callable

import psycopg

from benchmarks import tally
from benchmarks.job import Job, plain

job = Job.current()

CLAIM = "SELECT id, body FROM outbox ORDER BY id LIMIT 100 FOR UPDATE SKIP LOCKED"
UPSERT = tally.upsert_one("%(key)s", "%(number)s")


def encode(key, number):
    return json.dumps(job.cloud_event(key, number), separators=(",", ":")).encode()


def create_tables():
    with psycopg.connect(plain(job.producer_url)) as database:
        database.execute("CREATE TABLE outbox (id bigserial PRIMARY KEY, body bytea NOT NULL)")
    with psycopg.connect(plain(job.consumer_url)) as database:
        database.execute(tally.RECEIPTS)


def fill():
    with (
        psycopg.connect(plain(job.producer_url)) as database,
        database.cursor().copy("COPY outbox (body) FROM STDIN") as copy,
    ):
        for chunk in job.chunks():
            for event in chunk:
                copy.write_row([encode(*event)])


def relay(send: Callable[[bytes], object]):
    """`send` returns once the broker has confirmed the message."""
    database = psycopg.connect(plain(job.producer_url), autocommit=True)
    database.execute("LISTEN outbox")
    while True:
        with database.transaction():
            rows = database.execute(CLAIM).fetchall()
            for _, body in rows:
                send(body)
            if rows:
                database.execute("DELETE FROM outbox WHERE id = ANY(%s)", [[row[0] for row in rows]])
        if len(rows) < 100:
            list(database.notifies(timeout=1, stop_after=1))


def handle_once(database: psycopg.Connection, event: dict):
    if database.execute(tally.RECEIPT, [event["id"]]).rowcount:
        database.execute(UPSERT, event["data"])
    database.commit()
