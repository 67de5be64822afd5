"""Windows whose edges are readings of a time zone's clocks, which skip and repeat an hour now and then.

An *instant* is microseconds since 1970 in UTC. A *reading* is the same count by the local calendar.
"""

from collections.abc import Iterator
from datetime import tzinfo

from dostavka.processors.times import as_datetime
from dostavka.store.processors import SECOND

_HOUR = 3600 * SECOND
_DAY = 24 * _HOUR
"""No zone is this far from UTC, and none changes its clocks twice within twice this."""


def local_windows(zone: tzinfo, time: int, size: int, every: int) -> Iterator[tuple[int, int]]:
    """The start and end of each window that holds an instant, newest first."""
    before, after = _offset(zone, time - _DAY), _offset(zone, time + _DAY)
    if size <= _HOUR and (before - after) % every == 0:
        # Short windows keep their length, so an hour that the clocks repeat has windows of its own.
        for start in range(time - (time + before) % every, time - size, -every):
            yield start, start + size
        return

    reading = time + _offset(zone, time)
    if after < before and time >= (change := _change_between(zone, time - _DAY, time + _DAY)):
        # The clocks have been put back. A window that has ended does not begin again.
        reading = max(reading, change + before - 1)
    starts = range(reading - reading % every, reading - size, -every)
    # Two short windows may both lie across a skipped hour, and are then the same.
    yield from dict.fromkeys((_reaching(zone, start), _reaching(zone, start + size)) for start in starts)


def _offset(zone: tzinfo, instant: int) -> int:
    offset = as_datetime(instant).astimezone(zone).utcoffset()
    assert offset is not None
    return round(offset.total_seconds()) * SECOND


def _reaching(zone: tzinfo, reading: int) -> int:
    """The first instant at which the clocks show this reading or a later one."""
    before, after = _offset(zone, reading - _DAY), _offset(zone, reading + _DAY)
    if before == after:
        return reading - before
    change = _change_between(zone, reading - _DAY, reading + _DAY)
    if reading - before < change:
        return reading - before
    return max(change, reading - after)


def _change_between(zone: tzinfo, early: int, late: int) -> int:
    """The instant at which the offset changes. `tzinfo` does not tell, so it is found by halving."""
    first_offset = _offset(zone, early)
    low, high = early // SECOND, late // SECOND
    while high - low > 1:
        middle = (low + high) // 2
        if _offset(zone, middle * SECOND) == first_offset:
            low = middle
        else:
            high = middle
    return high * SECOND
