"""URLs, frames and properties, with pika's own codec as the reference."""

import base64
import json
import math
import struct
import traceback
from datetime import UTC, datetime
from decimal import Decimal

import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pika import frame, spec

from dostavka.errors import ConfigurationError
from dostavka.transports.rabbitmq import RabbitMQ, frames
from dostavka.transports.rabbitmq.nodes import parse_url
from dostavka.transports.rabbitmq.properties import decode
from tests.transports.amqp import message, sized, with_header

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
names = st.text(st.characters(codec="utf-8", exclude_characters="\x1f"), max_size=40)
ADDRESS = b"\x01e\x01k"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("amqp://host", "amqp://guest@host:5672/%2F"),
        (" AMQP://u:s3cret@host/\n", "amqp://u@host:5672/%2F"),
        ("amqp://u:s3cret@host:1//", "amqp://u@host:1/%2F"),
        ("amqp://u:s3@cret@host/a%2Fb?heartbeat=3", "amqp://u@host:5672/a%2Fb"),
        ("amqps://u:s3cret@[::1]/v?certfile=c.pem&password=s3cret", "amqps://u@[::1]:5671/v"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    broker = RabbitMQ([url], "n")
    assert str(broker) == shown
    assert "cret" not in repr(broker) + repr(vars(broker))


def test_a_url_sets_the_login_and_the_heartbeat():
    assert parse_url("amqp://host").heartbeat == 10
    node = parse_url("amqp://a%40b:p%2F+@host/v?heartbeat=0")
    assert (node.user, node.password, node.vhost, node.heartbeat) == ("a@b", "p/+", "v", 0)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("http://u:s3cret@host", "amqp://user"),
        ("u:s3cret@host", "amqp://user"),
        ("amqp://u:s3cret", "amqp://user"),
        ("amqp://u:s3cret/x@host", "percent-encoding"),
        ("amqp://u:12/s3cret@host", "percent-encoding"),
        ("amqp://u:12?s3cret@host", "percent-encoding"),
        ("amqp://u:12#s3cret@host", "percent-encoding"),
        ("amqp://u:[s3cret@host", "percent-encoding"),
        ("amqp://u:s3cret@one,two", "one URL for each node"),
        ("amqp://u:s3cret@host?heartbeat=soon", "whole number"),
        ("amqp://u:s3cret@host?prefetch=0", "from 1 to 65535 for prefetch"),
        ("amqps://u:s3cret@host?verify=verify_none", "always verified"),
        ("amqp://u:s3cret@host?hartbeat=1", "unknown option 'hartbeat'"),
        ("amqp://u:s3cret@host?cacertfile=ca.pem", "amqps://"),
        ("amqps://u:s3cret@host?keyfile=k.pem", "certfile"),
    ],
)
def test_a_bad_url_is_explained_and_never_quoted(url, advice):
    with pytest.raises(ConfigurationError, match=advice) as caught:
        RabbitMQ(["amqp://good", url], "n")
    assert str(caught.value).startswith("Broker URL 2")
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@seeded
@given(
    st.tuples(names, names, names, names, names),
    st.none() | names,
    st.dictionaries(names, names, max_size=3),
    st.sampled_from([0, 1, 8183, 8184, 8185, 16368, 20000]),
)
def test_a_publish_is_byte_for_byte_what_pika_would_send(texts, correlation_id, headers, length):
    route, id, source, type, content_type = texts
    body = bytes(number % 251 for number in range(length))
    shared = {"type": type, "content_type": content_type, "correlation_id": correlation_id}
    ours = message(body, route, id=id, source=source, headers_json=headers and json.dumps(headers), **shared)
    properties = pika.BasicProperties(
        message_id=id, app_id=source, delivery_mode=2, headers=headers or None, **shared
    )
    theirs = [
        frame.Method(7, spec.Basic.Publish(exchange="n", routing_key=route, mandatory=True)),
        frame.Header(7, length, properties),
        *[frame.Body(7, body[at : at + 8184]) for at in range(0, length, 8184)],
    ]
    assert frames.publish(ours, 7, "n", 8192) == b"".join(each.marshal() for each in theirs)


@seeded
@given(st.lists(st.lists(st.binary(min_size=1, max_size=30), max_size=3), max_size=5), st.integers(1, 200))
def test_the_reader_is_indifferent_to_where_the_stream_is_cut(bodies, step):
    heartbeat = frame.Heartbeat().marshal()
    cancel = frame.Method(1, spec.Basic.Cancel("tag")).marshal()
    stream = b""
    for tag, pieces in enumerate(bodies, 1):
        stream += frame.Method(1, spec.Basic.Deliver("tag", tag, False, "e", "k")).marshal() + heartbeat
        stream += frame.Header(1, sum(map(len, pieces)), pika.BasicProperties(type="t")).marshal()
        stream += b"".join(frame.Body(1, piece).marshal() for piece in pieces)
    stream += frame.Method(1, spec.Basic.Nack(9, multiple=True, requeue=False)).marshal() + cancel

    reader = frames.Reader()
    others = [each for at in range(0, len(stream), step) for each in reader.feed(stream[at : at + step])]

    assert others == [heartbeat] * len(bodies) + [cancel]
    assert reader.confirms == [(frames.NACK, 9, 1)]
    assert [
        (frames.delivery_tag(m), decode(frames.delivered_to(m), p), b) for m, p, b in reader.messages
    ] == [
        (tag, {"exchange": "e", "routing_key": "k", "type": "t"}, b"".join(pieces))
        for tag, pieces in enumerate(bodies, 1)
    ]


def test_every_property_is_decoded():
    texts = ["content_type", "content_encoding", "correlation_id", "reply_to", "message_id", "type", "app_id"]
    kept = {name: f"é {name}" for name in texts} | {"timestamp": 1_700_000_000_000}
    headers = {"a": [1, True, None, {"b": "c"}], "d": Decimal("-1.25"), "t": datetime(2024, 1, 2, tzinfo=UTC)}
    ignored = {"delivery_mode": 2, "priority": 3, "expiration": "5", "user_id": "u", "cluster_id": "c"}
    raw = b"".join(pika.BasicProperties(headers=headers, **kept, **ignored).encode())
    assert decode(ADDRESS, raw) == {
        "exchange": "e",
        "routing_key": "k",
        "headers": {"a": [1, True, None, {"b": "c"}], "d": "-1.25", "t": "2024-01-02T00:00:00+00:00"},
        **kept,
    }


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (b"d" + struct.pack(">d", 1.9), 1.9),
        (b"f" + struct.pack(">f", 0.5), 0.5),
        (b"b\xff", -1),
        (b"B\xff", 255),
        (b"s\xff\xfe", -2),
        (b"u\xff\xfe", 65534),
        (b"i\xff\xff\xff\xff", 2**32 - 1),
        (b"l" + struct.pack(">q", -(2**62)), -(2**62)),
        (b"x" + sized(b"abc"), {"base64": "YWJj"}),
        (b"S" + sized(b"\xed\xa0\x80"), {"base64": "7aCA"}),
        (b"D\x09" + struct.pack(">i", 1), "0.000000001"),
    ],
)
def test_a_header_keeps_its_meaning(field, value):
    assert decode(ADDRESS, with_header(field))["headers"] == {"h": value}


def nested(depth):
    value = b"V"
    for _ in range(depth):
        value = b"A" + sized(value)
    return value


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (with_header(b"d" + struct.pack(">d", math.nan)), "headers: the number nan"),
        (with_header(b"T" + struct.pack(">Q", 1_700_000_000_000)), "counts in seconds"),
        (with_header(b"V", name=b"\xff"), "not UTF-8"),
        (with_header(nested(5000)), "nested more than"),
        (with_header(b"?"), "unknown type"),
        (with_header(b"S\0\0\0\x09abc"), "cut short"),
        (b"\x00\x80\x01\xff", "message_id: text that is not UTF-8"),
        (b"\x00\x80\x05ab", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_undecodable_properties_are_kept_with_the_reason(raw, reason):
    properties = decode(ADDRESS, raw)
    assert reason in properties["undecodable"]
    assert base64.b64decode(properties["raw"]) == raw
    assert properties["routing_key"] == "k"


fields = st.builds(
    lambda kind, rest: bytes([kind]) + rest, st.sampled_from(b"tbBsuIilfdDSxTFAV"), st.binary()
)


@settings(seeded, max_examples=400)
@given(st.binary() | fields.map(with_header))
def test_any_bytes_decode_to_strict_json(raw):
    properties = decode(b"\x01\xff\x01\xfe", raw)
    assert json.loads(json.dumps(properties, allow_nan=False, ensure_ascii=False).encode()) == properties
