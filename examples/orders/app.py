"""A shop emits every change of an order. Three processors turn that stream into what their readers need.

With no server:

    dostavka pipe examples.orders.app:pickup_feed examples/orders/day.jsonl

As a service, on DATABASE_URL and BROKER_URL if they are set, and otherwise on a SQLite file:

    python -m examples.orders.feed examples/orders/day.jsonl
    dostavka run examples.orders.app:service
"""

import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel
from sqlalchemy import Column, DateTime, Integer, MetaData, String, Table

from dostavka import Envelope, Event, Service
from dostavka.processors import Append, Keyed, Publish, Tumbling, Upsert, source

# What the shop sends.

SHOP = Envelope(
    source="shop",
    id="event_id",
    type="event_type",
    time="occurred_at",
    fields={name: name for name in ("event_id", "order_id", "store_id", "occurred_at")},
    data="data",
)


class OrderEvent(Event, key="order_id", envelope=SHOP):
    event_id: str
    order_id: str
    store_id: str
    occurred_at: AwareDatetime


class OrderPacked(OrderEvent, type="order_packed"):
    pass


class Substitution(OrderEvent):
    item: str


class SubstitutionOffered(Substitution, type="substitution_offered"):
    substitute: str


class SubstitutionAccepted(Substitution, type="substitution_accepted"):
    pass


class SubstitutionRejected(Substitution, type="substitution_rejected"):
    pass


# What the readers get.

metadata = MetaData()
pickups = Table(
    "pickups",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("order_id", String(100), nullable=False),
    Column("store_id", String(100), nullable=False),
    Column("packed_at", DateTime(timezone=True), nullable=False),
)
waiting_orders = Table(
    "waiting_orders",
    metadata,
    Column("order_id", String(100), primary_key=True),
    Column("status", String(20), nullable=False),
    Column("since", DateTime(timezone=True), nullable=False),
)
packed_counts = Table(
    "packed_counts",
    metadata,
    Column("store_id", String(100), primary_key=True),
    Column("window_start", DateTime(timezone=True), primary_key=True),
    Column("window_end", DateTime(timezone=True), nullable=False),
    Column("count", Integer, nullable=False),
)


class Waiting(BaseModel):
    order_id: str
    status: Literal["waiting"] = "waiting"
    since: datetime


class Answered(BaseModel):
    order_id: str
    status: Literal["answered"] = "answered"
    at: datetime


class Reminder(Event, type="substitution.reminder", key="order_id"):
    order_id: str
    status: Literal["reminder"] = "reminder"
    item: str
    at: AwareDatetime


class UnexpectedAnswer(Event, type="substitution.unexpected_answer", key="order_id"):
    order_id: str
    status: Literal["no_open_offer"] = "no_open_offer"
    item: str
    at: AwareDatetime


# A feed of what happened.

pickup_feed = (
    source("pickup_feed", OrderPacked)
    .map(
        lambda e: {"order_id": e.order_id, "store_id": e.store_id, "packed_at": e.occurred_at.astimezone(UTC)}
    )
    .to(Append(pickups))
)


# A current list, which needs memory and a timer.


class Offers(BaseModel):
    """When each open offer of an order was made, by item."""

    open: dict[str, datetime] = {}


def track(event: Substitution, ctx: Keyed[Offers]) -> Iterator[BaseModel]:
    offers = ctx.state or Offers()
    if isinstance(event, SubstitutionOffered):
        offers.open[event.item] = ctx.time
        ctx.set_timer(event.item, after=timedelta(minutes=10))
    elif offers.open.pop(event.item, None):
        ctx.cancel_timer(event.item)
    else:
        yield UnexpectedAnswer(order_id=ctx.key, item=event.item, at=ctx.time)
        return
    if offers.open:
        ctx.state = offers
        yield Waiting(order_id=ctx.key, since=min(offers.open.values()))
    else:
        ctx.state = None
        yield Answered(order_id=ctx.key, at=ctx.time)


def remind(item: str, ctx: Keyed[Offers]) -> Iterator[BaseModel]:
    yield Reminder(order_id=ctx.key, item=item, at=ctx.time)


awaiting_reply = (
    source("awaiting_reply", SubstitutionOffered, SubstitutionAccepted, SubstitutionRejected)
    .stateful(Offers, track, on_timer=remind)
    .to(Upsert(waiting_orders, of=Waiting, delete=Answered), Publish())
)


# A count under another key, in windows of event time.

packed_per_store = (
    source("packed_per_store", OrderPacked)
    .key_by(lambda e: e.store_id)
    .window(Tumbling(timedelta(minutes=15)))
    .count()
    .map(lambda w: {"store_id": w.key, "window_start": w.start, "window_end": w.end, "count": w.value})
    .to(Upsert(packed_counts))
)

DATABASE_URL = os.environ.get("DATABASE_URL") or "sqlite:///orders.db"
BROKER_URL = os.environ.get("BROKER_URL") or None
NAMESPACE = os.environ.get("DEMO_NAMESPACE", "delivery")

service = Service(
    "orders",
    database=DATABASE_URL,
    broker=BROKER_URL,
    namespace=NAMESPACE,
    publishes=[Reminder, UnexpectedAnswer],
)
for processor in pickup_feed, awaiting_reply, packed_per_store:
    processor.attach(service)
