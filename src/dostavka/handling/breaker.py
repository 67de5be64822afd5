"""Notices that a dependency is down, so that an outage does not turn a backlog into dead letters."""

import random
import threading
import time

from dostavka.handling.scheduler import Group, Lane
from dostavka.store.records import Delivery, Reason

KEYS = 20
_FIRST_PROBE = 0.5
_LONGEST = 10.0


class Breaker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failing: set[Lane] = set()
        self._wanted: bool | None = None
        self._pause = _FIRST_PROBE
        self.probe_at = 0.0

    def note(self, group: Group, tripped: bool) -> bool:
        """Learn from a committed group. True if the subscription should change its state."""
        with self._lock:
            for delivery, failure in group.failed:
                if failure.reason in (Reason.FAILED, Reason.TIMEOUT) and failure.attempts >= 2:
                    self._failing.add(delivery.lane)
            if group.handled:
                self._failing.clear()
                self._wanted = False if tripped else None
            elif len(self._failing) >= KEYS and not tripped:
                self._wanted = True
            return self._wanted is not None

    def change(self) -> bool | None:
        """Whether to trip (True) or to resume (False), once."""
        with self._lock:
            wanted, self._wanted = self._wanted, None
            return wanted

    def reset(self) -> None:
        with self._lock:
            self._failing.clear()
            self._pause = _FIRST_PROBE
            self.probe_at = time.monotonic() + _FIRST_PROBE

    def probe(self, candidates: list[Delivery]) -> list[Delivery]:
        """Choose one key's first message. The choice varies, in case only some of the messages are bad."""
        self.probe_at = time.monotonic() + self._pause
        heads = list({delivery.lane: delivery for delivery in reversed(candidates)}.values())
        if not heads:
            return []
        self._pause = min(self._pause * 2, _LONGEST)
        kind = random.choice(sorted({head.type for head in heads}))
        chosen = min(
            (head for head in heads if head.type == kind), key=lambda head: (head.attempts, random.random())
        )
        chosen.probe = True
        return [chosen]
