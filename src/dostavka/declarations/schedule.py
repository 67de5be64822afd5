"""A schedule: when its occurrences are, and which of them still count after downtime.

Times are seconds since 1970, in which no hour occurs twice. Nothing here does I/O.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Literal, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from dostavka.contracts import Message
from dostavka.errors import ConfigurationError

Missed = Literal["latest", "all", "none"]

# An occurrence is missed once the next is due, but no sooner or later than this many seconds after its time.
_SHORTEST_GRACE = 3.0
_LONGEST_GRACE = 60.0

_CRON_EXAMPLE = 'give minute, hour, day, month and weekday, as in "0 3 * * *", or else a timedelta'


class Cron:
    """The times of a cron expression on the clocks of a time zone."""

    def __init__(self, expression: str, tz: str | tzinfo) -> None:
        self.zone = zone_named(tz)
        self._expression = " ".join(expression.split())
        # Programs disagree on what a sixth field means.
        if len(expression.split()) != 5:
            raise ConfigurationError(
                f"the schedule {expression!r} does not have five fields; {_CRON_EXAMPLE}"
            )
        try:
            next(CronSim(self._expression, datetime.now(self.zone)))
        except (CronSimError, StopIteration) as error:
            problem = str(error).lower() or "it never occurs"
            raise ConfigurationError(
                f"the schedule {expression!r} is unusable: {problem}; {_CRON_EXAMPLE}"
            ) from None

    def __str__(self) -> str:
        return f"{self._expression} {self.zone}"

    def next_after(self, time: float) -> int:
        """The first occurrence later than a time."""
        occurrences = CronSim(self._expression, datetime.fromtimestamp(time, self.zone))
        # When the clocks go back, a later time on the wall can be an earlier instant, which has had its turn.
        return next(int(one.timestamp()) for one in occurrences if one.timestamp() > time)


class Interval:
    """The multiples of a length of time, counted from 1970, so that all processes and restarts agree on them."""

    zone = UTC

    def __init__(self, length: timedelta) -> None:
        if length.microseconds or not timedelta(seconds=1) <= length <= timedelta(days=3660):
            raise ConfigurationError(
                f"a schedule's interval must be whole seconds, from one second to ten years; got {length}"
            )
        self._seconds = int(length.total_seconds())

    def __str__(self) -> str:
        units = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
        unit, size = next((unit, size) for unit, size in units if self._seconds % size == 0)
        return f"every {self._seconds // size} {unit}"

    def next_after(self, time: float) -> int:
        """The first occurrence later than a time."""
        return (math.floor(time) // self._seconds + 1) * self._seconds


def timing_of(when: str | timedelta, tz: str | tzinfo | None) -> Cron | Interval:
    """What the arguments of `schedule` describe."""
    if isinstance(when, str):
        return Cron(when, UTC if tz is None else tz)
    if not isinstance(when, timedelta):
        raise ConfigurationError(
            'say when it occurs, as in @service.schedule("0 3 * * *") or @service.schedule(timedelta(minutes=5))'
        )
    if tz is not None:
        raise ConfigurationError("an interval has no time zone; remove tz=, or use a cron expression")
    return Interval(when)


def zone_named(tz: str | tzinfo) -> tzinfo:
    """The zone that a user has given as `tz=`."""
    if isinstance(tz, ZoneInfo) or tz is UTC:
        return tz
    try:
        if isinstance(tz, str):
            return ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise ConfigurationError(
        f'tz={tz!r} is no known time zone; give a name such as "Europe/Berlin".'
        " A system without a database of them needs: pip install tzdata"
    )


@dataclass(frozen=True)
class Schedule:
    """What `schedule` declares."""

    name: str
    function: Callable[[datetime], Message]
    timing: Cron | Interval
    missed: Missed

    def __post_init__(self) -> None:
        if self.missed not in get_args(Missed):
            raise ConfigurationError(f'missed= must be "latest", "all" or "none", not {self.missed!r}')

    def moment(self, time: float) -> datetime:
        """What its function gets: a time on the clocks of its zone, so that `.date()` is the local day."""
        return datetime.fromtimestamp(time, self.timing.zone)

    def due(self, done_until: float, now: float) -> int | None:
        """The occurrence to fire now, given that all up to `done_until` are dealt with. Earlier ones are skipped."""
        first = self.timing.next_after(done_until)
        if first > now:
            return None
        grace = min(max(self.timing.next_after(first) - first, _SHORTEST_GRACE), _LONGEST_GRACE)
        if self.missed == "all" or now - first <= grace:
            return first
        return self._latest(now) if self.missed == "latest" else None

    def _latest(self, now: float) -> int:
        """The last occurrence up to now. It looks ever further back, so a year's downtime takes no longer."""
        seconds_back = 1
        while (latest := self.timing.next_after(now - seconds_back)) > now:
            seconds_back *= 2
        while (following := self.timing.next_after(latest)) <= now:
            latest = following
        return latest
