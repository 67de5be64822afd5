"""Hostile mode: which attempts crash, decided by a seed."""

import random
from collections import Counter
from typing import Any

from dostavka.errors import ConnectionLost
from dostavka.handling.context import HandlerContext
from dostavka.handling.scheduler import Job
from dostavka.handling.transaction import HandlerTransaction
from dostavka.handling.worker import Worker
from dostavka.store.records import Delivery, StepAddress

_MOST_CRASHES_AFTER_STEPS = 50
"""For one message. A handler whose steps have new names on each run would otherwise never finish."""


class Crash(ConnectionLost):
    """To the engine it is a connection lost before the commit, which spends no attempt."""


class CrashPlan:
    """Decides how often each message's handler is crashed before it may commit."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._crashes: dict[tuple[str, str, str], int] = {}
        self._crashes_after_steps: Counter[tuple[int, str]] = Counter()

    def arrived(self, queue: str, source: str, id: str) -> None:
        """Draw a new message's number of crashes."""
        # Drawn on arrival, whose order does not depend on how fast the machine is, as that of batches does.
        self._crashes.setdefault((queue, source, id), self.random.choice((1, 1, 2)))

    def crashes(self, queue: str, source: str, id: str) -> bool:
        """Whether this run of a message is lost. Its first always is, so no seed hides an effect that repeats."""
        left = self._crashes.get((queue, source, id), 1)
        self._crashes[queue, source, id] = max(0, left - 1)
        return left > 0

    def crashes_after_step(self, step: StepAddress) -> bool:
        """Whether a run is lost as soon as a step has stored its result, so that each gap between steps is tried."""
        self._crashes_after_steps[step.seq, step.id] += 1
        return self._crashes_after_steps[step.seq, step.id] <= _MOST_CRASHES_AFTER_STEPS


class CrashingWorker(Worker):
    """Loses transactions after their handlers have run."""

    def __init__(self, crash_plan: CrashPlan, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._crash_plan = crash_plan

    def _failed(self, job: Job, failed: list[Delivery], error: BaseException) -> None:
        if isinstance(error, Crash):  # a handler may have more steps than free interruptions
            self.failures.interruptions.pop(failed[0].id, None)
        super()._failed(job, failed, error)

    def _commit(
        self, job: Job, transaction: HandlerTransaction, contexts: list[HandlerContext], has_hooks: bool
    ) -> None:
        if sum(self._crash_plan.crashes(self._name, one.source, one.id) for one in contexts):
            raise Crash("hostile mode lost this transaction before its commit")
        super()._commit(job, transaction, contexts, has_hooks)
