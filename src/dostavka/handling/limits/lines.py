"""The messages in memory that wait for a permit, each with the rest of its key. Oldest first, by bucket."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from dostavka.handling.limits.allowances import Allowance, Allowances
from dostavka.store.records import Delivery, Lane


@dataclass(eq=False, slots=True)
class Line:
    bucket: str
    heads: list[tuple[int, Lane]] = field(default_factory=list)
    """A heap of the lanes that wait, by their first message's number."""
    size: int = 0
    """The messages in those lanes."""
    stored_from: float = math.inf
    """The number of the oldest message that waits in the database. No younger one passes it."""
    fetch_at_size: int = 0
    is_held_back: bool = False
    """Whether it waits for the limit itself. Otherwise it waits only for a reservation or a worker."""

    @property
    def has_stored(self) -> bool:
        return self.stored_from < math.inf

    @property
    def front(self) -> float:
        """The number of the oldest message in memory."""
        return self.heads[0][0] if self.heads else math.inf


class Lines:
    """One subscription's. It is part of the scheduler, whose lock every caller holds."""

    def __init__(self, allowances: Allowances, has_free_slot: Callable[[], bool]) -> None:
        self.allowances = allowances
        self.by_bucket: dict[str, Line] = {}
        self.open: dict[str, Line] = {}
        """Those that may get a permit if they try now, in the order of their turns."""
        self.flowing = 0
        """How many messages are in lines that are not held back."""
        self.neighbours: list[Lines] = []
        """Those of the other subscriptions, which may share a limit with this one."""
        self.has_free_slot = has_free_slot
        self.queues: dict[Lane, deque[Delivery]] = {}
        self._line_of: dict[Lane, Line] = {}

    def line(self, bucket: str) -> Line:
        if bucket not in self.by_bucket:
            self.by_bucket[bucket] = Line(bucket)
        return self.by_bucket[bucket]

    def join(self, bucket: str, queue: deque[Delivery]) -> None:
        """Take over a lane whose first message needs a permit."""
        line, first = self.line(bucket), queue[0]
        heapq.heappush(line.heads, (first.seq, first.lane))
        self._grow(line, len(queue))
        self.queues[first.lane], self._line_of[first.lane] = queue, line
        self.open[bucket] = line

    def follow(self, delivery: Delivery) -> None:
        """Add a message to a lane that is here."""
        line = self._line_of[delivery.lane]
        self.queues[delivery.lane].append(delivery)
        self._grow(line, 1)
        self.open[line.bucket] = line  # when it closes again, the limiter sees how long it has grown

    def _grow(self, line: Line, by: int) -> None:
        line.size += by
        if not line.is_held_back:
            self.flowing += by

    def set_held_back(self, line: Line, is_held_back: bool) -> None:
        if is_held_back != line.is_held_back:
            line.is_held_back = is_held_back
            self.flowing += -line.size if is_held_back else line.size

    def reopen(self, bucket: str) -> None:
        if (line := self.by_bucket.get(bucket)) is None:
            return
        if line.heads:
            self.open[bucket] = line
        else:
            self.allowances.attend_to(bucket)

    def turns(self) -> Iterator[tuple[Line, Delivery]]:
        """The open lines, each with its first message."""
        for line in list(self.open.values()):
            if line.front >= line.stored_from:
                self._close(line)
            elif not any(other.is_ahead_of(line) for other in self.neighbours):
                yield line, self.queues[line.heads[0][1]][0]

    def is_ahead_of(self, line: Line) -> bool:
        """Whether this subscription could start an older message of that bucket. It needs no lock."""
        own = self.open.get(line.bucket)
        return own is not None and self.has_free_slot() and any(seq < line.front for seq, _ in own.heads[:1])

    def try_start(self, line: Line) -> Allowance | None:
        if (permit := self.allowances.try_start(line.bucket)) is None:
            self._close(line)
        return permit

    def _close(self, line: Line) -> None:
        del self.open[line.bucket]
        self.allowances.attend_to(line.bucket)

    def leave(self, line: Line, lanes: int) -> list[deque[Delivery]]:
        """Hand back the first few lanes of a line that has got a permit."""
        left = [self._remove(heapq.heappop(line.heads)[1]) for _ in range(min(lanes, len(line.heads)))]
        del self.open[line.bucket]
        if line.heads:
            self.open[line.bucket] = line  # behind the other tenants
        if line.has_stored and line.size <= line.fetch_at_size:
            self.allowances.attend_to(line.bucket)
        self.drop_if_empty(line)
        return left

    def cut(self, line: Line, keep: float) -> list[deque[Delivery]]:
        """Remove the lanes beyond the first `keep` messages, and those that are behind a stored one."""
        heads, kept = sorted(line.heads), 0
        for seq, lane in heads:
            keep -= len(self.queues[lane])
            if keep < 0 or seq >= line.stored_from:
                break
            kept += 1
        line.heads = heads[:kept]
        if kept < len(heads):
            line.stored_from = min(line.stored_from, heads[kept][0])
        return [self._remove(lane) for _, lane in heads[kept:]]

    def _remove(self, lane: Lane) -> deque[Delivery]:
        queue = self.queues.pop(lane)
        self._grow(self._line_of.pop(lane), -len(queue))
        return queue

    def drop_if_empty(self, line: Line) -> None:
        if not line.heads:
            self.open.pop(line.bucket, None)
            if not line.has_stored:
                self.by_bucket.pop(line.bucket, None)

    def withdraw(self, partitions: Collection[int]) -> None:
        """Forget what waits in these partitions."""
        for lane in [lane for lane, queue in self.queues.items() if queue[0].partition in partitions]:
            self._remove(lane)
        for line in list(self.by_bucket.values()):
            line.heads = sorted(head for head in line.heads if head[1] in self.queues)
            self.drop_if_empty(line)

    def clear(self) -> None:
        self.by_bucket, self.open, self.queues, self._line_of = {}, {}, {}, {}
        self.flowing = 0
