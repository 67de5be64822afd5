import base64
import contextlib
import json
from datetime import UTC, datetime
from typing import Literal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AwareDatetime, BaseModel, Field, field_validator

from dostavka.contracts import Event, Reader, Upcaster
from dostavka.errors import ConfigurationError, ContractError, MessageTooLarge, UnknownContract
from tests.contracts.samples import CalculateLabel, MaterialPublished, OrderPlaced, Paid, cloudevent, dump

READER = Reader([Paid])
PAID = Paid(order_id=42, amount=5)


class PaidV2(Paid, version=2):
    currency: str


class PaidV3(PaidV2, version=3):
    fee: int


TO_V2 = Upcaster(Paid, PaidV2, lambda old: PaidV2(**dict(old), currency="EUR"))
TO_V3 = Upcaster(PaidV2, PaidV3, lambda old: PaidV3(**dict(old), fee=0))


@pytest.mark.parametrize(
    "body",
    [
        cloudevent(),
        b"\xef\xbb\xbf" + cloudevent() + b"\r\n",
        cloudevent(schemaversion="1", sequence="007", subject=None, time=None, partitionkey=None),
        cloudevent(datacontenttype="application/vnd.shop+json; charset=utf-8"),
        cloudevent(data=None, data_base64=base64.b64encode(dump(dict(PAID))).decode()),
    ],
)
def test_a_foreign_cloudevent_is_read_and_keyed_by_its_contract(body):
    assert READER.decode(body, {}).message == PAID
    assert READER.identify(body, {}).key == "42"


ATTRIBUTES = '"specversion":"1.0","id":"e","source":"s","type":"order.paid"'
REAL, DECOY = '{"order_id":42,"amount":5}', '{"order_id":1,"amount":1}'


@pytest.mark.parametrize(
    "members",
    [
        f'{ATTRIBUTES},"data":{REAL}',
        f'"data":{REAL},{ATTRIBUTES}',
        f'{ATTRIBUTES},\r\n "data" : {REAL}\r\n',
        f'{ATTRIBUTES},"data":{DECOY},"data":{REAL}',
        f'{ATTRIBUTES},"data":{REAL},"id":"e"',
        f'{ATTRIBUTES},"more":{{"a":1,"data":{DECOY}}},"data":{REAL}',
        f'{ATTRIBUTES},"data" :{REAL},"more":{{"a":1,"data":{DECOY}}}',
        f'"more\\"data":0,{ATTRIBUTES},"data" :{REAL}',
        f'"more\\u0022data":0,{ATTRIBUTES},"data" :{REAL},"more\\"data":{DECOY}',
    ],
)
def test_only_the_events_own_data_counts_however_its_text_is_laid_out(members):
    assert READER.decode(f"{{{members}}}".encode(), {}).message == PAID


@pytest.mark.parametrize("prefix", ["ce-", "cloudEvents_", "cloudEvents:"])
def test_binary_mode(prefix):
    attributes = {"specversion": "1.0", "id": "e", "source": "s", "type": "order.paid", "time": 60, "x": "y"}
    properties = {"headers": {prefix + name: value for name, value in attributes.items()}}
    got = READER.decode(dump(dict(PAID)), properties)
    assert (got.message, got.key, got.extensions) == (PAID, "42", {"x": "y"})
    assert got.time == datetime(1970, 1, 1, 0, 1, tzinfo=UTC)
    assert READER.identify(b"\xff", properties).id == "e"


@pytest.mark.parametrize(
    ("body", "error", "says"),
    [
        (cloudevent(schemaversion=7), UnknownContract, "version 7 of order.paid"),
        (cloudevent(type="order.lost", partitionkey="42"), UnknownContract, "order.lost"),
        (cloudevent(specversion="0.3"), UnknownContract, "specversion"),
        (cloudevent(data={"order_id": 42, "amount": 5, "tip": 1}), UnknownContract, "'tip'"),
        (
            cloudevent(data={"order_id": 42, "amount": "5"}),
            ContractError,
            "amount: Input should be a valid int",
        ),
        (cloudevent(data={"order_id": "42", "amount": True}), ContractError, "order_id.*amount"),
        (cloudevent(data={"order_id": 42}), ContractError, "amount: Field required"),
        (cloudevent(data={"order_id": 42, "amount": float("nan")}), ContractError, "not valid JSON"),
        (cloudevent(data={"order_id": 42, "amount": "\ud800"}), ContractError, "not valid JSON"),
        (cloudevent(data=[], partitionkey=42), ContractError, "object"),
        (cloudevent(schemaversion=True), ContractError, "schemaversion"),
        (cloudevent(source=None), ContractError, "no source"),
        (cloudevent(time="2026-10-12T09:00:00"), ContractError, "time zone"),
        (cloudevent(datacontenttype="text/xml"), ContractError, "text/xml"),
        (cloudevent(data_base64="e30="), ContractError, "both"),
        (cloudevent(padding="x" * (1 << 20)), MessageTooLarge, "limit is 1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_message_still_holds_its_key(body, error, says):
    identity = READER.identify(body, {})
    assert (identity.id, identity.key) == ("e-1", "42")
    with pytest.raises(ContractError, match=says) as caught:
        READER.decode(body, {})
    assert type(caught.value) is error


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "empty"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b"<xml/>", "not valid JSON"),
        (b"[" * 500_000, "nested too deeply"),
        (b"[1]", "JSON object"),
        (b"{}", "no id"),
        (cloudevent(id=None), "no id"),
        (cloudevent(id=""), "no id"),
        (cloudevent(type=[]), "no type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_message_without_an_identity_is_refused(body, says):
    for read in (READER.identify, READER.decode):
        with pytest.raises(ContractError, match=says):
            read(body, {"message_id": "never-used"})


def test_a_key_is_spelt_as_our_own_writer_spells_it():
    class Seen(Event, type="order.paid", key="id", key_space="orders"):
        id: UUID

    value = "84b73cb0-1880-4a79-8510-3d0c1d5cb107"
    assert Reader([Seen]).identify(cloudevent(data={"id": value.upper()}), {}).key == value + "\x1forders"
    assert Reader([Seen]).identify(cloudevent(partitionkey="1", keyspace="x"), {}).key == "1\x1fx"


def test_whatever_arrives_only_contract_errors_are_raised():
    reader = Reader([PaidV2, MaterialPublished, OrderPlaced, CalculateLabel], [TO_V2])
    words = st.sampled_from(
        ["1.0", "order.paid", "order_placed", "calculate-label", "a\0", "\ud800", "9" * 5000]
    )
    fields = st.sampled_from(["order_id", "amount", "items", "title"])
    values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | words,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(fields, inner),
        max_leaves=3,
    )
    bases = [
        json.loads(cloudevent()) | dict.fromkeys(["partitionkey", "keyspace", "time", "schemaversion"]),
        json.loads(cloudevent()) | dict.fromkeys(["data_base64", "correlationid", "causationid"]),
        {"message_id": "m", "parcel_id": "p", "operation": "calculate-label", "operation_version": 1},
        {"event_id": "e", "event_type": "order_placed", "occurred_at": "2026-10-21T10:00:00Z", "data": {}},
    ]
    documents = st.one_of(
        st.dictionaries(st.sampled_from(list(b)), values, max_size=2).map(b.__or__) for b in bases
    )
    names = [
        p + n for p in ("ce-", "x-dostavka-") for n in ("specversion", "id", "type", "source", "version")
    ]

    @settings(derandomize=True, max_examples=400, deadline=None, database=None)
    @given(documents, st.dictionaries(st.sampled_from(names), values))
    def holds(document, headers):
        body, properties, identity = dump(document), {"headers": headers}, None
        with contextlib.suppress(ContractError):
            identity = reader.identify(body, properties)
            assert all(len(t.encode()) <= 255 and "\0" not in t for t in (identity.id, identity.key or ""))
        try:
            decoded = reader.decode(body, properties)
        except ContractError as error:
            assert b"\0" not in str(error).encode()
        else:
            assert (decoded.id, decoded.key) == (identity.id, identity.key)

    holds()


@pytest.mark.parametrize(
    "text",
    [
        "2026-10-12T09:00Z",
        "2026-10-12T11:00+02:00[Europe/Paris]",
        "2026-10-12T09:00:00.000+0000",
        "2026-10-12T09:00:00.000000001Z",
        "2026-10-12 11:00:00 +0200 CEST m=+0.000012",
        "2026-10-12T11:00:00.0000000+02:00",
        "/Date(1791795600000+0200)/",
        "2026-10-12t09:00:00z",
    ],
)
def test_timestamps_from_java_go_and_dotnet(text):
    class Timed(Event, type="order.paid"):
        at: AwareDatetime
        others: list[datetime | int]
        note: str

    got = Reader([Timed]).decode(cloudevent(time=text, data={"at": text, "others": [text], "note": text}), {})
    assert {got.time, got.message.at, *got.message.others} == {datetime(2026, 10, 12, 9, tzinfo=UTC)}
    assert got.message.note == text


@pytest.mark.parametrize(
    ("data", "field"),
    [({"at": "20261012"}, "at"), ({"at": 1791795600}, "at"), ({"parts": [{"grade": True}]}, "grade")],
)
def test_digits_are_no_time_and_true_is_no_number(data, field):
    class Part(BaseModel):
        grade: Literal[1, 2]

    class Graded(Event, type="order.paid"):
        at: datetime | None = None
        parts: tuple[Part, ...] = ()

    assert Reader([Graded]).decode(cloudevent(data={"parts": [{"grade": 1}]}), {}).message.parts[0].grade == 1
    with pytest.raises(ContractError, match=f"{field}: Input should be"):
        Reader([Graded]).decode(cloudevent(data=data), {})


def test_unknown_fields_in_nested_models_follow_the_contract():
    class Inner(BaseModel):
        a: int

    class Strict(Event, type="order.paid"):
        inner: list[Inner]

    class Lenient(Strict, type="order.paid", unknown_fields="ignore"):
        pass

    body = cloudevent(data={"inner": [{"a": 1, "b": 2}]})
    with pytest.raises(UnknownContract, match=r"inner\.0\.b"):
        Reader([Strict]).decode(body, {})
    assert Reader([Lenient]).decode(body, {}).message.inner == [Inner(a=1)]


@pytest.mark.parametrize(
    "data",
    [
        {"count": "Elm Street"},
        {"by_address": {"Elm Street": "x"}},
        {"checked": "Elm Street"},
        {"crashing": "Elm Street"},
        {"pet": {"kind": "Elm Street"}},
    ],
)
def test_errors_never_quote_values(data):
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]

    class Private(Event, type="order.paid"):
        count: int = 0
        by_address: dict[str, int] = {}
        checked: str = ""
        crashing: str = ""
        pet: Cat | Dog = Field(Cat(kind="cat"), discriminator="kind")

        @field_validator("checked", "crashing")
        @classmethod
        def refuse(cls, value, info):
            raise (ValueError if info.field_name == "checked" else KeyError)(f"no such address: {value}")

    with pytest.raises(ContractError) as caught:
        Reader([Private]).decode(cloudevent(data=data), {})
    assert "Elm" not in str(caught.value)
    assert next(iter(data)) in str(caught.value) or "KeyError" in str(caught.value)


def test_upcasters_chain_and_an_exact_version_wins():
    got = Reader([PaidV3], [TO_V2, TO_V3]).decode(cloudevent(), {})
    assert (got.message, got.version) == (PaidV3(order_id=42, amount=5, currency="EUR", fee=0), 1)
    assert Reader([Paid, PaidV3], [TO_V2, TO_V3]).decode(cloudevent(), {}).message == PAID
    assert [spec.version for spec in Reader([PaidV2], [TO_V2, TO_V3]).specs] == [2, 1]
    assert Reader([OrderPlaced], [TO_V2]).types == {"order_placed"}


@pytest.mark.parametrize(
    ("function", "says"),
    [(lambda old: {}[old.order_id], "KeyError: <value>"), (lambda old: old, "returned Paid,")],
)
def test_a_failing_upcaster_is_a_contract_error(function, says):
    with pytest.raises(ContractError, match=says):
        Reader([PaidV2], [Upcaster(Paid, PaidV2, function)]).decode(cloudevent(), {})


def test_ambiguous_declarations_are_refused():
    class Twin(Event, type="order.paid"):
        pass

    with pytest.raises(ConfigurationError, match="two classes"):
        Reader([Paid, Twin])
    with pytest.raises(ConfigurationError, match="declared twice"):
        Reader([PaidV2], [TO_V2, Upcaster(Paid, PaidV2, print)])
    with pytest.raises(ConfigurationError, match="older one first"):
        Upcaster(PaidV2, Paid, print)
