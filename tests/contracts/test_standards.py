"""What we write against the public schemas, and both directions against the CloudEvents SDK."""

import json
from datetime import UTC, datetime
from typing import Literal

import jsonschema
import pytest
from cloudevents.core.bindings import rabbitmq
from cloudevents.core.v1.event import CloudEvent
from pydantic import BaseModel, Field

from dostavka.contracts import Event, Reader, encode
from dostavka.contracts.asyncapi import asyncapi
from dostavka.contracts.catalog import Catalog, CatalogSubscription, document
from tests.contracts.samples import CalculateLabel, MaterialPublished, OrderPacked, OrderPlaced, Paid
from tests.samples import CALCULATE_LABEL, MATERIAL_PUBLISHED, ORDER_EVENTS

PAID = Paid(order_id=42, amount=5)


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    span: tuple[int, str]


class Tree(Event, type="дерево/выросло", version=2, exchange="forest"):
    """A recursive contract."""

    part: Leaf | Branch = Field(discriminator="kind")
    children: list["Tree"] = []


def test_our_events_fit_the_cloudevents_schema(shared):
    body = encode(PAID, source="shop", correlation_id="c", causation_id="p", extensions={"a": "b"}).body
    jsonschema.validate(json.loads(body), json.loads((shared / "schemas/cloudevents-1.0.json").read_bytes()))


def test_the_sdk_reads_ours_and_its_binary_copy_reads_the_same():
    ours = encode(PAID, source="shop", correlation_id="c")
    event = rabbitmq.from_rabbitmq_event(rabbitmq.RabbitMQMessage({}, ours.content_type, ours.body))
    assert (event.get_id(), event.get_source(), event.get_data()) == (ours.id, "shop", dict(PAID))
    assert event.get_extension("partitionkey") == "42"
    copy = rabbitmq.to_binary_event(event)
    got = Reader([Paid]).decode(copy.body, {"headers": copy.headers, "content_type": copy.content_type})
    assert (got.message, got.id, got.correlation_id, got.time) == (PAID, ours.id, "c", event.get_time())


@pytest.mark.parametrize("write", [rabbitmq.to_structured_event, rabbitmq.to_binary_event])
def test_we_read_the_sdks(write):
    time = datetime(2026, 10, 12, 9, tzinfo=UTC)
    attributes = {"id": "e 1", "source": "https://shop.example/eu", "type": "order.paid", "time": time}
    theirs = write(
        CloudEvent(attributes | {"datacontenttype": "application/json", "region": "eu"}, dict(PAID))
    )
    got = Reader([Paid]).decode(theirs.body, {"headers": theirs.headers, "content_type": theirs.content_type})
    assert (got.message, got.id, got.source, got.key) == (PAID, "e 1", attributes["source"], "42")
    assert (got.time, got.extensions) == (time, {"region": "eu"})


def test_exported_schemas_describe_the_samples():
    for contract, body in [
        (MaterialPublished, MATERIAL_PUBLISHED),
        (CalculateLabel, CALCULATE_LABEL),
        (OrderPlaced, ORDER_EVENTS[0]),
        (OrderPacked, ORDER_EVENTS[4]),
    ]:
        jsonschema.validate(json.loads(body), document(contract))
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(json.loads(body) | {"stranger": 1}, document(contract))


def references(node):
    if isinstance(node, dict) and "$ref" in node:
        yield node["$ref"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from references(child)


@pytest.fixture
def api():
    intakes = (
        CatalogSubscription("shop", "ns.shop", (Paid, CalculateLabel)),
        CatalogSubscription("erp", "their queue", (OrderPlaced,), owned=False),
    )
    return asyncapi(Catalog("shop", "ns", (Paid, Tree, MaterialPublished, CalculateLabel), intakes))


def test_asyncapi_fits_its_schema(api, shared):
    schema = json.loads((shared / "schemas/asyncapi-3.0.0.json").read_bytes())
    jsonschema.Draft7Validator(schema).validate(api)


def test_asyncapi_describes_what_we_send(api):
    for reference in references(api):
        node = api
        for step in reference.split("/")[1:]:
            node = node[step]
    assert [operation["action"] for operation in api["operations"].values()] == ["send"] * 4 + ["receive"] * 2
    assert api["channels"]["order.paid"]["bindings"]["amqp"]["exchange"]["name"] == "ns"
    assert "to.labels.calculate-label" in api["operations"]["receive.ns.shop"]["bindings"]["amqp"]["cc"]

    payloads = {message["name"]: message["payload"] for message in api["components"]["messages"].values()}
    tree = Tree(part=Leaf(), children=[Tree(part=Branch(span=(1, "a")))])
    for message in (PAID, tree, CalculateLabel(message_id="m", parcel_id="p")):
        written = encode(message, source="shop")
        validator = jsonschema.Draft7Validator(payloads[written.type] | {"components": api["components"]})
        validator.validate(json.loads(written.body))
        assert not validator.is_valid(json.loads(written.body) | {"data": {"stranger": 1}})
