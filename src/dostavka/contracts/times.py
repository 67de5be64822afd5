"""Timestamps as other platforms write them."""

import re
from datetime import UTC, datetime, timedelta

from dostavka.errors import ContractError

# Java's ZonedDateTime appends [Europe/Paris]; Go's Time.String appends a zone name and a monotonic reading.
_DECORATED = re.compile(
    r"(\d{4}-\d\d-\d\d)[T ]([\d:.,]+) ?(Z|[+-]\d\d(?::?\d\d)?)(?:\[[^\]]+\]| [\w+-]+(?: m=[+-][\d.]+)?)?",
    re.IGNORECASE,
)
# .NET's DataContractJsonSerializer: milliseconds since the epoch in UTC, whatever offset follows.
_DOTNET = re.compile(r"/Date\((-?\d{1,14})(?:[+-]\d{4})?\)/")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"s": timedelta(seconds=1), "ms": timedelta(milliseconds=1)}
_DIGITS = re.compile(r"[0-9]{1,20}")
_LEAP_SECOND = re.compile(r"(?<=^\d\d:\d\d:)60")


def respell(text: str) -> str | None:
    """The RFC 3339 spelling of a timestamp that names one instant, or None."""
    try:
        if match := _DECORATED.fullmatch(text):
            clock = _LEAP_SECOND.sub("59", match[2])  # RFC 3339 has a second 60, and datetime has none
            return datetime.fromisoformat(f"{match[1]}T{clock}{match[3].upper()}").isoformat()
        if match := _DOTNET.fullmatch(text):
            return (_EPOCH + timedelta(milliseconds=int(match[1]))).isoformat()
    except (ValueError, OverflowError):
        pass
    return None


def as_number(moment: datetime, unit: str) -> int:
    return (moment - _EPOCH) // _UNITS[unit]


def parse_time(value: object, name: str, unit: str | None = None) -> datetime:
    """A number is read only with its `unit`, since it could be seconds or milliseconds."""
    if unit is not None and isinstance(value, str) and _DIGITS.fullmatch(value):
        value = int(value)
    if unit is not None and isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return _EPOCH + value * _UNITS[unit]
        except (OverflowError, ValueError):
            raise ContractError(f"{name} is no time in {unit!r}; check the envelope's time_unit=") from None
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            if spelling := respell(value):
                return datetime.fromisoformat(spelling)
        else:
            if moment.tzinfo is not None:
                return moment
    elif isinstance(value, datetime) and value.tzinfo is not None:
        return value
    raise ContractError(f"{name} must be a timestamp with a time zone, such as 2026-10-12T09:00:00Z")
