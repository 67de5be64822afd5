"""What a bad day does to handlers, decided by a seed."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

from dostavka.errors import ConnectionLost
from dostavka.handling.scheduler import Scheduler
from dostavka.store.database import Link, Unit

T = TypeVar("T")


class Crash(ConnectionLost):
    """To the engine it is a connection lost before the commit, which spends no attempt."""


class Hostility:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._crashes: dict[tuple[str, str, str], int] = {}

    def arrived(self, queue: str, source: str, id: str) -> None:
        # Drawn on arrival, whose order does not depend on how fast the machine is, as that of groups does.
        self._crashes.setdefault((queue, source, id), self.random.choice((1, 1, 2)))

    def crashes(self, queue: str, source: str, id: str) -> bool:
        """Whether this run of a message is lost. Its first always is, so no seed hides an effect that repeats."""
        left = self._crashes.get((queue, source, id), 1)
        self._crashes[queue, source, id] = max(0, left - 1)
        return left > 0


class CrashingLink:
    """A worker's link that loses transactions after their handlers have run."""

    def __init__(self, link: Link, queue: str, scheduler: Scheduler, hostility: Hostility) -> None:
        self._link = link
        self._queue = queue
        self._scheduler = scheduler
        self._hostility = hostility

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def handle(self, work: Callable[[Unit], T]) -> T:
        def doomed(unit: Unit) -> T:
            result = work(unit)
            handled = [one for group in self._scheduler.groups for one in group.handled]
            if sum(self._hostility.crashes(self._queue, one.source, one.id) for one in handled):
                raise Crash("hostile mode lost this transaction before its commit")
            return result

        return self._link.handle(doomed)
