"""What a processor stores comes back equal, or the event that stored it fails."""

import math
import uuid
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from dostavka.processors import Tumbling
from dostavka.processors.triggers import idempotency_key
from tests.processors.support import START, piped, reading, readings


class Lowest(BaseModel):
    price: float | None = None


class Unbounded(Lowest):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Login(BaseModel):
    token: SecretStr


class Hidden(BaseModel):
    count: int = Field(0, exclude=True)


@dataclass(eq=False)
class Counts:
    by_store: dict[int, int]


CHANGED_BY_JSON = {
    "a number as a key": (dict, {7: 1}),
    "a datetime in a dict": (dict, {"at": START}),
    "a decimal in a list": (list, [Decimal("1.5")]),
    "a set under Any": (dict[str, Any], {"seen": {1}}),
    "a tuple in a list": (list, [(1, 2)]),
    "infinity": (Lowest, Lowest(price=math.inf)),
    "not a number": (Lowest, Lowest(price=math.nan)),
    "a subclass": (Lowest, Unbounded(price=1)),
    "a secret": (Login, Login(token="hunter2")),
    "an excluded field": (Hidden, Hidden(count=3)),
}
KEPT = {
    "typed keys": (dict[int, int], {7: 1}),
    "a typed datetime": (dict[str, datetime], {"at": START}),
    "the hour that repeats": (datetime, datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))),
    "a typed set": (set[int], {1, 2}),
    "a whole number as a float": (float, 3),
    "infinity, where the model writes it": (Unbounded, Unbounded(price=math.inf)),
    "a dataclass without equality": (Counts, Counts({7: 1})),
}


def remembering(model, value, seen):
    def remember(event, ctx):
        if event.what == "set":
            ctx.state = value
        else:
            seen.append(ctx.state)

    return readings().stateful(model, remember)


SET_THEN_READ = [reading("a", 0, "set"), reading("a", 1)]


@pytest.mark.parametrize(("model", "value"), CHANGED_BY_JSON.values(), ids=CHANGED_BY_JSON)
def test_state_that_json_would_change_fails_the_event_that_set_it(model, value):
    seen = []
    (error,) = piped(remembering(model, value, seen), SET_THEN_READ, "error")
    assert "would be read back as a different value" in error
    assert "hunter2" not in error
    assert seen == [None]


@pytest.mark.parametrize(("model", "value"), KEPT.values(), ids=KEPT)
def test_state_whose_type_says_enough_comes_back_equal(model, value):
    seen = []
    piped(remembering(model, value, seen), SET_THEN_READ)
    (state,) = seen
    if model is datetime:
        assert state.timestamp() == value.timestamp()
    elif model is Counts:
        assert state.by_store == value.by_store
    else:
        assert state == value


def test_the_error_names_the_field():
    (error,) = piped(remembering(Lowest, Lowest(price=math.inf), []), SET_THEN_READ, "error")
    assert "Lowest.price" in error


def test_a_windows_value_is_checked_too():
    counts = readings().window(Tumbling(10)).aggregate(dict, lambda counts, event: {7: 1})
    (error,) = piped(counts, [reading("a", 0)], "error")
    assert "would be read back as a different value" in error


def test_a_value_on_its_way_to_a_new_key_is_checked_too():
    moved = readings().map(lambda event: Lowest(price=math.inf)).key_by(lambda _: "b", carries=[Lowest])
    (error,) = piped(moved, [reading("a", 0)], "error")
    assert "Lowest.price" in error


def test_an_idempotency_key_is_the_version_5_uuid_of_its_parts():
    """Outside services and stored timers hold these keys, so their spelling must never change."""
    namespace = uuid.UUID("0d5f4c0a-52a7-4f0e-8d1c-3a9b6e7f2c41")
    for number in range(50):
        assert idempotency_key("заказ", number) == str(uuid.uuid5(namespace, f"заказ\x1f{number}"))
