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


def respell(text: str) -> str | None:
    """The RFC 3339 spelling of a timestamp that names one instant, or None."""
    try:
        if match := _DECORATED.fullmatch(text):
            return datetime.fromisoformat(f"{match[1]}T{match[2]}{match[3].upper()}").isoformat()
        if match := _DOTNET.fullmatch(text):
            return (_EPOCH + timedelta(milliseconds=int(match[1]))).isoformat()
    except (ValueError, OverflowError):
        pass
    return None


def parse_time(value: object, name: str) -> datetime:
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            if spelling := respell(value):
                return datetime.fromisoformat(spelling)
        else:
            if moment.tzinfo is not None:
                return moment
    raise ContractError(f"{name} must be a timestamp with a time zone, such as 2026-10-12T09:00:00Z")
