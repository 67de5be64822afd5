"""Dostavka with a handler that never uses the database.

The handler notes each call in memory. A thread of the benchmark's own copies the notes to the tally, so
that the run is checked like any other. The clock stops at the last call's copy, not at its receipt.
"""

import threading
import time
from collections import deque

import psycopg
from sqlalchemy import create_engine

from benchmarks import tally
from benchmarks.job import plain
from dostavka import Context, Service

from .common import WAIT, OrderChanged, consumer_settings, fill, job, relay, run, sender

__all__ = ["consumer", "fill", "prepare", "relay"]

receiver = Service("consumer", database=create_engine(job.consumer_url), **consumer_settings)
calls = deque()

UPSERT_MANY = tally.upsert_many("%({})b")
COPY_INTERVAL = 0.05


@receiver.on(OrderChanged)
def note(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    calls.append((event.key, event.number))


def copy_calls(stopped: threading.Event) -> None:
    with psycopg.connect(plain(job.consumer_url), autocommit=True) as database:
        while not stopped.wait(COPY_INTERVAL) or calls:
            if taken := [calls.popleft() for _ in range(len(calls))]:
                database.execute(UPSERT_MANY, tally.fold(taken))


def prepare():
    sender.setup()
    receiver.setup()


def consumer():
    stopped = threading.Event()
    copier = threading.Thread(target=copy_calls, args=[stopped])
    copier.start()
    try:
        run(f"{__name__}:receiver", "handlers")
    finally:
        stopped.set()
        copier.join()
