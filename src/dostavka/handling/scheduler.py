"""Deals one process's claimed messages out to its workers, in memory.

A key is in at most one group at a time, and its messages leave in the order in which they were claimed.
When one of them fails or its fate is unknown, the key's others are dropped, and the database decides
what comes next.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from dostavka.declarations.subscription import Handler, Subscription
from dostavka.store.database import Link
from dostavka.store.records import Delivery, Failure

GROUP_SECONDS = 0.05
OVERDUE = 0.1
STRIKES = 10
"""How often in a row a message may lose its transaction before that counts as an attempt."""
_GROUP_BYTES = 16 << 20
_AHEAD_SECONDS = 0.15
_AHEAD = 1000
_WAITS = 0.005
_WARY_SECONDS = 30.0

Lane = str | int


@dataclass(eq=False)
class Group:
    """The messages of one transaction."""

    deliveries: list[Delivery]
    pending: deque[Delivery]
    epoch: int
    link: Link
    tag: str
    budget: float
    """The seconds after which no further handler starts."""
    running: tuple[float, Handler, list[Delivery]] | None = None
    """Since when which handler has been running on what."""
    abandoned: bool = False
    handled: list[Delivery] = field(default_factory=list)
    failed: list[tuple[Delivery, Failure]] = field(default_factory=list)
    struck: list[Delivery] = field(default_factory=list)
    """Those that were undone through no known fault of their own, and must run singly."""
    lost: bool = False
    conflict: bool = False
    seconds: float = 0.0
    """The time spent in handlers."""
    cpu_seconds: float = 0.0


class Scheduler:
    def __init__(self, subscription: Subscription, concurrency: int) -> None:
        self._subscription = subscription
        self._concurrency = concurrency
        self._batch = max((handler.group for handler in subscription.handlers if handler.batch), default=0)
        self._lock = threading.Lock()
        self._waiting: list[Delivery] = []
        self._busy: dict[Lane, Group] = {}
        self._dropped: set[Lane] = set()
        self._idle: list[threading.Event] = []
        self._wary_until = 0.0
        self.groups: set[Group] = set()
        self._strikes: dict[int, int] = {}
        self.pace = 0.0005
        """Seconds in a handler for each message, on average."""
        self._cost = self.pace
        """How much of that is the processor's."""
        self.epoch = 0
        self.starved = False
        """A worker is free, and every waiting message is behind a running one."""

    def _parallel(self) -> int:
        """Threads help only while handlers wait. Past half of one core they mostly fight for the interpreter."""
        if self.pace - self._cost >= _WAITS:
            return self._concurrency
        useful = max(1, int(self.pace / self._cost / 2))
        return min(self._concurrency, useful + len(self._overdue(OVERDUE)))

    def _overdue(self, seconds: float) -> list[Group]:
        limit = time.monotonic() - seconds
        return [group for group in self.groups if (running := group.running) and running[0] < limit]

    def _size(self) -> int:
        if self._batch:
            return self._batch
        if time.monotonic() < self._wary_until:
            return 1
        return max(1, int(GROUP_SECONDS / self.pace))

    def _target(self) -> int:
        parallel = self._parallel()
        # A power of two, so that a claim's statement is one of a few.
        ahead = min(1 << int(_AHEAD_SECONDS * parallel / self.pace).bit_length(), _AHEAD)
        return max(ahead, 2 * parallel * max(1, self._batch))

    def room(self) -> int:
        """How many more messages are worth claiming now."""
        with self._lock:
            if self._stuck():
                return 0
            target = self._target()
            waiting = 0 if self.starved else len(self._waiting)
            return target - waiting if waiting <= target // 2 else 0

    def is_spared(self, delivery: Delivery) -> bool:
        return self._strikes.get(delivery.seq, 0) < STRIKES

    def _stuck(self) -> bool:
        return len(self.groups) >= self._concurrency and len(self._overdue(1.0)) >= self._concurrency

    def mine(self) -> list[Delivery]:
        """Everything waiting or running. What `add` is given next must have been read after this call."""
        with self._lock:
            self._dropped = set()
            return [delivery for group in self.groups for delivery in group.deliveries] + self._waiting

    def add(self, deliveries: list[Delivery]) -> None:
        with self._lock:
            # A key dropped during the read may have lost the message that these must follow.
            self._waiting += [delivery for delivery in deliveries if delivery.lane not in self._dropped]
            self._wake()

    def clear(self, epoch: int) -> None:
        """Give up all that has not started."""
        with self._lock:
            self._waiting = []
            self.starved = False
            self.epoch = epoch

    def take(self, bell: threading.Event, link: Link, tag: str) -> Group | None:
        """The next group for a worker. If there is none, its bell rings when there may be."""
        with self._lock:
            if bell in self._idle:
                self._idle.remove(bell)
            free = self._parallel() - len(self.groups)
            picked = self._pick(min(self._size(), math.ceil(len(self._waiting) / free))) if free > 0 else []
            self.starved = free > 0 and not picked and bool(self._waiting)
            if not picked:
                self._idle.append(bell)
                return None
            group = Group(picked, deque(picked), self.epoch, link, tag, GROUP_SECONDS)
            self.groups.add(group)
            self._busy.update(dict.fromkeys([delivery.lane for delivery in picked], group))
            self._wake()
            return group

    def _pick(self, size: int) -> list[Delivery]:
        picked: list[Delivery] = []
        left: list[Delivery] = []
        behind: set[Lane] = set(self._busy)
        handler_of, room = self._subscription.handler_of, _GROUP_BYTES
        for index, delivery in enumerate(self._waiting):
            if len(picked) >= size or room <= 0:
                left += self._waiting[index:]
                break
            singly = delivery.suspicion or delivery.seq in self._strikes
            most = 1 if singly else handler_of(delivery.type).group
            if most <= len(picked) or (behind and delivery.lane in behind):
                behind.add(delivery.lane)
                left.append(delivery)
            else:
                picked.append(delivery)
                size, room = min(size, most), room - delivery.size
        self._waiting = left
        return picked

    def _wake(self) -> None:
        if self._waiting and self._idle and len(self.groups) < self._parallel():
            self._idle.pop().set()  # the last to rest, so that unneeded workers never open a connection

    def done(self, group: Group) -> None:
        with self._lock:
            if group not in self.groups:
                return
            self.groups.remove(group)
            for delivery in group.deliveries:
                self._busy.pop(delivery.lane, None)
            ended = group.handled + [delivery for delivery, _ in group.failed]
            if ended:
                self.pace = max(1e-6, 0.7 * self.pace + 0.3 * group.seconds / len(ended))
                self._cost = max(1e-6, 0.7 * self._cost + 0.3 * group.cpu_seconds / len(ended))
            if group.conflict:
                # Groups that share rows will deadlock again, and each time costs the database's timeout.
                self._wary_until = time.monotonic() + _WARY_SECONDS
            for delivery in ended if self._strikes and not group.lost else ():
                self._strikes.pop(delivery.seq, None)
            for delivery in group.struck:
                self._strikes[delivery.seq] = self._strikes.get(delivery.seq, 0) + 1
            if group.lost or group.epoch != self.epoch:
                self._drop(group.deliveries)
            elif len(group.handled) < len(group.deliveries):
                finished = {delivery.seq for delivery in ended}
                self._waiting[:0] = [
                    delivery for delivery in group.deliveries if delivery.seq not in finished
                ]
                self._drop(delivery for delivery, _ in group.failed)
            self.starved = False

    def _drop(self, deliveries: Iterable[Delivery]) -> None:
        if lanes := {delivery.lane for delivery in deliveries}:
            self._dropped |= lanes
            self._waiting = [delivery for delivery in self._waiting if delivery.lane not in lanes]

    def rescue(self) -> None:
        """Take back the messages that wait behind a slow handler, for other workers or other processes."""
        with self._lock:
            for group in self._overdue(OVERDUE):
                taken: deque[Delivery] = deque()
                try:
                    while True:
                        taken.appendleft(group.pending.pop())  # the worker pops from the other end
                except IndexError:
                    pass
                if not taken:
                    continue
                group.deliveries = group.deliveries[: -len(taken)]
                started = {delivery.lane for delivery in group.deliveries}
                for lane in {delivery.lane for delivery in taken} - started:
                    del self._busy[lane]
                if group.epoch == self.epoch:
                    self._waiting[:0] = taken
                else:
                    self._drop(taken)
            self._wake()

    def shed(self) -> None:
        """Give up what this process will not reach soon. Only the thread that claims may call it."""
        with self._lock:
            keep = 0 if self._stuck() else 4 * self._target()
            del self._waiting[keep:]
