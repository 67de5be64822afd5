"""Dostavka through its public API and its command, with default settings unless the job names one."""

import importlib
import pkgutil
import runpy
import sys
import time

from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

import dostavka
from benchmarks import tally
from benchmarks.job import NOTE, TYPE, Job
from dostavka import Context, Event, Service

job = Job.current()
engine = create_engine(job.producer_url)
shared = {"broker": job.broker_url, "namespace": job.namespace}
sender = Service("producer", database=engine, **shared)
receiver = Service("consumer", database=job.consumer_url, **shared, **job.options.get("settings", {}))

UPSERT = text(tally.upsert_one(":key", ":number"))
UPSERT_MANY = text(tally.upsert_many(":{}"))
WAIT = job.options.get("wait")


class OrderChanged(Event, type=TYPE, key="key"):
    key: str
    number: int
    note: str


def handle(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    ctx.session.execute(UPSERT, {"key": event.key, "number": event.number})


def handle_batch(events: list[OrderChanged], ctx: Context) -> None:
    ctx.session.execute(UPSERT_MANY, tally.fold((event.key, event.number) for event in events))


if job.options.get("batch"):
    receiver.on_batch(OrderChanged)(handle_batch)
else:
    receiver.on(OrderChanged)(handle)

# The command imports these when it needs them, which would be on the clock.
for module in pkgutil.walk_packages(dostavka.__path__, "dostavka."):
    if module.name.split(".")[1] in ("cli", "runtime", "handling", "intake", "relay", "transports"):
        importlib.import_module(module.name)


def prepare():
    sender.setup()
    receiver.setup()


def fill():
    for chunk in job.chunks():
        with Session(engine) as session, session.begin():
            sender.publish_many(session, [OrderChanged(key=k, number=n, note=NOTE) for k, n in chunk])


def publish(session, key, number):
    sender.publish(session, OrderChanged(key=key, number=number, note=NOTE))


def run(service, part):
    only = [] if job.options.get("whole") else ["--only", part]
    sys.argv = ["dostavka", "run", f"{__name__}:{service}", *only]
    runpy.run_module("dostavka", run_name="__main__")


def relay():
    run("sender", "relay")


def consumer():
    run("receiver", "handlers")
