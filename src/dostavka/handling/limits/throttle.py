"""Keeps a subscription's lines short: stores the messages that cannot start soon, and fetches them in time."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dostavka.declarations.subscription import Subscription
from dostavka.handling.limits.buckets import limit_name_of
from dostavka.handling.partitions import Partitions
from dostavka.handling.scheduler import Scheduler
from dostavka.store import holds, throttled
from dostavka.store.records import Delivery
from dostavka.store.sql import Sql

_LONGEST_LINE = 500
_FREED_AT_ONCE = 1000
_SURVEY_EVERY = 10.0
"""For what a frozen process stores after its partitions have been taken over."""


@dataclass(frozen=True, slots=True)
class Outlook:
    """How many starts a bucket can expect soon, in this process."""

    at_most: float
    likely: float
    is_binding: bool


@dataclass(frozen=True, slots=True)
class Demand:
    """What waits for a bucket. Any stored messages count as a full line."""

    messages: int = 0
    could_run: int = 0
    """How many of them the process could run at once, on top of what it runs."""

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(self.messages + other.messages, self.could_run + other.could_run)


class Throttle:
    """One subscription's, in one process. Only the dispatcher's thread uses it, except for `after_job`."""

    def __init__(
        self,
        subscription: Subscription,
        scheduler: Scheduler,
        partitions: Partitions,
        backlog: int,
        take_in: Callable[[Sql, list[Delivery]], object],
        refill: Callable[[], object],
    ) -> None:
        """`take_in` and `refill` are the dispatcher's: they schedule messages, and have it read more."""
        self.subscription = subscription
        self.scheduler = scheduler
        self.lines = scheduler.lines
        self.crowded_out: dict[str, None] = {}
        """The buckets for which nothing is reserved yet, because no worker would be free to use it."""
        self.has_stored = False
        """Set whenever it stores messages."""
        self._name = subscription.queue_name
        self._partitions = partitions
        self._allowances = scheduler.lines.allowances
        self._take_in = take_in
        self._refill = refill
        # A message in a line is still ready, so intake counts it. A line may grow to twice its length.
        self._all_lines_length = max(1, min(_LONGEST_LINE, backlog // 4))
        self._lengths: dict[str, int] = {}
        self._surveyed: object = None
        self._survey_at = 0.0

    def demand(self, bucket: str) -> Demand:
        if (line := self.lines.by_bucket.get(bucket)) is None:
            return Demand()
        if line.has_stored:
            return Demand(_LONGEST_LINE, self.scheduler.free_slots)
        return Demand(line.size, min(len(line.heads), self.scheduler.free_slots))

    @property
    def room(self) -> int:
        """How many more lines could be served at once."""
        return self.scheduler.free_slots - len(self.lines.open)

    def crowd_out(self, bucket: str) -> None:
        self.crowded_out[bucket] = None
        with self.scheduler.lock:
            if (line := self.lines.by_bucket.get(bucket)) is not None:
                self.lines.set_held_back(line, False)

    def after_job(self) -> None:
        if self.crowded_out and len(self.lines.open) <= self.subscription.concurrency // 4:
            self._allowances.wake()

    def released_at_once(self, bucket: str | None) -> int:
        """How many of a key's parked messages should follow one of this bucket. Any more would be parked again."""
        line = self.lines.by_bucket.get(bucket or "")
        if line is not None and line.has_stored:
            return 1
        return max(1, min(self._lengths.get(bucket or "", holds.RELEASED_AT_ONCE), holds.RELEASED_AT_ONCE))

    def forget(self, bucket: str) -> None:
        self._lengths.pop(bucket, None)

    def tend(self, sql: Sql, outlooks: Mapping[str, Outlook]) -> None:
        """Bring the lines of these buckets to the length that can start soon."""
        too_many, too_few = {}, {}
        with self.scheduler.lock:
            for bucket, outlook in outlooks.items():
                if (line := self.lines.by_bucket.get(bucket)) is None:
                    continue
                longest, length = self._length(bucket, outlook.at_most), self._length(bucket, outlook.likely)
                self.lines.set_held_back(line, outlook.is_binding)
                is_too_long = outlook.is_binding and line.size > 2 * longest
                keep = longest if is_too_long else math.inf
                if (is_too_long or line.has_stored) and (queues := self.lines.cut(line, keep)):
                    too_many[bucket] = queues
                self._lengths[bucket] = length if outlook.is_binding else holds.RELEASED_AT_ONCE
                line.fetch_at_size = length // 2
                if line.has_stored and line.size <= line.fetch_at_size and length:
                    too_few[bucket] = length - line.size
                self.lines.drop_if_empty(line)
        if too_many:
            self.has_stored = True
            throttled.put(sql, self._name, too_many)
        if too_few:
            self._fetch(sql, too_few)
        self._refill()

    def _length(self, bucket: str, starts: float) -> int:
        """In messages, since a batch takes many with each start."""
        messages = starts * self.subscription.batch_sizes[limit_name_of(bucket)]
        return int(min(messages, max(1, self._all_lines_length // len(self.lines.by_bucket))))

    def _fetch(self, sql: Sql, counts: dict[str, int]) -> None:
        mine = self._partitions.mine
        wanted, next_stored = {}, {}
        for bucket, count in counts.items():
            seqs = throttled.oldest(sql, self._name, bucket, mine, count + 1) if mine else []
            next_stored[bucket] = seqs.pop() if len(seqs) > count else math.inf
            if seqs:
                wanted[bucket] = seqs
        woken = throttled.wake(sql, self._name, wanted) if wanted else []
        buckets = {seq: bucket for bucket, seqs in wanted.items() for seq in seqs}
        for delivery in woken:
            delivery.bucket = buckets[delivery.seq]
        with self.scheduler.lock:
            for bucket, seq in next_stored.items():
                line = self.lines.line(bucket)
                line.stored_from = seq
                self.lines.drop_if_empty(line)
        self.scheduler.before_reading()
        self._take_in(sql, woken)
        self.scheduler.line_up()
        # Some may have been erased, or have gone behind a hold. Then the next ones are needed.
        for bucket in wanted.keys() - {delivery.bucket for delivery in woken}:
            self._allowances.attend_to(bucket)

    def survey(self, sql: Sql) -> bool:
        """Find the stored messages of this process's partitions: when those change, and now and then.

        Messages of a limit that this code no longer has are made ready. True if more of those may be left.
        """
        mine = self._partitions.mine
        terms = self.scheduler.claim, tuple(mine)
        if not mine or (terms == self._surveyed and time.monotonic() < self._survey_at):
            return False
        self._surveyed, self._survey_at = None, time.monotonic() + _SURVEY_EVERY
        unlimited, room = {}, _FREED_AT_ONCE
        for bucket, seq in throttled.first_of_each(sql, self._name, mine).items():
            if limit_name_of(bucket) in self.subscription.limits:
                self._note_stored(bucket, seq)
            elif room > 0 and (seqs := throttled.oldest(sql, self._name, bucket, mine, room)):
                unlimited[bucket] = seqs
                room -= len(seqs)
        if unlimited:
            throttled.wake(sql, self._name, unlimited)
        else:
            self._surveyed = terms
        return bool(unlimited)

    def _note_stored(self, bucket: str, seq: int) -> None:
        with self.scheduler.lock:
            line = self.lines.line(bucket)
            is_news, line.stored_from = seq != line.stored_from, seq
        if is_news:
            self._allowances.attend_to(bucket)
