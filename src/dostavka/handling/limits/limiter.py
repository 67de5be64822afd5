"""The limiter: fills a process's allowances, and moves the lines that wait for them."""

import heapq
import math

from dostavka.handling.limits.allowances import Allowance, Allowances
from dostavka.handling.limits.lines import Line
from dostavka.handling.limits.reservations import HORIZON, Reservations
from dostavka.handling.limits.throttle import Demand, Outlook, Throttle
from dostavka.handling.presence import Presence
from dostavka.store import limits
from dostavka.store.database import LibraryConnection
from dostavka.store.sql import Sql

NEWS_EVERY = 0.1
"""So long may it take to hear that another process has paused a bucket, or is short of places."""
_IDLE = 1.0
_LINGER = 5.0
"""How long an unused allowance is kept."""
_BUCKETS_AT_ONCE = 500


class Limiter:
    """One for all of a service's subscriptions. It is stepped on the dispatchers' thread."""

    def __init__(
        self,
        service: str,
        allowances: Allowances,
        throttles: list[Throttle],
        presence: Presence,
        connection: LibraryConnection,
    ) -> None:
        self.allowances = allowances
        self._service = service
        self._throttles = throttles
        self._presence = presence
        self._connection = connection
        concurrency = sum(throttle.subscription.concurrency for throttle in throttles)
        self._reservations = Reservations(service, allowances, presence, concurrency)
        self._epoch = presence.epoch
        self._timers: list[tuple[float, str]] = []
        self._news_at = self._looked_at = -math.inf
        for throttle in throttles:
            throttle.scheduler.neighbours = [one.scheduler for one in throttles if one is not throttle]
            throttle.lines.neighbours = [one.lines for one in throttles if one is not throttle]

    def step(self) -> float:
        """Return the seconds until the next step, unless it is woken."""
        if not self._presence.holds(self._presence.epoch):
            return 0.05
        if self._epoch != self._presence.epoch:
            self.start_afresh()
        if self.allowances.by_bucket and self.allowances.clock() >= self._news_at:
            self._connection.run(self._hear_news)
        if buckets := self._due_buckets():
            try:
                self._connection.run(self._look_at, buckets)
            except BaseException:
                for bucket in buckets:
                    self.allowances.attend_to(bucket)
                raise
        if not self.allowances.by_bucket:
            return _IDLE
        return max(0.0, min(self._news_at - self.allowances.clock(), self.next_due()))

    def next_due(self) -> float:
        """The seconds until a bucket needs another look."""
        return self._timers[0][0] - self.allowances.clock() if self._timers else math.inf

    @property
    def has_work(self) -> bool:
        """Whether a step now would do anything. For a test harness, which has no thread to wake."""
        is_news_due = bool(self.allowances.by_bucket) and self.allowances.clock() >= self._news_at
        has_room = any(one.crowded_out and one.room > 0 for one in self._throttles)
        return is_news_due or has_room or self.allowances.wants_attention or self.next_due() <= 0

    def hurry(self) -> None:
        """Look for news in the next step."""
        self._news_at = -math.inf

    def start_afresh(self) -> None:
        """Its places may be gone: freed by others who took this process for dead, or lost in a failover."""
        self._epoch = self._presence.epoch
        for allowance in self.allowances.by_bucket.values():
            with self.allowances.lock:
                allowance.revoke()
                allowance.is_contended = allowance.held > 0
            self.allowances.attend_to(allowance.bucket)

    def _hear_news(self, sql: Sql) -> None:
        known, lock = self.allowances.by_bucket, self.allowances.lock
        pauses, now = limits.pauses(sql, self._service), self.allowances.clock()
        is_active = now - self._looked_at <= _LINGER + _IDLE
        self._news_at = now + (NEWS_EVERY if is_active else _IDLE)
        changed = []
        with lock:
            for bucket, allowance in known.items():
                is_paused = allowance.paused_until > now
                if bucket in pauses and not is_paused:
                    allowance.pause(now + pauses[bucket])
                    changed.append(bucket)
                elif is_paused and bucket not in pauses and not allowance.has_unwritten_pause:
                    allowance.paused_until = allowance.ask_at = now  # an operator has ended the pause
                    changed.append(bucket)
        if any(allowance.held for allowance in known.values()):
            for bucket in limits.contended(sql, self._service, self._presence.id):
                if bucket in known and known[bucket].held:
                    known[bucket].is_contended = True
                    changed.append(bucket)
        for bucket in changed:
            self.allowances.attend_to(bucket)

    def _due_buckets(self) -> list[str]:
        # Those that have been crowded out have waited longest.
        due = [bucket for one in self._throttles for bucket in list(one.crowded_out)[: max(0, one.room)]]
        due += self.allowances.take_wanting_attention()
        now = self.allowances.clock()
        while self._timers and self._timers[0][0] <= now:
            at, bucket = heapq.heappop(self._timers)
            allowance = self.allowances.by_bucket.get(bucket)
            if allowance is not None and allowance.look_at == at:
                allowance.look_at = math.inf
                due.append(bucket)
        due = list(dict.fromkeys(due))
        for bucket in due[_BUCKETS_AT_ONCE:]:
            self.allowances.attend_to(bucket)
        return due[:_BUCKETS_AT_ONCE]

    def _look_at(self, sql: Sql, buckets: list[str]) -> None:
        self._looked_at = now = self.allowances.clock()
        self._news_at = min(self._news_at, now + NEWS_EVERY)
        self._reservations.peers = {
            peer for one in self._throttles for peer in self._presence.peers(one.subscription.queue_name)
        }
        # 1. Reserve starts and places.
        allowances, demands = self._sort_out([self.allowances.of(bucket) for bucket in buckets])
        if demands:
            self._reservations.reserve(sql, demands)
        # 2. Store the messages that cannot start soon, and fetch those that can.
        with self.allowances.lock:
            outlooks = {one.bucket: self._outlook(one) for one in allowances if self._lines_of(one.bucket)}
        for throttle in self._throttles:
            throttle.tend(sql, outlooks)
        # 3. Let the lines go on, and decide when to look again.
        idle = [allowance for allowance in allowances if not self._go_on(allowance)]
        if with_places := [allowance.bucket for allowance in idle if allowance.all_places]:
            limits.free_places(sql, self._service, self._presence.id, with_places)

    def _sort_out(self, allowances: list[Allowance]) -> tuple[list[Allowance], dict[Allowance, Demand]]:
        """Those that are not crowded out, and the demand of those among them that need a reservation."""
        now, reservations = self.allowances.clock(), self._reservations
        room = {throttle: throttle.room for throttle in self._throttles}
        served, demands = [], {}
        for allowance in allowances:
            bucket, demand = allowance.bucket, self._demand(allowance.bucket)
            with self.allowances.lock:
                allowance.drop_lapsed(now)
                is_owed = reservations.is_owed(allowance, now)
                is_wanted = reservations.is_wanted(allowance, demand, now)
            # Starts that no worker is free to use would lapse.
            waiting = [one for one in self._throttles if bucket in one.lines.by_bucket]
            if is_wanted and waiting and not is_owed:
                roomiest = max(waiting, key=room.__getitem__)
                if room[roomiest] <= 0 and bucket not in roomiest.lines.open:
                    for throttle in waiting:
                        throttle.crowd_out(bucket)
                    continue
                room[roomiest] -= 1
            for throttle in self._throttles:
                throttle.crowded_out.pop(bucket, None)
            served.append(allowance)
            if is_wanted or is_owed:
                demands[allowance] = demand
        return served, demands

    def _lines_of(self, bucket: str) -> list[Line]:
        return [line for one in self._throttles if (line := one.lines.by_bucket.get(bucket))]

    def _demand(self, bucket: str) -> Demand:
        return sum((throttle.demand(bucket) for throttle in self._throttles), Demand())

    def _outlook(self, allowance: Allowance) -> Outlook:
        now = self.allowances.clock()
        if allowance.ask_at > now and not allowance.starts:
            return Outlook(0, 0, is_binding=True)
        by_rate = math.inf
        if allowance.spacing:
            by_rate = math.ceil(HORIZON / allowance.spacing / (1 + len(self._reservations.peers)))
        # How soon a place comes free is known only from how fast they have lately.
        free = max(0, allowance.places - allowance.running)
        by_places = free + allowance.recent_starts(now)
        likely = min(by_rate, by_places)
        return Outlook(by_rate if free else likely, likely, allowance.is_binding(now))

    def _go_on(self, allowance: Allowance) -> bool:
        """Open a bucket's lines if it can start, and set its timer. False if it is idle, and so forgotten."""
        bucket, now = allowance.bucket, self.allowances.clock()
        lines = self._lines_of(bucket)
        with self.allowances.lock:
            is_unused = not lines and not allowance.running
            if is_unused and not allowance.has_unwritten_pause and now >= allowance.used_at + _LINGER:
                del self.allowances.by_bucket[bucket]
                for throttle in self._throttles:
                    throttle.forget(bucket)
                return False
            can_start = bool(lines) and allowance.can_start(now)
            times = [allowance.used_at + _LINGER if is_unused else math.inf]
            if allowance.is_short or (lines and self._reservations.lacks_places(allowance)):
                times.append(
                    max(allowance.ask_for_places_at, now if allowance.is_short else allowance.ask_at)
                )
            if lines and allowance.starts and allowance.starts[0].at > now and not can_start:
                times.append(allowance.starts[0].at)
            elif lines and allowance.ask_at > now:
                times.append(allowance.ask_at)
            elif not is_unused:
                # A start may have lapsed, or a place come free, while the database was being asked.
                is_stuck = not can_start and allowance.running < allowance.places
                times.append(now + (0.01 if lines and is_stuck else _IDLE))
        if (at := min(times)) < allowance.look_at:
            allowance.look_at = at
            heapq.heappush(self._timers, (at, bucket))
        for throttle in self._throttles if can_start else ():
            throttle.scheduler.open_line(bucket)
        return True

    def close(self) -> None:
        """Once the workers have stopped: write down any last pause, and give the places back."""
        known = self.allowances.by_bucket.values()
        if unwritten := {allowance: Demand() for allowance in known if allowance.has_unwritten_pause}:
            self._connection.run(self._reservations.reserve, unwritten)
        self._connection.run(limits.free_places, self._service, self._presence.id)
