"""Contracts for the three sample shapes, and a plain one."""

import json

from pydantic import AwareDatetime

from dostavka.contracts import Command, Envelope, Event

EDITORIAL = Envelope(
    source="editorial",
    id="eventId",
    id_format="uuid",
    type="type",
    version="schemaVersion",
    time="occurredAt",
    utc="+00:00",
    fields={"article_id": "articleId", "revision": "revision", "occurred_at": "occurredAt"},
    data="payload",
)
SHOP = Envelope(
    source="shop",
    id="event_id",
    type="event_type",
    time="occurred_at",
    fields={name: name for name in ("event_id", "order_id", "store_id", "occurred_at")},
    data="data",
)
LABELS = Envelope(source="labels", id="message_id", type="operation", version="operation_version")


class MaterialPublished(Event, type="material.published", key="article_id", envelope=EDITORIAL):
    article_id: str
    revision: int
    title: str
    url: str


class OrderEvent(Event, key="order_id", envelope=SHOP):
    event_id: str
    order_id: str
    store_id: str
    occurred_at: AwareDatetime


class OrderPlaced(OrderEvent, type="order_placed"):
    items: int


class OrderPacked(OrderEvent, type="order_packed"):
    pass


class CalculateLabel(Command, type="calculate-label", owner="labels", key="parcel_id", envelope=LABELS):
    message_id: str
    parcel_id: str


class Paid(Event, type="order.paid", key="order_id"):
    order_id: int
    amount: int


def dump(document):
    return json.dumps(document).encode()


def cloudevent(**changes):
    event = {"specversion": "1.0", "id": "e-1", "source": "shop", "type": "order.paid"}
    return dump(event | {"data": {"order_id": 42, "amount": 5}} | changes)
