"""The AMQP 0-9-1 frames that every message needs, without an object for each. pika handles the others.

A frame is: kind (1 byte), channel (2), payload size (4), payload, 0xCE. A message is a method frame,
a header frame (class, weight, body size, properties) and as many body frames as it takes.
"""

from functools import lru_cache
from struct import Struct

from dostavka.store.records import Outgoing, split_route

METHOD, HEADER, BODY = 1, 2, 3
END = b"\xce"
OVERHEAD = 8

# A method's class and number, as one integer.
PUBLISH, RETURN, DELIVER, GET, GET_OK, ACK, NACK = (
    60 << 16 | number for number in (40, 50, 60, 70, 71, 80, 120)
)

CONTENT_TYPE, CONTENT_ENCODING, HEADERS, DELIVERY_MODE, PRIORITY, CORRELATION_ID, REPLY_TO = (
    1 << bit for bit in range(15, 8, -1)
)
EXPIRATION, MESSAGE_ID, TIMESTAMP, TYPE, USER_ID, APP_ID = (1 << bit for bit in range(8, 2, -1))
ALWAYS_SENT = CONTENT_TYPE | DELIVERY_MODE | MESSAGE_ID | TYPE | APP_ID
PERSISTENT = b"\x02"
MANDATORY = b"\x01"

_start = Struct(">BHI")
_header = Struct(">BHIHHQH")
_long = Struct(">I")
_long_long = Struct(">Q")
_settle = Struct(">IQB")

Content = tuple[bytes, bytes, bytes]
"""A delivered, fetched or returned message: its method's arguments, its properties and its body."""


class Unencodable(ValueError):
    """AMQP has no way to carry this message."""


def _frame(kind: int, channel: int, payload: bytes) -> bytes:
    return _start.pack(kind, channel, len(payload)) + payload + END


def short(text: str, what: str) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise Unencodable(f"the {what} holds a lone surrogate, which UTF-8 cannot encode") from None
    if len(data) > 255:
        raise Unencodable(f"the {what} takes {len(data)} bytes, and AMQP allows 255")
    return len(data).to_bytes() + data


def address(namespace: str, route: str) -> bytes:
    """The exchange and routing key, as publishes and returns spell them."""
    exchange, routing_key = split_route(route)
    return short(namespace if exchange is None else exchange, "exchange") + short(routing_key, "routing key")


def _publish_method(channel: int, to: bytes) -> bytes:
    return _frame(METHOD, channel, _long.pack(PUBLISH) + b"\0\0" + to + MANDATORY)


@lru_cache(maxsize=1024)
def _template(
    channel: int, namespace: str, route: str, content_type: str, type: str, source: str
) -> tuple[bytes, bytes, bytes]:
    return (
        _publish_method(channel, address(namespace, route)),
        short(content_type, "content type"),
        short(type, "type") + short(source, "source"),
    )


def _table(message: Outgoing) -> bytes:
    try:
        headers = [(name, value.encode()) for name, value in (message.headers or {}).items()]
    except (ValueError, AttributeError):
        raise Unencodable("the headers are not a JSON object of strings") from None
    fields = b"".join([short(name, "header name") + b"S" + _long.pack(len(v)) + v for name, v in headers])
    return _long.pack(len(fields)) + fields


def publish(message: Outgoing, channel: int, namespace: str, frame_max: int) -> bytes:
    """All the frames of one persistent, mandatory publish."""
    method, before, after = _template(
        channel, namespace, message.route, message.content_type, message.type, message.source
    )
    flags, middle = ALWAYS_SENT, PERSISTENT
    if message.headers_json:
        flags |= HEADERS
        middle = _table(message) + middle
    if message.correlation_id is not None:
        flags |= CORRELATION_ID
        middle += short(message.correlation_id, "correlation id")
    if message.written_at is not None:
        flags |= TIMESTAMP
        after = _long_long.pack(int(message.written_at)) + after
    properties = before + middle + short(message.id, "message id") + after

    room = frame_max - OVERHEAD
    size = len(properties) + 14
    if size > room:  # The broker would close the whole connection.
        raise Unencodable(f"the properties and headers take {size} bytes, and one frame holds {room}")
    body = message.body
    length = len(body)
    header = _header.pack(HEADER, channel, size, 60, 0, length, flags)
    if 0 < length <= room:
        return b"".join((method, header, properties, END, _start.pack(BODY, channel, length), body, END))
    pieces = [_frame(BODY, channel, body[at : at + room]) for at in range(0, length, room)]
    return b"".join((method, header, properties, END, *pieces))


def unfinished_publish(channel: int) -> bytes:
    """A publish whose body never comes. It reaches no exchange, but an alarm blocks it like any other."""
    return _publish_method(channel, b"\0\0") + _header.pack(HEADER, channel, 14, 60, 0, 1, 0) + END


def ack_up_to(channel: int, tag: int) -> bytes:
    return _frame(METHOD, channel, _settle.pack(ACK, tag, True))


def get(channel: int, queue: str) -> bytes:
    """Asks for one message, which stays unacknowledged."""
    return _frame(METHOD, channel, _long.pack(GET) + b"\0\0" + short(queue, "queue") + b"\0")


def got_tag(get_ok: bytes) -> int:
    return int.from_bytes(get_ok[:8])


def delivery_tag(deliver: bytes) -> int:
    at = deliver[0] + 1
    return int.from_bytes(deliver[at : at + 8])


def delivered_to(deliver: bytes) -> bytes:
    return deliver[deliver[0] + 10 :]


def returned_from(returned: bytes) -> bytes:
    return returned[returned[2] + 3 :]


class Reader:
    """Sorts an open connection's bytes, however they are cut. One channel at a time may carry messages."""

    def __init__(self) -> None:
        self.messages: list[Content] = []
        self.message_bytes = 0  # of everything that was ever put in `messages`
        self.confirms: list[tuple[int, int, int]] = []  # ACK or NACK, the tag, and flags (1: multiple)
        self._rest = b""
        self._method = self._properties = b""
        self._missing = 0
        self._pieces: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        """Collect messages and confirms, and return all other whole frames."""
        if self._rest:
            data = self._rest + data
        method, properties, missing, pieces = self._method, self._properties, self._missing, self._pieces
        start, messages = _start.unpack_from, self.messages
        others = []
        at, available, collected = 0, len(data), 0
        while at + OVERHEAD <= available:
            kind, _, size = start(data, at)
            end = at + 7 + size
            if end >= available:
                break
            if data[end] != 0xCE:
                raise ValueError("the broker sent a malformed frame")
            if kind == BODY:
                body = data[at + 7 : end]
                missing -= size
                if missing:
                    pieces.append(body)
                else:
                    if pieces:
                        body = b"".join((*pieces, body))
                        pieces.clear()
                    messages.append((method, properties, body))
                    collected += len(properties) + len(body)
            elif kind == HEADER:
                (missing,) = _long_long.unpack_from(data, at + 11)
                properties = data[at + 19 : end]
                if not missing:
                    messages.append((method, properties, b""))
                    collected += len(properties)
            elif kind != METHOD:
                others.append(data[at : end + 1])
            elif (name := _long.unpack_from(data, at + 7)[0]) == DELIVER or name == RETURN:
                method = data[at + 11 : end]
            elif name in (ACK, NACK):
                self.confirms.append(_settle.unpack_from(data, at + 7))
            elif name == GET_OK:
                method = data[at + 11 : end]
            else:
                others.append(data[at : end + 1])
            at = end + 1
        self._rest = data[at:]
        self._method, self._properties, self._missing = method, properties, missing
        self.message_bytes += collected
        return others
