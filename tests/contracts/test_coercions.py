"""Digits are no time and true is no 1, wherever the field stands."""

from datetime import UTC, date, datetime
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, Field, create_model, model_validator

from dostavka.contracts import Event, Reader
from dostavka.errors import ContractError
from tests.contracts.samples import cloudevent

UNCHANGED = BeforeValidator(lambda value: value)
SECONDS = BeforeValidator(lambda value: datetime.fromtimestamp(int(value), UTC))
NINE = datetime(2026, 10, 12, 9, tzinfo=UTC)


class Timed(BaseModel):
    kind: Literal["timed"]
    value: datetime


class Named(BaseModel):
    kind: Literal["named"]
    value: str


class Renamed(BaseModel):
    at: datetime

    @model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        data["at"] = data.pop("when")
        return data


TAGGED = Annotated[Timed | Named, Field(discriminator="kind")]


def read(annotation, value):
    contract = create_model("C", __base__=Event, __cls_kwargs__={"type": "order.paid"}, a=annotation)
    return Reader([contract]).decode(cloudevent(data={"a": value}), {}).message.a


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime | int, "20261012"),
        (list[datetime | int], ["2026-10-12T09:00:00Z", 5, "20261012"]),
        (tuple[str, datetime], ["a", "20261012"]),
        (tuple[bool, Literal[1]], [True, True]),
        (Literal[1] | str, True),
        (TAGGED, {"kind": "timed", "value": "20261012"}),
        (Annotated[datetime, UNCHANGED], "20261012"),
        (Annotated[date, UNCHANGED], "86400"),
        (Annotated[Literal[1], UNCHANGED], True),
        (Renamed, {"when": "20261012"}),
    ],
)
def test_a_coercion_is_refused_by_its_field(annotation, value):
    with pytest.raises(ContractError, match=r"invalid: a\b"):
        read(annotation, value)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (list[datetime | int], ["2026-10-12T09:00:00Z", 5], [NINE, 5]),
        (str | datetime, "20261012", "20261012"),
        (bool | Literal[1], True, True),
        (tuple[str, datetime], ["20261012", "2026-10-12T09:00:00Z"], ("20261012", NINE)),
        (TAGGED, {"kind": "named", "value": "20261012"}, Named(kind="named", value="20261012")),
        (Annotated[datetime, SECONDS], "1791795600", NINE),
        (Annotated[Literal[1], BeforeValidator(lambda value: int(value))], True, 1),
    ],
)
def test_a_value_that_is_meant_is_read(annotation, value, expected):
    assert read(annotation, value) == expected
