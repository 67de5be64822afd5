"""The declaration of another system's JSON shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from dostavka.contracts.keys import bounded
from dostavka.errors import ContractError

HEADER = "x-dostavka-"
"""Starts the names of the headers that our own writer sends beside any shape."""
# Those that a reader looks for in every message.
ID_HEADER = HEADER + "id"
KEY_HEADER = HEADER + "key"
VERSION_HEADER = HEADER + "version"
CORRELATION_HEADER = HEADER + "correlation-id"
CAUSATION_HEADER = HEADER + "causation-id"

Finder = Callable[[Any, Mapping[str, Any]], Any]
"""Finds one part of a message, given its parsed JSON body and its AMQP properties."""


class IdFrom(Enum):
    """The places outside the body where a message's id can be."""

    MESSAGE_ID = "the AMQP message_id"


@dataclass(frozen=True, slots=True)
class Parts:
    """A message that is being written, as an envelope's `headers` and `body` functions see it.

    Attributes:
        id: Its id.
        type: Its contract's type.
        version: Its contract's version.
        time: Now, in UTC.
        data: Its fields as JSON values, under their aliases.
        message: The event or command itself.
    """

    id: str
    type: str
    version: int
    time: datetime
    data: dict[str, Any]
    message: BaseModel


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """Where another system keeps each part of a message. `dostavka.envelopes` has ready-made ones.

    A place is a dotted path in the JSON body, such as "payload.title". A function is called as
    `function(body, properties)`, with the parsed body and the AMQP properties, which always have `headers`.

    Example:
        ```python
        ERP = Envelope(source="erp", id="meta.id", type="meta.kind", data="payload")

        class StockChanged(Event, type="stock.changed", envelope=ERP): ...
        ```

    Attributes:
        source: A constant that names the other system. With the id, it identifies a message.
        id: A place, `Envelope.MESSAGE_ID`, or a function.
        type: A place or a function. Of a list of types, the first that the subscription handles counts.
        version: Its place, if the shape has one.
        time: A place, where it is required, or a function, which may return None.
        time_unit: "s" or "ms", if the time is a number since 1970.
        fields: The places of contract fields. One placed at `id` or `time` exposes that value, and supplies it.
        data: The place of the object that holds all other fields; by default the top level. Or a function
            that returns the fields, by their JSON names or by their positions in the contract.
        skip: A function that is true for deliveries that are no messages, such as heartbeats. They are counted
            and dropped. It gets None for an empty body.
        id_format: "uuid" refuses any other id.
        utc: How UTC is spelt in the times that are written.
        content_type: The AMQP content type that is written.
        headers: The AMQP headers that are written: a mapping of text, or a function of `Parts` that gives one.
        body: A function of `Parts` that gives the JSON body. Without it, an envelope whose `data` is a
            function can only be read.
        amqp: False for messages that come only as webhooks. No queue is then bound to their types.
    """

    MESSAGE_ID: ClassVar[IdFrom] = IdFrom.MESSAGE_ID

    source: str
    id: str | IdFrom | Finder
    type: str | Finder | None = None
    version: str | None = None
    time: str | Finder | None = None
    time_unit: Literal["s", "ms"] | None = None
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)
    data: str | Finder | None = None
    skip: Finder | None = None
    id_format: Literal["text", "uuid"] = "text"
    utc: Literal["Z", "+00:00"] = "Z"
    content_type: str = "application/json"
    headers: Mapping[str, str] | Callable[[Parts], Mapping[str, str]] = field(
        default_factory=dict, hash=False
    )
    body: Callable[[Parts], Any] | None = None
    amqp: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", dict(self.fields))
        if not callable(self.headers):
            object.__setattr__(self, "headers", checked_headers(self.headers))
        self._check_options()
        self._check_places()

    def _check_options(self) -> None:
        if not _is_name(self.source):
            raise ContractError("Envelope(source=...) must name the other system in 1 to 255 bytes")
        if not (isinstance(self.id, str | IdFrom) or callable(self.id)):
            raise ContractError("Envelope(id=...) must be a place, Envelope.MESSAGE_ID or a function")
        if self.id_format not in ("text", "uuid"):
            raise ContractError('Envelope(id_format=...) must be "text" or "uuid"')
        if self.utc not in ("Z", "+00:00"):
            raise ContractError('Envelope(utc=...) must be "Z" or "+00:00"')
        if self.time_unit not in (None, "s", "ms"):
            raise ContractError('Envelope(time_unit=...) must be "s" or "ms"')
        if self.time_unit is not None and self.time is None:
            raise ContractError("Envelope(time_unit=...) needs time=, the place of the number")
        if not _is_name(self.content_type):
            raise ContractError("Envelope(content_type=...) must be a media type, such as application/json")
        for name in ("skip", "body"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ContractError(f"Envelope({name}=...) must be a function")
        if self.body is not None and not callable(self.data):
            raise ContractError("Envelope(body=...) needs a data= function, which reads that body back")
        if self.fields and callable(self.data):
            raise ContractError("Envelope: a data= function finds every field, so leave fields= out")

    def _check_places(self) -> None:
        optional = [one for one in (self.type, self.time, self.data) if one is not None and not callable(one)]
        for place in [*self.attributes.values(), *self.fields.values(), *optional]:
            if not isinstance(place, str) or not all(place.split(".")):
                raise ContractError(f'Envelope: {place!r} is not a place; write a path such as "payload.id"')
        if len(set(self.attributes.values())) < len(self.attributes):
            raise ContractError("Envelope: id, type, version and time each need a place of their own")

    @property
    def attributes(self) -> dict[str, str]:
        """The places of those of version, id, time and type that have one in the body."""
        places = {
            "version": self.version,
            "id": self.id if isinstance(self.id, str) else None,
            "time": None if callable(self.time) else self.time,
            "type": None if callable(self.type) else self.type,
        }
        return {name: place for name, place in places.items() if place is not None}


def checked_headers(headers: object) -> dict[str, str]:
    """An envelope's own headers, if AMQP can carry them as they are."""
    if not isinstance(headers, Mapping):
        raise ContractError("Envelope(headers=...) must be a mapping, or a function that returns one")
    for name, value in headers.items():
        if not _is_name(name) or not isinstance(value, str):
            raise ContractError(f"the envelope's header {name!r} must be text, named in 1 to 255 bytes")
        # RabbitMQ reads CC and BCC as more routing keys.
        if name in ("CC", "BCC") or name.startswith(HEADER):
            raise ContractError(f"the header {name} is reserved; give the envelope's header another name")
    return dict(headers)


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text != "" and bounded(text) == text
