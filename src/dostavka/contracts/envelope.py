"""The declaration of another system's JSON shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, Literal

from dostavka.contracts.keys import bounded
from dostavka.errors import ContractError


class IdFrom(Enum):
    MESSAGE_ID = "the AMQP message_id"


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """Where another system's JSON keeps each part of a message. A place is a dotted path: "payload.title".

    source: the constant source that, with the id, identifies a message of this shape.
    id: a place, `Envelope.MESSAGE_ID`, or a function of the JSON object and the AMQP properties.
    type, version, time: their places, if the shape has them.
    fields: the places of contract fields. One placed at `id` or `time` exposes that value, and supplies it.
    data: the object that holds all other fields; by default the top level.
    id_format: "uuid" refuses any other id.
    utc: how UTC is spelt in the times that are written.
    """

    MESSAGE_ID: ClassVar[IdFrom] = IdFrom.MESSAGE_ID

    source: str
    id: str | IdFrom | Callable[[dict[str, Any], Mapping[str, Any]], object]
    type: str | None = None
    version: str | None = None
    time: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)
    data: str | None = None
    id_format: Literal["text", "uuid"] = "text"
    utc: Literal["Z", "+00:00"] = "Z"

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", dict(self.fields))
        if not isinstance(self.source, str) or not self.source or bounded(self.source) != self.source:
            raise ContractError("Envelope(source=...) must name the other system in 1 to 255 bytes")
        if not (isinstance(self.id, str | IdFrom) or callable(self.id)):
            raise ContractError("Envelope(id=...) must be a place, Envelope.MESSAGE_ID or a function")
        if self.id_format not in ("text", "uuid"):
            raise ContractError('Envelope(id_format=...) must be "text" or "uuid"')
        if self.utc not in ("Z", "+00:00"):
            raise ContractError('Envelope(utc=...) must be "Z" or "+00:00"')
        places = [*self.attributes.values(), *self.fields.values()]
        for place in places if self.data is None else [*places, self.data]:
            if not isinstance(place, str) or not all(place.split(".")):
                raise ContractError(f'Envelope: {place!r} is not a place; write a path such as "payload.id"')
        if len(set(self.attributes.values())) < len(self.attributes):
            raise ContractError("Envelope: id, type, version and time each need a place of their own")

    @property
    def attributes(self) -> dict[str, str]:
        """The places of those of version, id, time and type that the body carries."""
        places = {
            "version": self.version,
            "id": self.id if isinstance(self.id, str) else None,
            "time": self.time,
            "type": self.type,
        }
        return {name: place for name, place in places.items() if place is not None}
