"""Windows on event time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import reduce
from operator import itemgetter
from typing import Any, Generic, TypeVar

from dostavka.declarations.schedule import zone_named
from dostavka.errors import ConfigurationError
from dostavka.processors.codec import Codec
from dostavka.processors.key_state import Emit, KeyState, StatefulStep, steps_changed_error
from dostavka.processors.times import FOR_EVER, Duration, as_datetime, duration_in_microseconds
from dostavka.processors.triggers import Effects
from dostavka.processors.zones import local_windows

A = TypeVar("A", covariant=True)

MOST_OVERLAPS = 1000

_end_of: Callable[[list[Any]], int] = itemgetter(1)


@dataclass(frozen=True)
class Window(Generic[A]):
    """The result of one closed window of one key. A window with no events gives none.

    Attributes:
        key: The key, as text.
        start: The first instant in the window, in the shape's `tz`, or else in UTC.
        end: The first instant after the window, likewise.
        value: The count, or what `Windows.aggregate` computed.
    """

    key: str
    start: datetime
    end: datetime
    value: A


@dataclass(frozen=True)
class Late(Generic[A]):
    """An event that came after a window that it belongs to had closed. It goes to the `late=` sink.

    Attributes:
        key: The key, as text.
        time: The event's time, in UTC.
        value: The value as it reached the window step.
    """

    key: str
    time: datetime
    value: A


class Hopping:
    """Overlapping windows of one size. An event counts in each window that holds its time.

    `Hopping(3600, every=600)` gives the last hour, every ten minutes.

    Args:
        size: Each window's length, in seconds or as a `timedelta`. From 1 to 1,000 times `every`.
        every: A window starts at each multiple of this since 1970.
        tz: The time zone by whose clocks `size` and `every` are counted, as for `Tumbling`. By default UTC.
    """

    def __init__(self, size: Duration, *, every: Duration, tz: str | tzinfo | None = None) -> None:
        self.zone = None if tz is None else zone_named(tz)
        self.size, self.every = (
            duration_in_microseconds("a window's size", size, 0.001),
            duration_in_microseconds("every=", every, 0.001),
        )
        if not self.every <= self.size <= self.every * MOST_OVERLAPS:
            raise ConfigurationError(
                f"a window's size must be from 1 to {MOST_OVERLAPS} times every=, so that each event is in"
                " at least one window and not in too many"
            )

    def holding(self, time: int) -> Iterable[tuple[int, int]]:
        """The start and end of each window that holds a time, newest first, in microseconds since 1970."""
        if self.zone is not None:
            return local_windows(self.zone, time, self.size, self.every)
        starts = range(time - time % self.every, time - self.size, -self.every)
        return [(start, start + self.size) for start in starts]


class Tumbling(Hopping):
    """Windows of one size, end to end, so that each event is in exactly one.

    Args:
        size: Each window's length, in seconds or as a `timedelta`. They are counted from 1970, so a day's
            window starts at midnight.
        tz: A `ZoneInfo`, or its name such as "Europe/Berlin". By default UTC. Windows start and end by its
            clocks, so a day lasts 23 or 25 hours when those change. Windows that divide an hour keep their length.
    """

    def __init__(self, size: Duration, *, tz: str | tzinfo | None = None) -> None:
        super().__init__(size, every=size, tz=tz)


class Sessions:
    """A window for each burst of a key's events. One event can join two sessions into one.

    Args:
        gap: Events less than this far apart share a session, which ends this long after its last.
            Seconds or a `timedelta`.
    """

    def __init__(self, gap: Duration) -> None:
        self.gap = duration_in_microseconds("a session's gap", gap, 0.001)


class Windowing(StatefulStep):
    """The step that `Windows.aggregate` adds. An open window is a list of its start, end and value."""

    timed = emits_on_time = True
    needs_order = False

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
        self._zone = (shape.zone if isinstance(shape, Hopping) else None) or UTC
        self._late = late
        self._codec = codec
        self._add = add
        self._merge: Any = merge

    def accept(self, key_state: KeyState, value: Any, time: int | None, emit: Emit, effects: Effects) -> None:
        """Close the windows that an event's key has left behind. Then add the event to its own, or report it as late."""
        assert time is not None
        # No more events are expected before the watermark, so windows that end by then close.
        watermark = -FOR_EVER if key_state.newest is None else key_state.newest - self.grace
        self.advance(key_state, watermark, emit, effects)
        if isinstance(self._shape, Sessions):
            in_time = self._add_to_session(key_state, value, time, watermark, self._shape.gap)
        else:
            in_time = self._add_to_windows(key_state, value, time, watermark, self._shape)
        if not in_time:
            effects.late(Late(key_state.key, as_datetime(time), value), self._late)

    def _add_to_windows(
        self, key_state: KeyState, value: Any, time: int, watermark: int, shape: Hopping
    ) -> bool:
        """Add a value to each window that holds its time, newest first. False if one has closed."""
        if key_state.closed is not None:
            watermark = max(watermark, key_state.closed)
        known = {(window[0], window[1]): window for window in key_state.windows}
        for start, end in shape.holding(time):
            if end <= watermark:
                return False
            window = known.get((start, end))
            if window is None:
                key_state.windows.append(window := _opened(start, end, self._codec.model()))
            window[2] = self._added(window[2], value)
        return True

    def _add_to_session(self, key_state: KeyState, value: Any, time: int, watermark: int, gap: int) -> bool:
        """Add a value to its session, merging those that it connects. False if it is too late."""
        joined = [one for one in key_state.windows if one[0] - gap < time < one[1]]
        joined.sort(key=_closing_order)
        in_closed_session = key_state.closed is not None and time < key_state.closed
        too_old_to_open = not joined and time + gap <= watermark
        if in_closed_session or too_old_to_open:
            return False
        total = reduce(self._merge, [one[2] for one in joined]) if joined else self._codec.model()
        start = min([time, *(one[0] for one in joined)])
        end = max([time + gap, *(one[1] for one in joined)])
        key_state.windows = [one for one in key_state.windows if not start <= one[0] < end]
        key_state.windows.append(_opened(start, end, self._added(total, value)))
        return True

    def _added(self, total: Any, value: Any) -> Any:
        if (total := self._add(total, value)) is None:
            raise ConfigurationError("aggregate()'s function returned None; return the window's new value")
        return total

    def advance(self, key_state: KeyState, time: int, emit: Emit, effects: Effects) -> None:
        """Close the key's windows that end by `time`, and emit their results."""
        if closing := [window for window in key_state.windows if window[1] <= time]:
            key_state.windows = [window for window in key_state.windows if window[1] > time]
            for start, end, value in sorted(closing, key=_closing_order):
                key_state.closed = end if key_state.closed is None else max(end, key_state.closed)
                edges = as_datetime(start).astimezone(self._zone), as_datetime(end).astimezone(self._zone)
                emit(Window(key_state.key, *edges, value), end)

    def next_due(self, key_state: KeyState) -> int | None:
        """When the key's earliest open window ends, if it has any."""
        return min(map(_end_of, key_state.windows)) if key_state.windows else None

    def _restore(self, key_state: KeyState, state: str | None) -> None:
        if state is not None or key_state.timers:
            raise steps_changed_error("state or timers")
        for window in key_state.windows:
            window[2] = self._codec.load(window[2])

    def _store(self, key_state: KeyState) -> tuple[str | None, dict[str, Any]]:
        # `closed` outlives the windows. Without it, a late event would open one again and emit it twice.
        windows = [[start, end, self._codec.dump(value)] for start, end, value in key_state.windows]
        return None, {"windows": windows, "closed": key_state.closed}


def _opened(start: int, end: int, value: Any) -> list[Any]:
    as_datetime(start), as_datetime(end)  # one outside the years 1 to 9999 fails now, and not when it closes
    return [start, end, value]


def _closing_order(window: list[Any]) -> tuple[int, int]:
    return window[1], window[0]
