"""Windows on event time."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from typing import Any, Generic, TypeVar

from dostavka.errors import ConfigurationError
from dostavka.processors.codec import Codec
from dostavka.processors.slot import Effects, Emit, Keeper, Slot, other_step
from dostavka.processors.times import FOR_EVER, Duration, moment, span

A = TypeVar("A", covariant=True)

MOST_OVERLAPS = 1000


@dataclass(frozen=True)
class Window(Generic[A]):
    """A closed window. It holds the events from `start` up to, and not including, `end`."""

    key: str
    start: datetime
    end: datetime
    value: A


@dataclass(frozen=True)
class Late(Generic[A]):
    """An event that came after a window of its own had closed."""

    key: str
    time: datetime
    value: A


class Hopping:
    """Windows of one size that start at every multiple of `every` since 1970, in UTC."""

    def __init__(self, size: Duration, *, every: Duration) -> None:
        self.size, self.every = span("a window's size", size, 0.001), span("every=", every, 0.001)
        if not self.every <= self.size <= self.every * MOST_OVERLAPS:
            raise ConfigurationError(
                f"a window's size must be from 1 to {MOST_OVERLAPS} times every=, so that each event is in"
                " at least one window and not in too many"
            )


class Tumbling(Hopping):
    """Windows of one size, end to end."""

    def __init__(self, size: Duration) -> None:
        super().__init__(size, every=size)


class Sessions:
    """A window for each run of events that are less than `gap` apart. It ends `gap` after the last."""

    def __init__(self, gap: Duration) -> None:
        self.gap = span("a session's gap", gap, 0.001)


class Windowing(Keeper):
    timed = fires = True
    sorts = False

    def __init__(
        self,
        shape: Hopping | Sessions,
        grace: int,
        late: object,
        codec: Codec[Any],
        add: Callable[[Any, Any], Any],
        merge: Callable[[Any, Any], Any] | None,
    ) -> None:
        if isinstance(shape, Sessions) and merge is None:
            raise ConfigurationError("an event can join two sessions into one, so aggregate() needs merge=")
        try:
            codec.model()
        except Exception:
            raise ConfigurationError(
                f"a window starts from {codec.name}(), which fails; give every field a default"
            ) from None
        self.grace = grace
        self._shape = shape
        self._late = late
        self._codec = codec
        self._add = add
        self._merge: Any = merge

    def accept(self, slot: Slot, value: Any, time: int | None, emit: Emit, effects: Effects) -> None:
        assert time is not None
        passed = -FOR_EVER if slot.newest is None else slot.newest - self.grace
        self.advance(slot, passed, emit, effects)
        if isinstance(self._shape, Sessions):
            in_time = self._join(slot, value, time, passed, self._shape.gap)
        else:
            in_time = self._spread(slot, value, time, passed, self._shape)
        if not in_time:
            effects.late(Late(slot.key, moment(time), value), self._late)

    def _spread(self, slot: Slot, value: Any, time: int, passed: int, shape: Hopping) -> bool:
        if slot.closed is not None:
            passed = max(passed, slot.closed)
        known = {(window[0], window[1]): window for window in slot.windows}
        for start in range(time - time % shape.every, time - shape.size, -shape.every):
            end = start + shape.size
            if end <= passed:
                return False
            window = known.get((start, end))
            if window is None:
                slot.windows.append(window := _opened(start, end, self._codec.model()))
            window[2] = self._added(window[2], value)
        return True

    def _join(self, slot: Slot, value: Any, time: int, passed: int, gap: int) -> bool:
        joined = sorted((one for one in slot.windows if one[0] - gap < time < one[1]), key=_edges)
        if (slot.closed is not None and time < slot.closed) or (not joined and time + gap <= passed):
            return False
        total = reduce(self._merge, [one[2] for one in joined]) if joined else self._codec.model()
        start, end = min([time, *(one[0] for one in joined)]), max([time + gap, *(one[1] for one in joined)])
        slot.windows = [one for one in slot.windows if not start <= one[0] < end]
        slot.windows.append(_opened(start, end, self._added(total, value)))
        return True

    def _added(self, total: Any, value: Any) -> Any:
        if (total := self._add(total, value)) is None:
            raise ConfigurationError("aggregate()'s function returned None; return the window's new value")
        return total

    def advance(self, slot: Slot, time: int, emit: Emit, effects: Effects) -> None:
        if closing := [window for window in slot.windows if window[1] <= time]:
            slot.windows = [window for window in slot.windows if window[1] > time]
            for start, end, value in sorted(closing, key=_edges):
                slot.closed = end if slot.closed is None else max(end, slot.closed)
                emit(Window(slot.key, moment(start), moment(end), value), end)

    def next_due(self, slot: Slot) -> int | None:
        return min((window[1] for window in slot.windows), default=None)

    def _restore(self, slot: Slot, state: str | None) -> None:
        if state is not None or slot.timers:
            raise other_step("state or timers")
        for window in slot.windows:
            window[2] = self._codec.load(window[2])

    def _store(self, slot: Slot) -> tuple[str | None, dict[str, Any]]:
        # `closed` outlives the windows. Without it, a late event would open one again and emit it twice.
        windows = [[start, end, self._codec.dump(value)] for start, end, value in slot.windows]
        return None, {"windows": windows, "closed": slot.closed}


def _opened(start: int, end: int, value: Any) -> list[Any]:
    moment(start), moment(end)  # one outside the years 1 to 9999 fails now, and not when it closes
    return [start, end, value]


def _edges(window: list[Any]) -> tuple[int, int]:
    return window[1], window[0]
