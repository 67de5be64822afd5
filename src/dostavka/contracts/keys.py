"""Keys and ids, as text that every database and AMQP can hold."""

import hashlib
import os
import re
import time
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum

from pydantic_core import to_json, to_jsonable_python

MAX_BYTES = 255
SEPARATOR = "\x1f"
"""Joins a key to its key space. `store.records.split_key` takes them apart."""
# What a CloudEvents string may not hold: control characters, surrogates and Unicode's noncharacters.
_PLANE_ENDS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_FORBIDDEN = re.compile(f"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_PLANE_ENDS}]")


def as_attribute(text: str) -> str:
    """Text that a CloudEvents attribute may hold: the same, or with what is forbidden there escaped."""
    if text.isprintable():
        return text
    return _FORBIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def bounded(text: str) -> str:
    """The text itself if any store can index it, or else a readable prefix and its SHA-256."""
    if len(text) <= MAX_BYTES and text.isascii() and "\0" not in text:
        return text
    exact = text.encode("utf-8", "surrogatepass")
    clean = text[: MAX_BYTES + 1].replace("\0", "").encode("utf-8", "ignore")
    if len(exact) <= MAX_BYTES and clean == exact:
        return text
    digest = hashlib.sha256(exact).hexdigest()
    return f"{clean[: MAX_BYTES - len(digest) - 1].decode('utf-8', 'ignore')}~{digest}"


def key_text(value: object) -> str:
    """One spelling for equal values, so that 42, 42.0 and "42" are one key."""
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        return key_text(value.value)
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        if not number.is_finite() or abs(number.adjusted()) > MAX_BYTES:
            return str(number)
        digits = format(number, "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if isinstance(value, datetime) and value.tzinfo is not None:
        value = value.astimezone(UTC)
    plain = to_jsonable_python(value, bytes_mode="base64")
    return plain if isinstance(plain, str) else to_json(plain).decode()


def stored_key(value: object, space: str | None = None) -> str:
    """The key as the outbox and the inbox hold it."""
    text = key_text(value)
    return bounded(f"{text}{SEPARATOR}{space}" if space else text)


def new_id() -> str:
    """A UUIDv7. Its 74 random bits come from the kernel, so forked processes share no state."""
    return uuid7(time.time_ns() // 1_000_000, os.urandom(10))


def uuid7(milliseconds: int, bits: bytes) -> str:
    """`milliseconds` count from 1970. The rest is taken from the first ten bytes of `bits`."""
    digits = bits.hex()
    clock = f"{milliseconds:012x}"
    variant = "89ab"[int(digits[3], 16) & 3]
    return f"{clock[:8]}-{clock[8:]}-7{digits[:3]}-{variant}{digits[4:7]}-{digits[7:19]}"
