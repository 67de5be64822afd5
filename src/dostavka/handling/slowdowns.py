"""Slows down a handler whose dependency is down, so that an outage does not turn a backlog into dead letters.

The retries of its message type then stay in the database, and one at a time is run as a probe. Other types
are not affected. The first success ends it.
"""

import logging
import threading
import time
from collections import defaultdict

from dostavka.declarations.subscription import Handler
from dostavka.store import inbox, slowdowns
from dostavka.store.records import Delivery, Lane
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

FIRST_PROBE = 0.5
LONGEST_BETWEEN_PROBES = 10.0
_SLOW_FAILURE = 1.0
_SPLITS_TO_THE_END = 60.0
"""For this long after a slow-down, failing batches are split to the end. Or many bad messages would
cause one slow-down after another, and never be found."""


class Slowdowns:
    """One subscription's, in one process. Workers report to it, and the dispatcher steps it."""

    def __init__(self, subscription: str) -> None:
        self.types: set[str] = set()
        """Those that are slowed down."""
        self.probe_at = 0.0
        self._name = subscription
        self._lock = threading.Lock()
        self._failing_keys: defaultdict[str, set[Lane]] = defaultdict(set)
        self._failed_batches: defaultdict[Handler, int] = defaultdict(int)
        self._fails_slowly: set[str] = set()
        self._recovered: set[str] = set()
        self._probes: dict[str, int | None] = {}
        self._probe_count = 0
        self._slowed_at = float("-inf")

    def is_probe(self, delivery: Delivery) -> bool:
        return delivery.type in self.types and self._probes.get(delivery.type) == delivery.seq

    def postpones(self, delivery: Delivery, handler: Handler) -> bool:
        """Whether a message should not even be tried now.

        A new message may be healthy, so it gets its first try as long as failing is cheap.
        """
        if delivery.type not in self.types or self.is_probe(delivery):
            return False
        return handler.batch or delivery.type in self._fails_slowly

    def other_failing_keys(self, delivery: Delivery) -> int:
        keys = self._failing_keys.get(delivery.type, ())
        return len(keys) - (delivery.lane in keys)

    def spare_splits_used(self, handler: Handler) -> int:
        if time.monotonic() - self._slowed_at < _SPLITS_TO_THE_END:
            return 0
        return max(0, self._failed_batches.get(handler, 0) - handler.group.bit_length())

    def note_failure(self, handler: Handler, deliveries: list[Delivery], seconds: float) -> None:
        first = deliveries[0]
        with self._lock:
            if len(deliveries) > 1:
                self._failed_batches[handler] += 1
            elif first.attempts:
                self._failing_keys[first.type].add(first.lane)
            if seconds >= _SLOW_FAILURE:
                self._fails_slowly.add(first.type)
            else:
                self._fails_slowly.discard(first.type)

    def note_success(self, handler: Handler, deliveries: list[Delivery]) -> bool:
        """True if that ends a slow-down, which the dispatcher should then write down."""
        if not (self.types or self._failing_keys or self._failed_batches):
            return False
        with self._lock:
            self._failed_batches.pop(handler, None)
            types = {delivery.type for delivery in deliveries}
            for type in types:
                self._failing_keys.pop(type, None)
            self._recovered |= types & self.types
            self.types = self.types - types
            return bool(self._recovered)

    def begin(self, sql: Sql, types: set[str], seconds: float) -> None:
        if new := types - self.types:
            slowdowns.begin(sql, self._name, new, seconds)
            self._adopt(self.types | new)
            log.error("%s: the handler of %s keeps failing, and is slowed down", self._name, sorted(new))

    def refresh(self, sql: Sql) -> None:
        """Write down this process's successes, and read what the others have found."""
        with self._lock:
            recovered, self._recovered = self._recovered, set()
        if recovered:
            slowdowns.end(sql, self._name, recovered)
            log.info("%s: the handler of %s works again", self._name, sorted(recovered))
        self._adopt(slowdowns.current(sql, self._name))

    def _adopt(self, types: set[str]) -> None:
        with self._lock:
            now = time.monotonic()
            if types - self.types:
                self._probe_count, self.probe_at = 0, now + FIRST_PROBE
            for type in types ^ self.types:
                self._failing_keys.pop(type, None)
            if types or self.types:
                self._slowed_at = now
                self._failed_batches.clear()
            self.types = types - self._recovered

    def probe(self, sql: Sql, partitions: list[int], in_memory: list[int]) -> None:
        """Make one waiting message of each slowed type ready, unless the last one has not ended yet."""
        self._probe_count += 1
        pause = min(FIRST_PROBE * 2 ** min(self._probe_count, 10), LONGEST_BETWEEN_PROBES)
        self.probe_at = time.monotonic() + pause
        # If only the older messages are bad, the newest shows it. Taking turns gives every one its chance.
        newest = self._probe_count % 2 == 1
        for type in self.types:
            if self._probes.get(type) not in in_memory:
                self._probes[type] = inbox.wake_probe(sql, self._name, type, partitions, newest)
