"""How an answer finds its way back to whoever sent the command, whatever transport brings it.

An answer is an ordinary event, which the sender may have no subscription for. So a command that was sent
outside a handler names its service in a header, and the owner writes a *copy* of the answer for that
service alone. The copy ends in the sender's table of answers, where any of its processes can find it.

A processor subscribes to its answers, but needs each under the key that sent the command. So its command has
a *return key* in a header, the owner repeats that in the answer, and the processor's inbox files it by that.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from dostavka.contracts import bounded
from dostavka.contracts.arrival import label
from dostavka.store.answers import KeptAnswer
from dostavka.store.records import ANSWER_COPY, Outgoing

COPY_TO = "x-dostavka-copy-to"
"""On a command: the full name of the service that wants a copy of the answer."""
RETURN_KEY = "x-dostavka-return-key"
"""On a processor's command: a `ReturnKey`."""
RETURNED_KEY = "x-dostavka-returned-key"
"""On the answer to such a command: the same text."""
MAX_RETURN_KEY = 2000
"""A stored key of 255 bytes is shorter than this even if JSON escapes them all."""

# On a copy: what the sender needs in order to file it and to read it.
_COMMAND_ID = "x-dostavka-answer-command"
_TYPE = "x-dostavka-answer-type"
_KEY = "x-dostavka-answer-key"

_SERVICE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class ReturnKey(NamedTuple):
    """The place in a processor from which a command was sent."""

    subscription: str
    """Its `lasting_name`."""
    stage: int
    key: str

    @property
    def text(self) -> str:
        return json.dumps(self, ensure_ascii=False, separators=(",", ":"))

    @staticmethod
    def in_answer(headers: Mapping[str, Any] | None, subscription: str | None = None) -> "ReturnKey | None":
        """The one that a message's headers repeat, if any, and if it is this subscription's."""
        text = headers.get(RETURNED_KEY) if headers else None
        if not isinstance(text, str) or len(text) > MAX_RETURN_KEY:
            return None
        try:
            parts = from_json(text)
        except ValueError:
            return None
        match parts:
            case [str(name), int(stage), str(key)] if key and stage >= 0 and subscription in (None, name):
                return ReturnKey(name, stage, bounded(key))
        return None

    def inbox_key(self, own_key: str | None) -> str | None:
        """The key to file the answer by. Later stages are reached through the processor's own `key_by`."""
        return self.key if self.stage == 0 else own_key


def routing_key(sender: str) -> str:
    """It has the form of a command's, which no `on_any` pattern may bind."""
    return f"to.{sender}.{ANSWER_COPY}"


def queue_name(sender_full_name: str) -> str:
    """The queue in which the copies wait for the sender."""
    return f"{sender_full_name}.dostavka-answers"


def signal(sender_full_name: str) -> str:
    """The topic of the wake-up that a service's waiters get when answers have been kept."""
    return f"{sender_full_name} answers"


def wanted_by(command_headers: Mapping[str, Any], namespace: str) -> str | None:
    """The service of this namespace that has asked for a copy of a command's answer, if any."""
    full_name = command_headers.get(COPY_TO)
    if not isinstance(full_name, str) or not full_name.startswith(f"{namespace}."):
        return None
    name = full_name.removeprefix(f"{namespace}.")
    return name if _SERVICE_NAME.fullmatch(name) else None


def copy_headers(answer_row: Mapping[str, Any], command_id: str, command_key: str | None) -> str:
    """The `headers` column of the copy of an answer's outbox row."""
    headers = from_json(answer_row["headers"] or "{}")
    headers |= {_COMMAND_ID: command_id, _TYPE: answer_row["type"]}
    # A refusal has no key of its own, and `forget` must still find it.
    if key := answer_row["message_key"] or command_key:
        headers[_KEY] = key
    return to_json(headers).decode()


def to_keep(sender_full_name: str, body: bytes, properties: Mapping[str, Any]) -> KeptAnswer | None:
    """What to keep of a delivery from a queue of answers. None if it is no copy of an answer."""
    headers = properties.get("headers") or {}
    command_id, type = label(headers.get(_COMMAND_ID)), label(headers.get(_TYPE))
    if command_id is None or type is None:
        return None
    stored = to_json({"content_type": properties.get("content_type"), "headers": headers})
    return KeptAnswer(sender_full_name, command_id, type, label(headers.get(_KEY)), body, stored)


def to_keep_of_row(copy: Outgoing, namespace: str) -> KeptAnswer | None:
    """As `to_keep`, for a transport that takes the copy straight from the owner's outbox."""
    sender = copy.route.removeprefix("to.").removesuffix(f".{ANSWER_COPY}")
    properties = {"content_type": copy.content_type, "headers": copy.headers}
    return to_keep(bounded(f"{namespace}.{sender}"), copy.body, properties)
