"""Holds the messages that a process has read, and says which may run now.

A key is in at most one job at a time, and its messages leave in the order in which they were read. When
one of them fails or its fate is unknown, the key's others are forgotten, and the database decides what
comes next.
"""

import heapq
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from dostavka.declarations.subscription import Handler, Subscription
from dostavka.handling.exclusive import PROCESS_LOCK
from dostavka.handling.limits.allowances import Allowance, Allowances
from dostavka.handling.limits.lines import Lines
from dostavka.handling.transaction import HandlerTransaction
from dostavka.store.records import Delivery, Lane, Suspicion

_BATCH_BYTES = 16 << 20

Heads = list[tuple[int, float, Lane]]
"""A heap of lanes that can run: the first message's number, since when, and the lane."""


@dataclass(frozen=True, eq=False, slots=True)
class Claim:
    """Under what terms messages were read. When those end, the scheduler gets a new one."""

    token: str
    """Of the process's row in the `claims` table."""
    epoch: int
    """Of the process's heartbeat."""


@dataclass(eq=False, slots=True)
class Job:
    """One attempt: a single message, or a batch."""

    deliveries: list[Delivery]
    handler: Handler
    """The one that is running, or until the message is decoded, the likely one."""
    claim: Claim
    ready_at: float
    """Since when it could have run. Its transaction must not have begun earlier."""
    started_at: float
    called_at: float
    """When its time limit began."""
    transaction: HandlerTransaction | None = None
    permit: Allowance | None = None
    """Its start and its place under its handler's limit."""
    is_throttled: bool = False
    waits_for_commit: bool = True
    shares_receipt: bool = False
    """Whether its receipt is left to be written with others. See `shared_receipts.py`."""
    committing_at: float = 0.0
    is_lazy: bool = False
    """Whether its commit does not wait for the disk."""
    ended_at: float | None = None
    """Set by whoever gets to settle the job: its worker, or the watchdog."""
    is_given_up: bool = False
    is_excused: bool = False
    """Whether its time may have gone to something else than its own message."""

    @property
    def waits_for_library(self) -> bool:
        """Whether it waits for a connection or for its commit's answer, which no further thread would speed up."""
        transaction = self.transaction
        if transaction is None:
            return False
        return transaction.waiting_since is not None or transaction.is_connecting or transaction.awaits_answer

    def seconds_used(self, now: float) -> float:
        """Of its time limit. A wait for one of the pool's connections does not count."""
        if self.transaction is None:
            return now - self.called_at
        return (self.transaction.waiting_since or now) - self.called_at - self.transaction.waited


class Scheduler:
    """One subscription's, in one process. Thread-safe."""

    def __init__(
        self, subscription: Subscription, is_current: Callable[[int], bool], allowances: Allowances
    ) -> None:
        """`is_current` says whether the leases of a heartbeat's epoch surely still hold."""
        self.claim = Claim("", -1)
        self.running: set[Job] = set()
        self.waiting = 0
        """How many messages have been read and are in no job. Those in `lines` do not count."""
        self.lines = Lines(allowances, lambda: self.free_slots > 0)
        """The lanes that wait for a limit."""
        self.neighbours: list[Scheduler] = []
        """Those of the other subscriptions that have limits."""
        self._subscription = subscription
        self._is_current = is_current
        self.lock = threading.Lock()
        self._lanes: dict[Lane, deque[Delivery]] = {}
        self._busy: set[Lane] = set()
        self._heads: Heads = []
        self._forgotten: set[Lane] = set()

    @property
    def can_start(self) -> bool:
        return bool(self._heads or self.lines.open) and len(self.running) < self._subscription.concurrency

    @property
    def runnable(self) -> int:
        """How many messages have been read, are in no job, and are not held back by a limit."""
        return self.waiting + self.lines.flowing

    @property
    def free_slots(self) -> int:
        return self._subscription.concurrency - len(self.running)

    def before_reading(self) -> tuple[list[int], set[Lane]]:
        """The numbers and lanes of all that is here. What `add` is given next must be read after this call."""
        with self.lock:
            self._forgotten = set()
            # After a failover the number of a job from an older claim may be another message's, which must
            # not be passed over. If it is still the same message, the end of that job drops the second copy.
            running = (job.deliveries for job in self.running if job.claim is self.claim)
            lanes = self._lanes | self.lines.queues
            held = [*lanes.values(), *running]
            return [delivery.seq for group in held for delivery in group], self._busy | lanes.keys()

    def add(self, deliveries: list[Delivery]) -> None:
        now = time.monotonic()
        with self.lock:
            for delivery in deliveries:
                lane = delivery.lane
                if lane in self._forgotten:
                    continue  # it was forgotten during the read, with a message that this one must follow
                if lane in self.lines.queues:
                    self.lines.follow(delivery)
                    continue
                self.waiting += 1
                if lane in self._lanes:
                    self._lanes[lane].append(delivery)
                    continue
                self._lanes[lane] = deque((delivery,))
                if lane not in self._busy:
                    heapq.heappush(self._heads, (delivery.seq, now, lane))

    def take(self) -> Job | None:
        """The oldest message that can run now, with the rest of its batch."""
        with self.lock:
            if not self.can_start or not self._is_current(self.claim.epoch):
                return None
            while self._heads and self._join_line(self._heads[0][2]):
                heapq.heappop(self._heads)
            if self.lines.open and (job := self._take_from_line()):
                return job
            if not self._heads or not _may_run(self._lanes[self._heads[0][2]][0]):
                return None
            return self._start(self._heads)

    def _start(self, heads: Heads) -> Job:
        _, ready_at, lane = heads[0]
        first = self._lanes[lane][0]
        handler, now = self._subscription.handler_of(first.type), time.monotonic()
        if handler.batch and _batch_limit(first, handler) > 1:
            deliveries, ready_at = self._take_batch(heads, handler), now
        else:
            heapq.heappop(heads)
            deliveries = [self._pop(lane)]
        job = Job(deliveries, handler, self.claim, ready_at, now, now)
        self.running.add(job)
        return job

    def _join_line(self, lane: Lane) -> bool:
        """Move a lane that could run to a line, if its first message is known to need a permit."""
        if (bucket := self._lanes[lane][0].bucket) is None:
            return False
        queue = self._lanes.pop(lane)
        self.waiting -= len(queue)
        self.lines.join(bucket, queue)
        return True

    def _take_from_line(self) -> Job | None:
        """Lines go first, since what has been reserved for them would lapse."""
        for line, first in self.lines.turns():
            if not _may_run(first):
                return None
            if (permit := self.lines.try_start(line)) is None:
                PROCESS_LOCK.release()
                continue
            handler, now = self._subscription.handler_of(first.type), time.monotonic()
            heads = []
            for queue in self.lines.leave(line, handler.group if handler.batch else 1):
                self._lanes[queue[0].lane] = queue
                self.waiting += len(queue)
                heads.append((queue[0].seq, now, queue[0].lane))
            job = self._start(heads)
            job.permit = permit
            for head in heads:  # left over from a batch
                heapq.heappush(self._heads, head)
            return job
        return None

    def _pop(self, lane: Lane) -> Delivery:
        queue = self._lanes[lane]
        delivery = queue.popleft()
        if not queue:
            del self._lanes[lane]
        self._busy.add(lane)
        self.waiting -= 1
        return delivery

    def _take_batch(self, heads: Heads, handler: Handler) -> list[Delivery]:
        """In the order of arrival. A key's messages join up to the first that cannot."""
        batch: list[Delivery] = []
        passed_over = []
        limit, room = handler.group, _BATCH_BYTES
        while heads and len(batch) < limit and room > 0:
            head = heapq.heappop(heads)
            lane = head[2]
            delivery = self._lanes[lane][0]
            own_limit = _batch_limit(delivery, handler)
            if own_limit <= len(batch) or self._subscription.handler_of(delivery.type) is not handler:
                passed_over.append(head)
                continue
            batch.append(self._pop(lane))
            limit, room = min(limit, own_limit), room - delivery.size
            if lane in self._lanes:
                heapq.heappush(heads, (self._lanes[lane][0].seq, head[1], lane))
        heads += passed_over
        self._drop_heads(heads)
        return batch

    def _drop_heads(self, heads: Heads) -> None:
        """Leave in the heap only the lanes that are still there and can run."""
        heads[:] = [head for head in heads if head[2] in self._lanes and head[2] not in self._busy]
        heapq.heapify(heads)

    def next_in_line(self, count: int) -> list[Delivery]:
        """Some of the messages that will run soon."""
        with self.lock:
            return [self._lanes[lane][0] for _, _, lane in heapq.nsmallest(count, self._heads)]

    def line_up(self) -> None:
        """Move every lane to its line that is known to need a permit."""
        with self.lock:
            self._heads = [head for head in self._heads if not self._join_line(head[2])]
            heapq.heapify(self._heads)

    def try_permit(self, bucket: str, seq: int) -> Allowance | None:
        """For a job whose bucket has only now been found. It passes no older message that waits for one."""
        if bucket in self.lines.by_bucket:
            with self.lock:
                line = self.lines.by_bucket.get(bucket)
                if line is not None and min(line.front, line.stored_from) < seq:
                    return None
        return self.lines.allowances.try_start(bucket)

    def give_back_permit(self, job: Job, pause: float | None = None) -> None:
        """Once its code has returned, even if the watchdog gave it up long before. `pause` is in seconds."""
        permit, job.permit = job.permit, None
        if permit is None:
            return
        if pause is not None:
            self.lines.allowances.pause(permit, pause)
        self.lines.allowances.finish(permit)
        if permit.all_places is not None:
            for scheduler in (self, *self.neighbours):
                scheduler.open_line(permit.bucket)

    def open_line(self, bucket: str) -> None:
        """Its line, if it has one, may get a permit now."""
        if bucket in self.lines.by_bucket:
            with self.lock:
                self.lines.reopen(bucket)

    def end(self, job: Job) -> bool:
        """Ask for the right to settle a job. Its worker and the watchdog may both ask, and one gets it."""
        with self.lock:
            if job.ended_at is not None:
                return False
            job.ended_at = time.monotonic()
            return True

    def finish(
        self, job: Job, ready_at: float, put_back: Sequence[Delivery] = (), forget: Iterable[Delivery] = ()
    ) -> None:
        """Let a job's keys go on. `put_back` runs again as it is, and the keys of `forget` are read again."""
        with self.lock:
            self.running.remove(job)
            PROCESS_LOCK.release()
            for delivery in reversed(put_back):
                self._lanes.setdefault(delivery.lane, deque()).appendleft(delivery)
                self.waiting += 1
            for delivery in forget if job.claim is self.claim else job.deliveries:
                self._forgotten.add(delivery.lane)
                self.waiting -= len(self._lanes.pop(delivery.lane, ()))
            for delivery in job.deliveries:
                if (lane := delivery.lane) in self._busy:
                    self._busy.remove(lane)
                    if lane in self._lanes:
                        heapq.heappush(self._heads, (self._lanes[lane][0].seq, ready_at, lane))

    def withdraw(self, partitions: Collection[int]) -> dict[int, float]:
        """Forget what waits in these partitions. Return since when each has had a job running, if it has."""
        with self.lock:
            for lane in [lane for lane, queue in self._lanes.items() if queue[0].partition in partitions]:
                self.waiting -= len(self._lanes.pop(lane))
            self._drop_heads(self._heads)
            self.lines.withdraw(partitions)
            newest_first = sorted(self.running, key=lambda job: -job.started_at)
            return {one.partition: job.started_at for job in newest_first for one in job.deliveries}

    def reset(self, claim: Claim) -> None:
        """Forget all that has not started."""
        with self.lock:
            self._lanes, self._heads, self.waiting = {}, [], 0
            self.lines.clear()
            self.claim = claim


def _may_run(delivery: Delivery) -> bool:
    """If so, the process's lock is held until its job finishes."""
    return PROCESS_LOCK.try_acquire(alone=delivery.suspicion >= Suspicion.LIKELY)


def _batch_limit(delivery: Delivery, handler: Handler) -> int:
    return 1 if delivery.suspicion else delivery.batch_limit or handler.group
