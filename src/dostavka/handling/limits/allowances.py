"""The starts and places that one process has reserved, from which its workers take their permits."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dostavka.declarations.limit import Limit
from dostavka.handling.limits.buckets import limit_name_of

EARLY = 0.005
"""A start may be used this long before its time, so that a high rate needs no timer for each."""
_RECENT = 1.0
_BINDS_FOR = 0.25


class Start(NamedTuple):
    at: float
    lapses_at: float
    """Starts that were put off and then used together would make a burst."""


class Allowance:
    """One bucket's. Times are by `Allowances.clock`, and `Allowances.lock` guards it."""

    def __init__(self, bucket: str, limit: Limit, now: float) -> None:
        self.bucket = bucket
        self.spacing = limit.spacing
        self.all_places = limit.running
        """Those of all processes together."""
        self.is_granted = False
        """Whether the database has been asked since the last pause."""
        self.ask_at = -math.inf
        """Asking earlier is in vain: the bucket is paused, or its next start is far off."""
        self.used_at = now
        self.bound_at = -math.inf
        """When the limit itself last kept a message from starting."""
        self.look_at = math.inf
        """When the limiter's timer for it is set."""

        self.starts: deque[Start] = deque()
        self.chunk = 0
        """How many starts the last reservation asked for."""
        self.last_reserved = 0.0
        """The time of the last of those, by the database's clock."""
        self.last_has_lapsed = False

        self.running = 0
        self.places = math.inf if limit.running is None else 0
        """How many may run in this process."""
        self.held = 0
        """The places that the database counts as this process's. Never fewer than it uses."""
        self.holding_since = now
        self.is_short = False
        """Whether it has told the others that it wants some of their places."""
        self.is_contended = False
        """Whether another process has told it so."""
        self.ask_for_places_at = -math.inf

        self.paused_until = -math.inf
        self.has_unwritten_pause = False

        self._started = self._started_before = 0
        self._counted_since = now

    def can_start(self, now: float) -> bool:
        """Ask only for a message that waits. If the limit is why it cannot, that is noted."""
        if not self.is_granted:
            return False
        if self.starts and self.starts[0].lapses_at < now:
            self.drop_lapsed(now)
        if self.running >= self.places or (self.starts and self.starts[0].at > now + EARLY):
            self.bound_at = now
            return False
        return bool(self.starts) or not self.spacing

    def is_binding(self, now: float) -> bool:
        """For a message that waits: whether the limit holds it back, or has just held one back."""
        self.can_start(now)
        return self.ask_at > now or now - self.bound_at < _BINDS_FOR

    def drop_lapsed(self, now: float) -> None:
        while self.starts and self.starts[0].lapses_at < now:
            self.starts.popleft()
            self.last_has_lapsed = not self.starts

    def start(self, now: float) -> None:
        self.running += 1
        self._started += 1
        self.used_at = now
        if self.spacing:
            self.starts.popleft()

    def recent_starts(self, now: float) -> int:
        """About how many there were in the last second."""
        if (elapsed := now - self._counted_since) >= _RECENT:
            self._started_before = int(self._started * _RECENT / elapsed + 0.5)
            self._started, self._counted_since = 0, now
        return max(self._started, self._started_before)

    @property
    def has_surplus(self) -> bool:
        """Whether it holds a place that it has agreed to give up, and no longer uses."""
        return self.held > max(self.places, self.running)

    def revoke(self) -> None:
        """Start nothing more until the database has been asked again."""
        self.is_granted = False
        self.starts.clear()

    def pause(self, until: float) -> None:
        self.revoke()
        self.paused_until = self.ask_at = max(until, self.paused_until)


class Allowances:
    """All of a service's, in one process. Thread-safe, and it never waits for the database."""

    def __init__(self, limits: Mapping[str, Limit]) -> None:
        self.limits = limits
        self.by_bucket: dict[str, Allowance] = {}
        self.lock = threading.Lock()
        self.clock: Callable[[], float] = time.monotonic
        """A test harness puts its own here."""
        self.wake: Callable[[], object] = lambda: None
        """Has the limiter stepped soon. Whoever steps it sets this."""
        self._wanting_attention: dict[str, None] = {}

    def try_start(self, bucket: str) -> Allowance | None:
        """Use up a start and take a place. The result is the permit, to be given to `finish`."""
        now = self.clock()
        with self.lock:
            allowance = self.by_bucket.get(bucket)
            if allowance is None or not allowance.can_start(now):
                return None
            allowance.start(now)
            is_running_low = allowance.chunk > 1 and len(allowance.starts) == allowance.chunk // 2
        if is_running_low:
            self.attend_to(bucket)
        return allowance

    def finish(self, permit: Allowance) -> None:
        with self.lock:
            permit.running -= 1
            has_surplus = permit.has_surplus
        if has_surplus:
            self.attend_to(permit.bucket)

    def pause(self, permit: Allowance, seconds: float) -> None:
        """It holds in this process at once. The limiter then tells the others."""
        with self.lock:
            permit.pause(self.clock() + seconds)
            permit.has_unwritten_pause = True
        self.attend_to(permit.bucket)

    def attend_to(self, bucket: str) -> None:
        """Have the limiter look at a bucket in its next step."""
        with self.lock:
            self._wanting_attention[bucket] = None
        self.wake()

    @property
    def wants_attention(self) -> bool:
        return bool(self._wanting_attention)

    def take_wanting_attention(self) -> list[str]:
        with self.lock:
            buckets, self._wanting_attention = self._wanting_attention, {}
        return list(buckets)

    def of(self, bucket: str) -> Allowance:
        """Made on first use. Only the limiter calls this."""
        if bucket not in self.by_bucket:
            self.by_bucket[bucket] = Allowance(bucket, self.limits[limit_name_of(bucket)], self.clock())
        return self.by_bucket[bucket]
