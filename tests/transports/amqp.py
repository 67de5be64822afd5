"""What the RabbitMQ tests share."""

import struct
import uuid

import pika

from dostavka.store.records import Outgoing
from dostavka.transports.port import Binding, Queue


def message(body=b"{}", route="thing.happened", **fields):
    defaults = {
        "seq": 1,
        "key": None,
        "hold": None,
        "attempts": 0,
        "size": len(body),
        "id": str(uuid.uuid4()),
        "source": "sender",
        "type": "thing.happened",
        "content_type": "application/json",
        "correlation_id": None,
        "headers_json": None,
    }
    return Outgoing(body=body, route=route, **defaults | fields)


def numbered(count, size=0):
    return [message(b"%d" % number + b" " * size) for number in range(count)]


def queue_in(namespace):
    return Queue(f"{namespace}.receiver", (Binding(namespace, "thing.happened"),))


def fates(outcomes):
    return [outcome.fate.value for outcome in outcomes]


def receive(consumer, count):
    """Take exactly `count` deliveries, acknowledging as they come."""
    deliveries = []
    while len(deliveries) < count:
        taken = consumer.take(20)
        assert taken, f"only {len(deliveries)} of {count} arrived"
        deliveries += taken
        consumer.ack()
    assert len(deliveries) == count
    return deliveries


def sized(data):
    return struct.pack(">I", len(data)) + data


def with_header(value, name=b"h"):
    """The bytes of properties that hold one header, whose type letter and value are given."""
    return b"\x20\x00" + sized(bytes([len(name)]) + name + value)


class RawProperties(pika.BasicProperties):
    """Lets pika send what it could not encode."""

    def __init__(self, raw):
        super().__init__()
        self.raw = raw

    def encode(self):
        return [self.raw]
