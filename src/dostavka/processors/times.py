"""Event time as whole microseconds since 1970, in which window edges are exact."""

from datetime import UTC, datetime, timedelta

from dostavka.declarations.retry import require_number
from dostavka.errors import ConfigurationError
from dostavka.store.processors import SECOND

Duration = float | timedelta
"""Seconds, or a timedelta."""

FOR_EVER = 2**62

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LONGEST = 100 * 366 * 86_400


def duration_in_microseconds(name: str, duration: Duration, least: float = 0) -> int:
    """A user's duration in microseconds. `least` is in seconds, and `name` is for the error."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    require_number(f"{name}, in seconds,", seconds, least)
    if seconds > _LONGEST:
        raise ConfigurationError(f"{name} is over 100 years; give seconds or a timedelta")
    return round(seconds * SECOND)


def time_in_microseconds(name: str, moment: datetime) -> int:
    """A user's datetime in microseconds since 1970. `name` is for the error."""
    if isinstance(moment, datetime):
        try:
            return (moment - _EPOCH) // _MICROSECOND
        except TypeError:  # it has no time zone
            pass
    raise ConfigurationError(f"{name} must be a datetime with a time zone, such as datetime.now(UTC)")


def as_datetime(time: int) -> datetime:
    """The datetime, in UTC, of microseconds since 1970."""
    return _EPOCH + time * _MICROSECOND
