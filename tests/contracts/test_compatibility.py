import json
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from pydantic import AwareDatetime, Field, create_model

from dostavka.contracts import Command, Envelope, Event
from dostavka.contracts.catalog import Catalog, CatalogSubscription
from dostavka.contracts.compatibility import against_export, between

LENIENT = {"unknown_fields": "ignore"}


def contract(fields, base=Event, **keywords):
    return create_model("C", __base__=base, __cls_kwargs__={"type": "t"} | keywords, **fields)


def producer(*contracts, namespace="ns"):
    return Catalog("shop", namespace, contracts)


def consumer(*contracts):
    return Catalog("audit", "ns", (), (CatalogSubscription("audit", "ns.audit", contracts),))


def changes(old, new, role=producer):
    return against_export(role(new), json.loads(json.dumps(role(old).documents())))


def model(**fields):
    return create_model("Inner", **fields)


@pytest.mark.parametrize("role", [producer, consumer])
@pytest.mark.parametrize(
    ("old", "new", "keywords", "field", "says"),
    [
        ({"a": int}, {}, {}, "a", "removed"),
        ({"a": (int, 0)}, {}, {}, "a", "removed"),
        ({}, {"a": (int, 0)}, {}, "a", "added"),
        ({}, {"a": int}, LENIENT, "a", "newly required"),
        ({"a": (int, 0)}, {"a": int}, {}, "a", "newly required"),
        ({"a": int}, {"a": str}, {}, "a", "retyped from integer to string"),
        ({"a": int}, {"a": float}, {}, "a", "running readers"),
        ({"a": int}, {"a": int | None}, {}, "a", "running readers"),
        ({"a": str}, {"a": UUID}, {}, "a", "stored messages"),
        ({"a": datetime}, {"a": AwareDatetime}, {}, "a", "aware"),
        ({"a": int}, {"a": Annotated[int, Field(gt=0)]}, {}, "a", "exclusiveMinimum 0"),
        ({"a": Literal["x"]}, {"a": Literal["x", "y"]}, {}, "a", '"x" to "x" or "y"'),
        ({"a": list[model(b=int)] | None}, {"a": list[model(b=str)] | None}, {}, "a[].b", "retyped"),
        ({"a": model(b=int)}, {"a": model(b=int, c=(int, 0))}, {}, "a.c", "added"),
        ({"a": dict[str, int]}, {"a": dict[str, Any]}, {}, "a.*", "any value"),
        ({"a": tuple[int, int]}, {"a": tuple[int, str]}, {}, "a[]", "retyped"),
    ],
)
def test_a_breaking_change_names_the_field_and_the_fix(role, old, new, keywords, field, says):
    [found] = changes(contract(old, **keywords), contract(new, **keywords), role)
    assert found.field == field
    assert says in found.problem
    assert "version 2" in found.fix


RICH = {"a": Decimal, "b": dict[Literal["x", "y"], set[UUID]], "c": model(d=int) | model(e=str), "f": Any}


@pytest.mark.parametrize(
    ("old", "new", "keywords"),
    [
        (RICH, RICH, {}),
        ({}, {"a": (int, 0)}, LENIENT),
        ({"a": (int, 0)}, {}, LENIENT),
        ({"a": int}, {"a": (int, Field(0, description="new words"))}, {}),
        ({"a": Annotated[int, Field(gt=0)]}, {"a": Annotated[int, Field(ge=1)]}, {}),
        ({"a": Literal["x", "y"] | None}, {"a": Literal["y", "x", None]}, {}),
        ({"a": int}, {"b": (int, Field(alias="a"))}, {}),
    ],
)
def test_a_harmless_change_passes(old, new, keywords):
    assert changes(contract(old, **keywords), contract(new, **keywords)) == []


@pytest.mark.parametrize("keywords", [{}, LENIENT])
def test_a_consumer_may_drop_a_field_that_it_then_ignores_and_a_producer_may_not(keywords):
    old, new = contract({"a": int, "b": int}, **keywords), contract({"a": int}, **LENIENT)
    assert changes(old, new, consumer) == []
    assert [(found.field, found.problem) for found in changes(old, new, producer)] == [
        ("b", "removed, and running readers require it")
    ]


def test_another_systems_queue_is_not_checked_for_bindings():
    reader = Catalog(
        "audit", "ns", (), (CatalogSubscription("audit", "theirs", (contract({}),), owned=False),)
    )
    assert between([producer(contract({}, exchange="x")), reader]) == []


def test_recursive_contracts_are_compared():
    def tree(value_type):
        class Tree(Event, type="t"):
            value: value_type
            children: dict[str, "list[Tree] | Tree | None"]

        return Tree

    assert changes(tree(int), tree(int)) == []
    assert "value" in [found.field for found in changes(tree(int), tree(str))]


def test_keys_shapes_and_dropped_versions_break():
    def shaped(**keywords):
        return contract({"a": int}, envelope=Envelope(**{"source": "s", "id": "id"} | keywords))

    v1, v2 = contract({"a": int}), contract({"b": int}, version=2)
    assert "overtake" in changes(v1, contract({"a": int}, key="a"))[0].problem
    assert "count as new" in changes(shaped(), shaped(source="other"))[0].problem
    assert {found.field for found in changes(shaped(), shaped(fields={"a": "A"}))} == {"a", "A"}
    assert "no longer reads" in changes(v1, v2, consumer)[0].problem
    assert changes(v1, v2, producer) == []
    assert against_export(consumer(v1, v2), consumer(v1).documents()) == []


@pytest.mark.parametrize(
    ("written", "read", "says"),
    [
        (contract({"a": int, "b": int}), contract({"a": float}, **LENIENT), None),
        (contract({"a": (int, 0)}), contract({"a": int, "b": (int, 0)}), None),
        (contract({"a": int}), contract({}, type="other"), None),
        (
            contract({}, exchange="x", routing_key="a.b.c"),
            contract({}, exchange="x", routing_key="a.#"),
            None,
        ),
        (contract({"a": int}), contract({}), "field a: shop sends it"),
        (contract({}), contract({"a": int}), "field a: subscription audit requires it"),
        (contract({"a": float}), contract({"a": int}), "sends number, and subscription audit takes integer"),
        (contract({}, version=2), contract({}), "does not know this version"),
        (contract({}, exchange="x"), contract({}), "not bound"),
        (contract({}), contract({}, envelope=Envelope(source="s", id="id")), "wire formats"),
        (contract({}, Command, owner="audit"), contract({}, type="other"), "owner does not handle it"),
    ],
)
def test_producers_against_consumers(written, read, says):
    found = [str(found) for found in between([consumer(read), producer(written)])]
    assert len(found) == (says is not None)
    assert all(says in line for line in found)


def test_namespaces_are_separate():
    assert between([producer(contract({"a": int}), namespace="other"), consumer(contract({}))]) == []
