"""Windows that follow a time zone's clocks."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from dostavka.errors import ConfigurationError
from dostavka.processors import Hopping, Tumbling
from dostavka.processors.times import time_in_microseconds
from tests.processors.support import Reading, piped, readings

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def counted(shape, start, hours):
    """The windows of an event every quarter of an hour, each as its start, end and count."""
    first = datetime.fromisoformat(start).astimezone(UTC)
    events = [Reading(key="a", at=first + number * HOUR / 4) for number in range(hours * 4)]
    windows = piped(readings().window(shape).count(), events)
    return [(window["start"][5:], window["end"][5:], window["value"]) for window in windows]


@pytest.mark.parametrize(
    ("zone", "start", "end", "hours"),
    [
        ("Europe/Berlin", "2026-03-29T00:00:00+01:00", "2026-03-30T00:00:00+02:00", 23),
        ("Europe/Berlin", "2026-10-25T00:00:00+02:00", "2026-10-26T00:00:00+01:00", 25),
        ("Asia/Kathmandu", "2026-10-25T00:00:00+05:45", "2026-10-26T00:00:00+05:45", 24),
        ("America/Havana", "2023-03-12T01:00:00-04:00", "2023-03-13T00:00:00-04:00", 23),  # has no midnight
        ("America/Havana", "2023-11-05T00:00:00-04:00", "2023-11-06T00:00:00-05:00", 25),  # has two
        ("Pacific/Apia", "2011-12-29T00:00:00-10:00", "2011-12-31T00:00:00+14:00", 24),  # skipped the 30th
    ],
)
def test_a_day_runs_from_midnight_to_midnight(zone, start, end, hours):
    day, next_day = counted(Tumbling(DAY, tz=zone), start, hours + 1)
    assert day == (start[5:], end[5:], hours * 4)
    assert (next_day[0], next_day[2]) == (end[5:], 4)


def test_the_repeated_hour_has_a_window_of_its_own_and_the_skipped_one_has_none():
    hourly = Tumbling(HOUR, tz=ZoneInfo("Europe/Berlin"))
    assert counted(hourly, "2026-10-25T02:00+02:00", 2) == [
        ("10-25T02:00:00+02:00", "10-25T02:00:00+01:00", 4),
        ("10-25T02:00:00+01:00", "10-25T03:00:00+01:00", 4),
    ]
    assert counted(hourly, "2026-03-29T01:00+01:00", 2) == [
        ("03-29T01:00:00+01:00", "03-29T03:00:00+02:00", 4),
        ("03-29T03:00:00+02:00", "03-29T04:00:00+02:00", 4),
    ]


def test_hopping_windows_span_whole_local_days():
    assert counted(Hopping(2 * DAY, every=DAY, tz="Europe/Berlin"), "2026-03-29T00:00+01:00", 24) == [
        ("03-28T00:00:00+01:00", "03-30T00:00:00+02:00", 23 * 4),
        ("03-29T00:00:00+01:00", "03-31T00:00:00+02:00", 24 * 4),
        ("03-30T00:00:00+02:00", "04-01T00:00:00+02:00", 4),
    ]


@pytest.mark.parametrize("minutes", [7, 30, 60, 90, 360, 1440])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Berlin", "2026-03-29"),
        ("Europe/Berlin", "2026-10-25"),
        ("Australia/Lord_Howe", "2023-04-02"),  # its clocks move by half an hour
        ("Australia/Lord_Howe", "2023-10-01"),
        ("America/Havana", "2023-11-05"),
    ],
)
def test_tumbling_windows_of_any_size_leave_no_gap_and_do_not_overlap(zone, day, minutes):
    shape = Tumbling(timedelta(minutes=minutes), tz=zone)
    first = datetime.fromisoformat(day).replace(tzinfo=UTC) - 2 * DAY
    windows = set()
    for time in (
        time_in_microseconds("", first + timedelta(minutes=step)) for step in range(0, 4 * 1440, minutes // 2)
    ):
        [(start, end)] = shape.holding(time)
        assert start <= time < end
        windows |= {(start, end), *shape.holding(end), *shape.holding(end - 1)}
    assert all(one[1] == other[0] for one, other in pairwise(sorted(windows)))


@pytest.mark.parametrize("tz", ["Europe/Berln", "", "../etc/passwd", "Europe", 2])
def test_an_unknown_zone_is_refused(tz):
    with pytest.raises(ConfigurationError, match="Europe/Berlin"):
        Tumbling(DAY, tz=tz)
