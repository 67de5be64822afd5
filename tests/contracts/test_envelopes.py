import json
from datetime import UTC, datetime
from uuid import UUID

import pytest

from dostavka.contracts import Envelope, Event, Reader, Upcaster, encode
from dostavka.errors import ContractError, UnknownContract
from tests.contracts.samples import (
    EDITORIAL,
    CalculateLabel,
    MaterialPublished,
    OrderPacked,
    OrderPlaced,
    Paid,
    cloudevent,
    dump,
)
from tests.samples import CALCULATE_LABEL, MATERIAL_PUBLISHED, ORDER_EVENTS

MIXED = Reader([MaterialPublished, OrderPlaced, OrderPacked, CalculateLabel, Paid])


class TimedMaterial(MaterialPublished, version=1):
    occurred_at: datetime | None = None


@pytest.fixture
def material():
    return json.loads(MATERIAL_PUBLISHED)


def test_each_sample_is_written_as_it_was_read(material):
    reader = Reader([TimedMaterial, OrderPlaced, OrderPacked, CalculateLabel])
    for body in (dump(material), ORDER_EVENTS[0], ORDER_EVENTS[4], CALCULATE_LABEL):
        got = reader.decode(body, {})
        written = encode(got.message, source="another-service", id=got.id)
        assert json.loads(written.body) == json.loads(body)
        assert (written.source, written.id, written.key) == (got.source, got.id, got.key)


@pytest.mark.parametrize("contract", [MaterialPublished, TimedMaterial])
def test_the_writer_fills_in_the_id_and_the_time(contract, material):
    written = encode(contract(article_id="article-58", revision=1, **material["payload"]), source="api")
    document = json.loads(written.body)
    assert list(document) == list(material)
    assert document["occurredAt"].endswith("+00:00")
    assert document == material | {"eventId": str(UUID(written.id)), "occurredAt": document["occurredAt"]}


def test_a_subscription_mixes_shapes_and_unknown_types_hold_their_key(material):
    assert MIXED.decode(cloudevent(), {}).message == Paid(order_id=42, amount=5)
    assert MIXED.decode(dump(material), {}).time == datetime(2026, 5, 18, 7, 30, tzinfo=UTC)
    found = [MIXED.identify(line, {}) for line in ORDER_EVENTS]
    assert [(i.source, i.id, i.key) for i in found] == [
        ("shop", f"shop-{n}", "ord-7315") for n in range(1, 8)
    ]
    with pytest.raises(UnknownContract, match="picking_started"):
        MIXED.decode(ORDER_EVENTS[1], {})


@pytest.mark.parametrize(
    ("change", "error", "says"),
    [
        ({"schemaVersion": True}, ContractError, "schemaVersion must be an integer"),
        ({"schemaVersion": "1"}, ContractError, "schemaVersion must be an integer"),
        ({"schemaVersion": 1.0}, ContractError, "schemaVersion must be an integer"),
        ({"schemaVersion": 2, "revision": 9}, UnknownContract, "version 2 .* schemaVersion"),
        ({"eventId": "107"}, ContractError, "eventId must be a UUID"),
        ({"occurredAt": "2026-10-12T09:00:00"}, ContractError, "occurredAt .* time zone"),
        ({"payload": {"title": "t"}}, ContractError, "payload.url: Field required"),
        ({"payload": {"title": "t", "url": "u", "revision": 2}}, UnknownContract, "payload.revision"),
        ({"payload": "t"}, ContractError, "payload must be a JSON object"),
        ({"title": "t"}, UnknownContract, "'title'"),
    ],
)
def test_the_editorial_shape_is_strict(material, change, error, says):
    assert MIXED.identify(dump(material | change), {}).key == "article-58"
    with pytest.raises(ContractError, match=says) as caught:
        MIXED.decode(dump(material | change), {})
    assert type(caught.value) is error


def test_a_uuid_is_one_id_in_either_case_and_is_never_made_up(material):
    shouted = material | {"eventId": material["eventId"].upper()}
    assert MIXED.identify(dump(shouted), {}).id == material.pop("eventId")
    with pytest.raises(ContractError, match="no id in eventId"):
        MIXED.identify(dump(material), {"message_id": "m"})


def test_a_field_at_the_ids_place_gives_the_id():
    command = CalculateLabel(message_id="label-1", parcel_id="P")
    assert encode(command, source="s").id == "label-1"
    with pytest.raises(ContractError, match="id= differs"):
        encode(command, source="s", id="other")
    with pytest.raises(ContractError, match="id must be"):
        encode(CalculateLabel(message_id="", parcel_id="P"), source="s")
    with pytest.raises(ContractError, match="must be a UUID"):
        encode(MaterialPublished(article_id="a", revision=1, title="t", url="u"), source="s", id="1")


def test_the_id_may_come_from_amqp_and_the_type_from_the_route():
    bare = Envelope(source="erp", id=Envelope.MESSAGE_ID)

    class In(Event, type="in", envelope=bare, exchange="erp", routing_key="stock.in"):
        n: int

    class Out(Event, type="out", envelope=bare, exchange="erp", routing_key="stock.out"):
        n: int

    reader = Reader([In, Out])
    got = reader.decode(b'{"n": 1}', {"message_id": "m", "routing_key": "stock.out", "correlation_id": "c"})
    assert (got.message, got.id, got.correlation_id) == (Out(n=1), "m", "c")
    assert encode(In(n=1), source="s").body == b'{"n":1}'
    with pytest.raises(ContractError, match="no id in message_id"):
        reader.identify(b'{"n": 1}', {"routing_key": "stock.out"})
    with pytest.raises(ContractError, match="no type"):
        reader.identify(b'{"n": 1}', {"message_id": "m"})


def test_a_shape_without_a_type_is_not_read_as_whatever_else_arrives():
    class In(Event, type="in", envelope=Envelope(source="erp", id="id"), routing_key="stock.*"):
        id: str

    assert Reader([In]).decode(b'{"id": "1"}', {"routing_key": "stock.north"}).message == In(id="1")
    with pytest.raises(UnknownContract, match="'out'"):
        Reader([In]).decode(b'{"id": "1"}', {"type": "out"})


def test_the_id_may_come_from_a_function():
    class Row(
        Event, type="row", envelope=Envelope(source="erp", id=lambda body, _: f"{body['n']}@{body['rev']}")
    ):
        n: int
        rev: int

    written = encode(Row(n=1, rev=2), source="s")
    assert written.id == Reader([Row]).identify(written.body, {}).id == "1@2"
    with pytest.raises(ContractError, match="id function raised KeyError"):
        Reader([Row]).identify(b"{}", {})


def test_a_reader_that_does_not_know_the_shape_keeps_identity_and_order():
    written = encode(CalculateLabel(message_id="m", parcel_id="P"), source="s", correlation_id="c")
    for reader in (Reader([Paid]), Reader([OrderPlaced])):
        got = reader.identify(written.body, {"headers": written.headers})
        assert (got.source, got.id, got.key, got.correlation_id) == ("labels", "m", "P", "c")
        with pytest.raises(UnknownContract, match="calculate-label"):
            reader.decode(written.body, {"headers": written.headers})


def test_a_type_can_move_from_an_envelope_to_cloudevents(material):
    class V2(MaterialPublished, version=2, envelope=None):
        pass

    reader = Reader([V2], [Upcaster(MaterialPublished, V2, lambda old: V2(**dict(old)))])
    old = reader.decode(dump(material), {})
    written = encode(old.message, source=EDITORIAL.source)
    new = reader.decode(written.body, {})
    assert (new.message, new.key, new.version, old.version) == (old.message, old.key, 2, 1)
    with pytest.raises(UnknownContract, match="version 2"):
        MIXED.decode(written.body, {})
