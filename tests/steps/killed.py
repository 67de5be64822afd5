"""A handler with three steps, which prints its calls and kills its process at the point named in argv."""

import signal
import sys

from dostavka import Retry
from tests.isolation.apps import on, service
from tests.steps.support import step
from tests.world import Step, record


def reach(point):
    if point == sys.argv[1]:
        signal.raise_signal(signal.SIGKILL)


@on(Step, retry=Retry(attempts=20, delay=0.01))
def fulfil(event, ctx, work):
    record(event, ctx, work)  # so it holds its connection, and on SQLite the write lock
    reach("before charge")
    for name in ("charge", "label", "mail"):

        def call(key, name=name):
            print("called", name, key, flush=True)
            reach(f"within {name}")
            return f"{name} {key}"

        print("got", step(work, ctx, name, call), flush=True)
        reach(f"after {name}")


service.run()
