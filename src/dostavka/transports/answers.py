"""How an answer finds its way back to whoever sent the command, whatever transport brings it.

An answer is an ordinary event, which the sender may have no subscription for. So a command that was sent
outside a handler names its service in a header, and the owner writes a *copy* of the answer for that
service alone. The copy ends in the sender's table of answers, where any of its processes can find it.
"""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

from dostavka.contracts import bounded
from dostavka.contracts.arrival import label
from dostavka.store.answers import KeptAnswer
from dostavka.store.records import ANSWER_COPY, Outgoing

COPY_TO = "x-dostavka-copy-to"
"""On a command: the full name of the service that wants a copy of the answer."""

# On a copy: what the sender needs in order to file it and to read it.
_COMMAND_ID = "x-dostavka-answer-command"
_TYPE = "x-dostavka-answer-type"
_KEY = "x-dostavka-answer-key"

_SERVICE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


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
