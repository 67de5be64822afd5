"""What a reader makes of a delivery."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from dostavka.contracts.envelope import HEADER, Envelope
from dostavka.contracts.keys import bounded
from dostavka.contracts.message import Message

ATTRIBUTES = frozenset(
    {"specversion", "id", "source", "type", "time", "datacontenttype", "data", "data_base64"}
    | {"partitionkey", "keyspace", "schemaversion", "correlationid", "causationid", "replyto"}
)
ANYONE = "*"
"""In place of a sender, in the answer to a command whose id all senders share."""


@dataclass(slots=True)
class Identity:
    """Enough to store a message once and in its key's order. `key` is the stored key."""

    source: str
    id: str
    type: str
    key: str | None
    correlation_id: str | None


@dataclass(slots=True)
class Decoded:
    """A message at its handler's version. `type` and `version` are as they were sent."""

    message: Message
    id: str
    source: str
    type: str
    version: int
    key: str | None
    time: datetime | None
    correlation_id: str | None
    causation_id: str | None
    _attributes: Mapping[str, Any]
    envelope: Envelope | None = None

    @property
    def reply_to(self) -> str | None:
        """In an answer, the source of the command."""
        return label(self._attributes.get("replyto" if self.envelope is None else HEADER + "reply-to"))

    @property
    def extensions(self) -> Mapping[str, Any]:
        """The other CloudEvents attributes, or for an Envelope the other AMQP headers."""
        return {
            name: value
            for name, value in self._attributes.items()
            if name not in ATTRIBUTES and value is not None and not name.startswith(HEADER)
        }


def label(value: object) -> str | None:
    """An id, source or type as it is stored; None unless it is text or an integer."""
    if type(value) is str:
        return bounded(value) or None
    return bounded(str(value)) if type(value) is int else None
