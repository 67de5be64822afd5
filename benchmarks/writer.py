"""The business transaction: a row and an event through a SQLAlchemy session, unless the stack has its own."""

import itertools
import time

from sqlalchemy import column, insert, table
from sqlalchemy.orm import Session

from .job import Job, wait_for_start

SCHEMA = "CREATE TABLE orders (id bigserial PRIMARY KEY, key text, number int, note text)"
ORDER = insert(table("orders", column("key"), column("number"), column("note")))


def transact(job: Job, stack, key: str, number: int) -> None:
    if hasattr(stack, "transact"):
        stack.transact(key, number)
        return
    with Session(stack.engine) as session, session.begin():
        session.execute(ORDER, {"key": key, "number": number, "note": job.note})
        stack.publish(session, key, number)


def paced(job: Job, stack) -> None:
    wait_for_start()
    began = time.monotonic()
    for index in range(job.start, job.stop):
        time.sleep(max(0, began + (index - job.start) / job.options["rate"] - time.monotonic()))
        transact(job, stack, *job.event(index))
    wait_for_start()  # Stay, like an application, so that work done after the commit is finished.


def flat_out(job: Job, stack) -> None:
    events = map(job.event, itertools.count())
    for event in itertools.islice(events, 20):  # Connects, and fills the statement caches.
        transact(job, stack, *event)
    wait_for_start()
    for event in events:
        transact(job, stack, *event)
