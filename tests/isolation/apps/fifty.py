"""Fifty subscriptions. The number in each effect is how many threads the process had."""

import threading

from tests.isolation.apps import on, service
from tests.world import Step, record

__all__ = ["service"]


def count_threads(step, ctx, work):
    record(Step(key=step.key, n=threading.active_count()), ctx, work)


for index in range(50):
    on(Step, subscription=f"part{index}")(count_threads)
