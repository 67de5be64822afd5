import dataclasses
import enum
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, computed_field, field_validator, model_validator
from pydantic.alias_generators import to_camel

from dostavka.contracts import Envelope, Event, Reader, encode, stored_key
from dostavka.errors import ContractError, MessageTooLarge
from tests.contracts.samples import Paid

SHAPE = Envelope(source="erp", id="meta.id", type="meta.type", time="meta.at", data="body", utc="+00:00")
both_forms = pytest.mark.parametrize("envelope", [None, SHAPE], ids=["cloudevents", "envelope"])


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Line(BaseModel):
    price: Decimal
    weight: float = 1.0


@dataclasses.dataclass
class Point:
    x: int


def round_trip(message):
    encoded = encode(message, source="shop")
    reader, properties = Reader([type(message)]), {"headers": encoded.headers}
    identity = reader.identify(encoded.body, properties)
    assert (identity.source, identity.id, identity.key) == (encoded.source, encoded.id, encoded.key)
    assert reader.identify(encoded.body, {}) == identity
    assert Reader([]).identify(encoded.body, properties) == identity
    return reader.decode(encoded.body, properties).message


@both_forms
def test_any_valid_message_reads_back_equal(envelope):
    class Everything(Event, type="all", key="key", key_space="things", envelope=envelope):
        key: str
        id: UUID
        type: Colour
        version: int
        at: datetime
        day: date
        blob: bytes
        lines: list[Line]
        pair: tuple[int, str | None]
        tags: frozenset[str]
        extra: dict[str, Any]
        point: Point

    text = st.text(st.characters(codec="utf-8"))
    finite = {"allow_nan": False, "allow_infinity": False}
    values = st.recursive(st.none() | st.integers() | st.floats(**finite) | text, st.lists, max_leaves=4)

    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(
        st.builds(
            Everything,
            key=st.text(st.characters(exclude_categories=["C"]), min_size=1) | st.just("k" * 300),
            at=st.datetimes(timezones=st.none() | st.just(UTC)),
            lines=st.lists(
                st.builds(Line, price=st.decimals(**finite), weight=st.floats(**finite)), max_size=2
            ),
            pair=st.tuples(st.integers(), st.none() | text),
            tags=st.frozensets(text, max_size=3),
            extra=st.dictionaries(text, values, max_size=2),
        )
    )
    def holds(message):
        assert round_trip(message) == message

    holds()


@both_forms
def test_aliases_computed_fields_and_validators_round_trip(envelope):
    class Rich(Event, type="rich", key="order_id", envelope=envelope, alias_generator=to_camel):
        order_id: UUID
        at: datetime
        sizes: tuple[int, ...]
        price: Decimal
        colour: Colour
        point: Point
        wait: timedelta

        @computed_field
        def double(self) -> Decimal:
            return self.price * 2

        @cached_property
        def cached(self):
            return 1

        @model_validator(mode="before")
        @classmethod
        def untouched(cls, data):
            return data

    repeated_hour = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    message = Rich(
        orderId=UUID(int=7), at=repeated_hour, sizes=(1,), price="1.10", colour="red", point={"x": 1}, wait=5
    )
    assert message.cached
    copy = round_trip(message)
    assert copy.at.timestamp() == repeated_hour.timestamp()
    assert copy.model_dump(exclude={"at"}) == message.model_dump(exclude={"at"})
    assert b'"orderId"' in encode(message, source="s").body


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@both_forms
@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"count": "1"}, "count"),
        ({"count": None}, "count"),
        ({"cuont": 1}, "cuont"),
        ({"key": ""}, "is empty"),
        ({"key": "\ud800"}, "key cannot be written"),
        ({"ratio": float("nan")}, "ratio"),
        ({"line": Line(price=1, weight=float("inf"))}, "line"),
        ({"free": float("nan")}, "free"),
        ({"free": datetime(2026, 1, 1)}, "free would be read back"),
        ({"free": {1: 2}}, "free would be read back"),
        ({"free": object()}, "free cannot be written"),
        ({"free": nested(220)}, "200 levels"),
        ({"free": nested(5000)}, "200 levels"),
        ({"secret": SecretStr("hunter2")}, "secret would be read back"),
    ],
)
def test_what_a_reader_would_refuse_or_change_is_refused(envelope, change, says):
    class Loose(Event, type="loose", key="key", envelope=envelope):
        key: str = "k"
        count: int = 0
        ratio: float = 0.0
        line: Line | None = None
        free: Any = None
        secret: SecretStr | None = None

    with pytest.raises(ContractError, match=says) as caught:
        encode(Loose().model_copy(update=change), source="s")
    assert "hunter2" not in str(caught.value)


@both_forms
def test_the_writer_and_the_reader_agree_on_the_depth_limit(envelope):
    class Deep(Event, type="deep", envelope=envelope):
        free: Any

    written = 0
    for depth in range(190, 205):
        try:
            body = encode(Deep(free=nested(depth)), source="s").body
        except ContractError:
            continue
        written += Reader([Deep]).decode(body, {}).message.free == nested(depth)
    assert 0 < written < 15


def test_a_field_that_is_missing_or_changes_on_each_reading_is_refused():
    class Growing(Event, type="a"):
        text: str

        @field_validator("text")
        @classmethod
        def grow(cls, text):
            return text + "!"

    class OneWay(Event, type="b"):
        text: str = Field(serialization_alias="Text")

    for message in (Growing(text="a"), OneWay(text="a"), Paid.model_construct(order_id=1), Paid, {"a": 1}):
        with pytest.raises(ContractError):
            encode(message, source="s")


@pytest.mark.parametrize(
    "arguments",
    [{"id": id} for id in ("", "a" * 256, "a\n", "\ud800", 7)]
    + [{"extensions": e} for e in ({"data": "x"}, {"Trace-Id": "x"}, {"a": 1}, {"a": "x" * 20000})],
)
def test_bad_ids_and_extensions_are_refused(arguments):
    with pytest.raises(ContractError):
        encode(Paid(order_id=1, amount=1), source="s", **arguments)


@both_forms
def test_the_size_limit_counts_the_whole_body(envelope):
    class Big(Event, type="big", envelope=envelope):
        text: str

    assert encode(Big(text="x" * 700), source="s", max_size=1000)
    with pytest.raises(MessageTooLarge, match="limit is 1000"):
        encode(Big(text="x" * 950), source="s", max_size=1000)


@both_forms
def test_correlation_causation_and_extensions_travel(envelope):
    class Keyed(Event, type="k", version=3, key="n", key_space="orders", envelope=envelope):
        n: int

    encoded = encode(
        Keyed(n=4), source="s", id="i", correlation_id="c", causation_id="p", extensions={"traceparent": "t"}
    )
    got = Reader([Keyed]).decode(encoded.body, {"headers": encoded.headers})
    assert (got.id, got.version, got.correlation_id, got.causation_id) == ("i", 3, "c", "p")
    assert (got.key, got.extensions) == (stored_key(4, "orders"), {"traceparent": "t"})
    assert abs(got.time - datetime.now(UTC)) < timedelta(minutes=5)


def test_unset_attributes_are_left_out():
    class Bare(Event, type="bare", key="n"):
        n: int | None = None

    encoded = encode(Bare(), source="s")
    assert (encoded.key, encoded.headers) == (None, None)
    assert not {"partitionkey", "keyspace", "correlationid", "causationid"} & json.loads(encoded.body).keys()
