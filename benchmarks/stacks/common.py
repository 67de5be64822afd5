"""What every Dostavka stack shares: the contract, the producer, and the way to run a service.

All of them use the public API and the command, with default settings unless the job names one.
"""

import importlib
import pkgutil
import runpy
import sys

from sqlalchemy import create_engine
from sqlalchemy.orm import Session

import dostavka
from benchmarks.job import Job
from dostavka import Service

from .models import OrderChanged

job = Job.current()
WAIT = job.options.get("wait")  # Seconds that a handler waits, as for another service, before anything else.

engine = create_engine(job.producer_url)
shared = {"broker": job.broker_url, "namespace": job.namespace}
consumer_settings = shared | job.options.get("settings", {})
sender = Service("producer", database=engine, **shared)


# The command imports these when it needs them, which would be on the clock.
for module in pkgutil.walk_packages(dostavka.__path__, "dostavka."):
    if module.name.split(".")[1] in ("cli", "runtime", "handling", "intake", "relay", "transports"):
        importlib.import_module(module.name)


def fill():
    for chunk in job.chunks():
        with Session(engine) as session, session.begin():
            sender.publish_many(session, [OrderChanged(key=k, number=n, note=job.note) for k, n in chunk])


def publish(session, key, number):
    sender.publish(session, OrderChanged(key=key, number=number, note=job.note))


def run(app, part):
    only = [] if job.options.get("whole") else ["--only", part]
    sys.argv = ["dostavka", "run", app, *only]
    runpy.run_module("dostavka", run_name="__main__")


def relay():
    run(f"{__name__}:sender", "relay")
