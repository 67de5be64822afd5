"""Other systems' messages, through the broker, in both directions."""

import json
from datetime import UTC, datetime

import pika
import pytest
from cloudevents.core.bindings import amqp, rabbitmq
from cloudevents.core.v1.event import CloudEvent
from pydantic import AwareDatetime

from dostavka import Envelope, Event, operations
from tests.contracts.samples import CalculateLabel, MaterialPublished, OrderPacked, OrderPlaced, Paid
from tests.samples import CALCULATE_LABEL, MATERIAL_PUBLISHED, ORDER_EVENTS
from tests.waiting import until
from tests.world import Step

NINE = datetime(2026, 10, 12, 9, tzinfo=UTC)


def listen(world, *contracts, name="audit"):
    """Start a service, and return it with the contexts of what it handles."""
    service, heard = world.service(name), []
    service.on(*contracts)(lambda message, ctx: heard.append(ctx))
    world.start(service)
    return service, heard


def shaped(id):
    class Shaped(Event, type="shaped", key="key", envelope=Envelope(source="erp", id=id)):
        key: str
        n: int
        ref: str | None = None

    return Shaped


def send_bare(world, body):
    """With no properties at all, which aio-pika cannot do."""
    with pika.BlockingConnection(pika.URLParameters(world.broker)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish(world.namespace, "shaped", json.dumps(body))


@pytest.mark.parametrize(
    ("id", "expected"),
    [("ref", "r"), (Envelope.MESSAGE_ID, "m"), (lambda body, _: body["key"] + body["ref"], "ar")],
    ids=["body", "message_id", "function"],
)
def test_an_id_from_each_place_stops_repeats_and_none_is_set_aside(world, peer, id, expected):
    audit = world.subscriber("audit", shaped(id))
    world.start(audit)
    for _ in range(2):
        send_bare(world, {"key": "a", "n": 99})
    for n in (0, 0, 1):
        peer.send(world.namespace, "shaped", {"key": "a", "n": n, "ref": f"r{n}"}, message_id=f"m{n}")
    world.expect(audit, {"a": [0, 1]})
    [letter] = operations.dead_letters(audit)
    assert letter.id.startswith("sha256:")
    assert "id" in letter.error
    assert world.query(audit, "SELECT id FROM dostavka_receipts WHERE source = 'erp' ORDER BY seq") == [
        (f"{expected}0",),
        (f"{expected}1",),
    ]


def test_a_message_without_an_id_is_released_once_its_id_can_be_found(world):
    old, new = (
        world.subscriber("audit", shaped("ref")),
        world.subscriber("audit", shaped(lambda b, _: b["n"])),
    )
    with world.start(old):
        send_bare(world, {"key": "a", "n": 5})
        world.wait_dead(old)
    world.start(new)
    world.expect(new, {"a": [5]})


def test_we_read_the_sdks_events_in_every_mode_as_one_identity(world, peer):
    _, heard = listen(world, Paid)
    modes = [rabbitmq.to_structured_event, rabbitmq.to_binary_event, amqp.to_binary_event]
    for n, write in [(0, modes[0]), (0, modes[1]), (1, modes[1]), (2, modes[2]), (3, modes[0])]:
        attributes = {"id": f"e {n}", "source": "https://shop.example/eu", "type": "order.paid", "time": NINE}
        extras = {"datacontenttype": "application/json", "region": "eu", "correlationid": "chain"}
        message = write(CloudEvent(attributes | extras, {"order_id": 42, "amount": n}))
        if write is amqp.to_binary_event:
            body, headers = message.application_data, message.application_properties
            content_type = message.properties["content-type"]
        else:
            body, headers, content_type = message.body, message.headers, message.content_type
        peer.send(world.namespace, "order.paid", body, headers=headers, content_type=content_type)
    until(lambda: len(heard) >= 4)
    assert [(ctx.id, ctx.message.amount, ctx.key, ctx.time, ctx.correlation_id) for ctx in heard] == [
        (f"e {n}", n, "42", NINE, "chain") for n in range(4)
    ]


def test_the_sdk_reads_our_events(world, peer):
    shop = world.service("shop")
    world.start(shop)
    queue = peer.queue("theirs", world.namespace, "test.*")
    [id] = world.publish(shop, Step(key="ключ", n=1))
    message = peer.receive(queue)
    event = rabbitmq.from_rabbitmq_event(
        rabbitmq.RabbitMQMessage(message.headers, message.content_type, message.body)
    )
    assert (event.get_id(), event.get_source(), event.get_type()) == (id, "shop", "test.step")
    assert event.get_data() == {"key": "ключ", "n": 1, "note": ""}
    assert event.get_extension("partitionkey") == "ключ"


def test_timestamps_as_other_platforms_write_them(world, peer):
    class Seen(Event, type="seen"):
        at: AwareDatetime

    audit, heard = listen(world, Seen)
    spellings = [
        "2026-10-12T09:00:00.000000123Z",
        "2026-10-12T09:00Z",
        "2026-10-12T11:00+02:00[Europe/Paris]",
        "2026-10-12T09:00:00.000+0000",
        "2026-10-12 11:00:00 +0200 CEST",
        "2026-10-12T11:00:00.0000000+02:00",
        "/Date(1791795600000+0200)/",
    ]
    ambiguous = ["2026-10-12T09:00:00", "1791795600", 1791795600]
    for n, time in enumerate(spellings + ambiguous):
        event = {"specversion": "1.0", "id": str(n), "source": "s", "type": "seen"}
        peer.send(world.namespace, "seen", event | {"time": time, "data": {"at": time}})
    world.wait_dead(audit, len(ambiguous))
    until(lambda: len(heard) == len(spellings))
    assert {(ctx.time, ctx.message.at) for ctx in heard} == {(NINE, NINE)}


def test_one_subscription_mixes_the_three_samples_and_writes_them_back(world, peer):
    samples = {
        "material.published": MATERIAL_PUBLISHED,
        "calculate-label": CALCULATE_LABEL,
        "order_placed": ORDER_EVENTS[0],
        "order_packed": ORDER_EVENTS[4],
    }
    contracts = (MaterialPublished, CalculateLabel, OrderPlaced, OrderPacked, Paid)
    labels, heard = listen(world, *contracts, name="labels")
    for key, body in samples.items():
        peer.send(world.namespace, key, body)
    world.publish(labels, Paid(order_id=1, amount=2))
    until(lambda: len(heard) == 5)
    by_type = {ctx.type: ctx for ctx in heard}
    assert {type(ctx.message) for ctx in heard} == set(contracts)

    queue = peer.queue("theirs", world.namespace, "#")
    for key, body in samples.items():
        ctx = by_type[key]
        assert ctx.body == body
        with world.transaction(labels) as work:
            work.call("send" if key == "calculate-label" else "publish", ctx.message, id=ctx.id)
        ours, theirs = json.loads(peer.receive(queue).body), json.loads(body)
        assert ours | {"occurredAt": None} == theirs | {"occurredAt": None}
