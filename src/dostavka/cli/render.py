"""Plain text for the operators' commands, and the times that they take."""

import getpass
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

import click

from dostavka.contracts.times import parse_time
from dostavka.errors import ContractError, printable
from dostavka.operations import OperationError
from dostavka.operations.common import for_app as for_app
from dostavka.operations.common import plural as plural

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|min|m|h|d|w|)")


def one_line(value: object, width: int | None = None) -> str:
    """Text from a message can neither drive the terminal nor pass for a line of the report."""
    text = printable("-" if value is None else str(value)).replace("\n", "\\n").replace("\t", "\\t")
    return text if width is None or len(text) <= width else text[: width - 3] + "..."


def table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[one_line(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def line(text: str, indent: str = "") -> None:
    click.echo(indent + one_line(text))


def block(text: str, indent: str) -> None:
    for part in text.rstrip("\n").split("\n"):
        line(part, indent)


def stamp(at: datetime, precise: bool = False) -> str:
    return at.isoformat(timespec="milliseconds" if precise else "seconds").replace("+00:00", "Z")


def operator() -> str:
    try:
        return f"the user {getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        return "the command line"


def seconds(text: str, option: str) -> float:
    if found := _DURATION.fullmatch(text.strip()):
        return float(found[1]) * _UNITS[found[2]]
    raise OperationError(f"{option} {text!r} is not a length of time; write it like 90s, 5m, 2h or 7d")


def instant(text: str, option: str) -> datetime:
    """A time with its zone, or a length of time before now. A bare number could be either, so it is refused."""
    text = text.strip()
    try:
        if (found := _DURATION.fullmatch(text)) and found[2]:
            return datetime.now(UTC) - timedelta(seconds=seconds(text, option))
        return parse_time(text.upper(), option)
    except (ContractError, OverflowError):
        pass
    problem = "is not a time"
    if re.fullmatch(r"\d{4}-\d\d-\d\d([Tt ][\d:.,]+)?", text):
        problem = "has no time zone, so it is ambiguous"
    elif re.match(r"\d\d?[/.-]\d\d?[/.-]\d", text):
        problem = "is ambiguous: day or month may come first, and it has no time zone"
    raise OperationError(
        f"{option} {text!r} {problem}; write it like 2026-10-12T09:00:00Z, or like 2h or 7d for that long ago"
    )
