"""A message's AMQP properties as JSON values. Whatever another client wrote, decoding never raises."""

import math
import struct
from base64 import b64encode
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from dostavka.transports.rabbitmq import frames

MAX_DEPTH = 32
LAST_SECOND = 253_402_300_799  # of the year 9999

# In wire order. A property without a name is skipped.
FIELDS = (
    (frames.CONTENT_TYPE, "content_type"),
    (frames.CONTENT_ENCODING, "content_encoding"),
    (frames.HEADERS, "headers"),
    (frames.DELIVERY_MODE, ""),
    (frames.PRIORITY, ""),
    (frames.CORRELATION_ID, "correlation_id"),
    (frames.REPLY_TO, "reply_to"),
    (frames.EXPIRATION, ""),
    (frames.MESSAGE_ID, "message_id"),
    (frames.TIMESTAMP, "timestamp"),
    (frames.TYPE, "type"),
    (frames.USER_ID, ""),
    (frames.APP_ID, "app_id"),
)
NOT_TEXT = frames.HEADERS | frames.DELIVERY_MODE | frames.PRIORITY | frames.TIMESTAMP

# RabbitMQ's type letters, which differ from the AMQP specification's.
NUMBERS = {
    ord(letter): struct.Struct(f">{code}") for letter, code in zip("tbBsuIilLfd", "?bBhHiIqqfd", strict=True)
}


def decode(address: bytes, raw: bytes) -> dict[str, Any]:
    """`address` is the exchange and routing key, `raw` the flags and the properties."""
    properties: dict[str, Any] = _address(address).copy()
    name = "flags"
    try:
        at = 2
        for name, kind in _layout(raw[:2]):
            if not kind:
                end = at + 1 + raw[at]
                if name:
                    properties[name] = raw[at + 1 : end].decode()
                at = end
            elif kind == frames.HEADERS:
                table, at = _sized(raw, at)
                if table:
                    properties[name] = _table(table, 1)
            elif kind == frames.TIMESTAMP:
                properties[name] = int.from_bytes(raw[at : at + 8])
                at += 8
            else:
                at += 1
        if at > len(raw):
            raise IndexError
    except UnicodeDecodeError:
        reason = "text that is not UTF-8"
    except (IndexError, struct.error):
        reason = "a value that is cut short"
    except ValueError as error:
        reason = str(error)
    else:
        return properties
    return {
        **_address(address),
        "undecodable": f"AMQP {name or 'properties'}: {reason}",
        "raw": b64encode(raw).decode(),
    }


@lru_cache(maxsize=1024)
def _address(address: bytes) -> dict[str, str]:
    at = address[0] + 1
    return {
        "exchange": address[1:at].decode(errors="backslashreplace"),
        "routing_key": address[at + 1 :].decode(errors="backslashreplace"),
    }


@lru_cache(maxsize=256)
def _layout(flags: bytes) -> tuple[tuple[str, int], ...]:
    return tuple((name, flag & NOT_TEXT) for flag, name in FIELDS if int.from_bytes(flags) & flag)


def _sized(data: bytes, at: int) -> tuple[bytes, int]:
    end = at + 4 + int.from_bytes(data[at : at + 4])
    if end > len(data):
        raise IndexError
    return data[at + 4 : end], end


def _table(data: bytes, depth: int) -> dict[str, Any]:
    table, at = {}, 0
    while at < len(data):
        end = at + 1 + data[at]
        name = data[at + 1 : end].decode()
        table[name], at = _value(data, end, depth)
    return table


def _array(data: bytes, depth: int) -> list[Any]:
    array, at = [], 0
    while at < len(data):
        value, at = _value(data, at, depth)
        array.append(value)
    return array


def _value(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    kind = data[at]
    at += 1
    if kind in b"Sx":
        value, at = _sized(data, at)
        try:
            if kind in b"S":
                return value.decode(), at
        except UnicodeDecodeError:
            pass  # AMQP's long strings may hold any bytes.
        return {"base64": b64encode(value).decode()}, at
    if layout := NUMBERS.get(kind):
        (number,) = layout.unpack_from(data, at)
        if not math.isfinite(number):
            raise ValueError(f"the number {number}, which JSON cannot hold")
        return number, at + layout.size
    if kind in b"FA":
        if depth >= MAX_DEPTH:
            raise ValueError(f"values nested more than {MAX_DEPTH} deep")
        value, at = _sized(data, at)
        return (_table if kind in b"F" else _array)(value, depth + 1), at
    if kind in b"T":
        (seconds,) = struct.unpack_from(">Q", data, at)
        if seconds > LAST_SECOND:
            raise ValueError(f"the timestamp {seconds}, which is past the year 9999; AMQP counts in seconds")
        return datetime.fromtimestamp(seconds, UTC).isoformat(), at + 8
    if kind in b"D":
        places, digits = struct.unpack_from(">Bi", data, at)
        return format(Decimal(f"{digits}e-{places}"), "f"), at + 5
    if kind in b"V":
        return None, at
    raise ValueError(f"a value of the unknown type {chr(kind)!r}")
