"""A handler that forks in the middle of its transaction, in the way that the message's note names."""

import gc
import multiprocessing
import threading
import time

from dostavka import Retry
from tests.isolation.apps import on, service
from tests.world import Step, record

__all__ = ["service"]

forks = multiprocessing.get_context("fork")


def start_child(seconds):
    started = forks.Event()

    def live():
        gc.collect()  # Finalizers of what the child inherited must not say goodbye on the parent's connections.
        started.set()
        time.sleep(seconds)

    child = forks.Process(target=live)
    child.start()
    started.wait(30)
    return child


def report_end(child):
    child.join(5)
    print("child ended with", child.exitcode, flush=True)
    child.kill()


@on(Step, retry=Retry(attempts=1))
def handle(step, ctx, work):
    record(step, ctx, work)
    if step.note == "fork and hang":
        print(f"forked {start_child(seconds=90).pid}", flush=True)
        work.wait(threading.Event())
    elif step.note == "terminate a child":
        child = start_child(seconds=90)
        child.terminate()
        report_end(child)
    elif step.note == "let a child finish":
        report_end(start_child(seconds=0))
