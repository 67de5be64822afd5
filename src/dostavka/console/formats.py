"""How values are written on a page."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup
from pydantic_core import from_json

from dostavka.errors import printable
from dostavka.operations.common import plural as plural
from dostavka.operations.common import span

MAX_BODY = 100_000

_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:]+')


def visible(value: Any) -> Any:
    """Applied to all output, so that no message can hide or reorder text with control characters."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value


def number(value: float | None) -> str:
    """A count or a rate, with decimals only where they matter."""
    if value is None:
        return "–"
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.2g}"


def duration(seconds: float | None) -> str:
    """A length of time, down to milliseconds."""
    if seconds is None:
        return "–"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else span(seconds)


def relative(at: datetime) -> str:
    """A time as seen from now, such as "5 min ago" or "in 3 s"."""
    seconds = (datetime.now(UTC) - at).total_seconds()
    if abs(seconds) < 1:
        return "just now"
    length = f"{abs(seconds):.0f} s" if abs(seconds) < 10 else span(abs(seconds))
    return f"{length} ago" if seconds > 0 else f"in {length}"


def until(at: datetime) -> str:
    """For something that has yet to happen, however late it is."""
    return (
        relative(at)
        if (at - datetime.now(UTC)).total_seconds() >= 1
        else "as soon as the processor has caught up"
    )


def stamp(at: datetime) -> str:
    """An exact time, to the second."""
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def breakable(name: str) -> Markup:
    """A long name may wrap after its dots, rather than in the middle of a word."""
    return Markup("<wbr>").join(re.split(r"(?<=\.)", printable(name)))


def sentence(text: str) -> str:
    """An error's text with a capital letter."""
    return text[:1].upper() + text[1:]


def as_json(value: Any) -> str:
    """A value as indented JSON."""
    return json.dumps(value, indent=2, ensure_ascii=False)


def body_text(body: bytes) -> str:
    """JSON is indented without being written again, so its numbers and repeated keys stay as they were sent."""
    text = body[:MAX_BODY].decode("utf-8", "backslashreplace")
    try:
        from_json(body[:MAX_BODY])
    except ValueError:
        return text
    parts, depth = [], 0
    for lexeme in _LEXEME.findall(text):
        depth += (lexeme in ("{", "[")) - (lexeme in ("}", "]"))
        line = "\n" + "  " * min(depth, 20)
        if lexeme in ("{", "[", ","):
            parts.append(lexeme + line)
        elif lexeme in ("}", "]"):
            parts.append(line + lexeme)
        else:
            parts.append(": " if lexeme == ":" else lexeme)
    return "".join(parts)


FILTERS = {
    one.__name__: one
    for one in (number, plural, duration, relative, until, stamp, breakable, sentence, as_json, body_text)
}
