import uuid
from decimal import Decimal

import pytest
from pydantic import BaseModel, ValidationError

from dostavka.contracts import Command, Envelope, Event, Message, bounded, encode, spec_of, stored_key
from dostavka.contracts.keys import new_id
from dostavka.errors import ContractError
from tests.contracts.samples import CalculateLabel, OrderEvent, OrderPlaced, Paid


@pytest.mark.parametrize(
    ("base", "keywords", "says"),
    [
        (Event, {"type": "order.*"}, "words joined by dots"),
        (Event, {"type": "order..paid"}, "words joined by dots"),
        (Event, {"type": "order paid"}, "words joined by dots"),
        (Event, {"type": ""}, "printable"),
        (Event, {"type": "я" * 101}, "limit is 200"),
        (Event, {"type": "to.labels.x"}, "routing of commands"),
        (Event, {"type": "a", "version": True}, "integer"),
        (Event, {"type": "a", "version": 0}, "integer"),
        (Event, {"type": "a", "key": "orderid"}, "did you mean order_id"),
        (Event, {"type": "a", "key_space": "orders"}, "needs key="),
        (Event, {"type": "a", "verison": 2}, "did you mean version"),
        (Event, {"type": "a", "unknown_fields": "keep"}, '"refuse" or "ignore"'),
        (Event, {"type": "a", "extra": "allow"}, "unknown_fields"),
        (Event, {"type": "a", "owner": "x"}, "no owner"),
        (Event, {"type": "a", "envelope": {}}, "Envelope"),
        (Event, {"type": "a", "envelope": Envelope(source="s", id="order_id.x")}, "both as a value"),
        (Command, {"type": "a"}, "needs owner"),
        (Message, {"type": "a"}, "Event or Command"),
    ],
)
def test_a_bad_declaration_names_its_fault(base, keywords, says):
    with pytest.raises(ContractError, match=says):

        class Bad(base, **keywords):
            order_id: str


@pytest.mark.parametrize(
    "keywords",
    [{"source": ""}, {"id": 3}, {"type": "a..b"}, {"type": "id"}, {"utc": "UTC"}, {"id_format": "x"}],
)
def test_a_bad_envelope_is_refused(keywords):
    with pytest.raises(ContractError, match="Envelope"):
        Envelope(**{"source": "s", "id": "id"} | keywords)


def test_routes():
    class Theirs(Event, type="a", exchange="erp", routing_key="orders.#"):
        pass

    assert (spec_of(Paid).exchange, spec_of(Paid).binding_keys) == (None, ("order.paid",))
    assert spec_of(CalculateLabel).binding_keys == ("to.labels.calculate-label", "calculate-label")
    assert (spec_of(Theirs).exchange, spec_of(Theirs).binding_keys) == ("erp", ("orders.#",))
    with pytest.raises(ContractError, match="only be received"):
        encode(Theirs(), source="s")


def test_subclasses_inherit_keywords_and_only_a_new_version_inherits_the_type():
    class PaidV2(Paid, version=2):
        currency: str

    class Helper(Paid):
        pass

    assert spec_of(OrderPlaced).key == "order_id"
    assert (spec_of(PaidV2).type, spec_of(PaidV2).version, spec_of(PaidV2).key) == (
        "order.paid",
        2,
        "order_id",
    )
    for abstract in (Helper, OrderEvent, Event):
        with pytest.raises(ContractError, match="declares no type"):
            spec_of(abstract)


def test_instances_are_frozen_and_refuse_unknown_fields_at_any_depth():
    class Inner(BaseModel):
        a: int

    class Outer(Event, type="a"):
        inner: Inner

    with pytest.raises(ValidationError, match=r"inner\.b"):
        Outer(inner={"a": 1, "b": 2})
    with pytest.raises(ValidationError, match="frozen"):
        Paid(order_id=1, amount=1).amount = 2


def test_equal_values_are_one_key():
    value = uuid.uuid4()
    assert stored_key(value) == stored_key(str(value))
    assert {stored_key(v) for v in (420, "420", 420.0, Decimal("420.00"), Decimal("4.2E+2"))} == {"420"}
    assert stored_key(42, "order") == "42\x1forder" != stored_key(42, "customer")


def test_bounded_text_fits_any_store_and_stays_distinct():
    texts = ["a" * 256, "a" * 257, "я" * 128, "a\0", "a\0\0", "a\ud800", "a\ud801", "😀" * 1000]
    results = [bounded(text) for text in texts]
    assert len(set(results)) == len(texts)
    assert all(len(r.encode()) <= 255 and "\0" not in r and bounded(r) == r for r in results)
    assert [bounded(text) for text in ("a" * 255, "я" * 127)] == ["a" * 255, "я" * 127]


def test_ids_are_distinct_uuid7_in_time_order():
    ids = [new_id() for _ in range(2000)]
    assert len(set(ids)) == len(ids)
    assert all(uuid.UUID(id).version == 7 and str(uuid.UUID(id)) == id for id in ids)
    assert [id[:13] for id in ids] == sorted(id[:13] for id in ids)
