"""Reads CloudEvents 1.0, in structured, binary and batched mode."""

import base64
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from dostavka.contracts.arrival import Identity, label
from dostavka.contracts.keys import stored_key
from dostavka.contracts.message import MAX_VERSION
from dostavka.contracts.validation import parse, quoted
from dostavka.contracts.versions import Route
from dostavka.errors import ContractError, UnknownContract

CONTENT_TYPE = "application/cloudevents+json"
BATCH_CONTENT_TYPE = "application/cloudevents-batch+json"
_PREFIXES = ("ce-", "cloudevents_", "cloudevents:")
_DATA_NAME = b'"data":'
_CHARSET = re.compile(r'charset="?([\w-]{1,40})', re.IGNORECASE)


def from_headers(properties: Mapping[str, Any], headers: Mapping[str, Any]) -> dict[str, Any] | None:
    """A binary-mode event's attributes, or None if the delivery is not one."""
    content_type = properties.get("content_type")
    if str(content_type).lower().startswith("application/cloudevents"):
        return None
    event = {}
    for name, value in headers.items():
        if name[:1] in "cC":
            for prefix in _PREFIXES:
                if name.lower().startswith(prefix):
                    event[name[len(prefix) :].lower()] = value
    if "specversion" not in event:
        return None
    event.pop("data_base64", None)
    event.setdefault("datacontenttype", content_type)
    if type(number := event.get("time")) is int and 0 <= number < 2**47:
        # AMQP 0-9-1 counts in seconds, and 1.0 in milliseconds. 2**37 is the year 6325, or else 1974.
        seconds = number if number < 2**37 else number / 1000
        event["time"] = datetime.fromtimestamp(seconds, UTC).isoformat()
    return {name: headers[name] for name in ("traceparent", "tracestate") if name in headers} | event


def version_of(value: object) -> int | None:
    """CloudEvents lets any attribute travel as its canonical string, and headers often do."""
    if value is None:
        return 1
    if type(value) is str and value.isascii() and value.isdigit() and len(value) <= 10:
        value = int(value)
    return value if type(value) is int and 0 <= value <= MAX_VERSION else None


def identify(
    event: dict[str, Any], properties: Mapping[str, Any], routes: Mapping[str, Mapping[int, Route]]
) -> Identity:
    """An event's identity. If the sender states no key, it is read from the field that our contract names."""
    id, type = label(event.get("id")), label(event.get("type"))
    if id is None or type is None:
        raise ContractError(f"the CloudEvent has no {'type' if id else 'id'}; the sender must set one")
    key, space = event.get("partitionkey"), event.get("keyspace")
    if not isinstance(key, (str, int)) or key == "":
        key = None
    if (key is None or space is None) and (versions := routes.get(type)):
        exact = versions.get(version_of(event.get("schemaversion")) or 0)
        candidates: Iterable[Route] = (exact,) if exact else versions.values()
        for route in candidates:
            if route.spec.key is not None:
                key = route.key_in(_data_or_none(event)) if key is None else key
                if key is not None:
                    space = space or route.spec.key_space
                    break
    return Identity(
        label(event.get("source")) or "",
        id,
        type,
        None if key is None else stored_key(key, space if isinstance(space, str) else None),
        label(event.get("correlationid") or properties.get("correlation_id")),
    )


def check(event: dict[str, Any]) -> None:
    """Refuse an event that is not CloudEvents 1.0."""
    if (specversion := event.get("specversion")) != "1.0":
        raise UnknownContract(f'unknown CloudEvents specversion {quoted(str(specversion))}; send "1.0"')
    if not isinstance(source := event.get("source"), str) or not source:
        raise ContractError("the CloudEvent has no source; the sender must set one")


def data_of(event: dict[str, Any]) -> Any:
    """The data for a contract, which must be JSON."""
    content_type = event.get("datacontenttype")
    if content_type and content_type != "application/json" and not _is_json(content_type):
        raise ContractError(
            f"the CloudEvent's data is {quoted(_media_type(content_type))}; "
            "send application/json, or handle its type with on_any"
        )
    if event.get("data_base64") is None:
        data = event.get("data")
        return {} if data is None else data
    return parse(_base64_data(event), "data_base64")


def data_text(event: dict[str, Any], body: bytes) -> bytes | None:
    """The part of a structured event's body that is its data, if that comes last, as it nearly always does.

    It is only a guess, and cheap because it parses nothing. But it cannot be wrong and also be valid JSON: one
    value that reaches from the name "data" to the closing brace is the event's own last member.
    """
    if next(reversed(event)) != "data" or event["data"] is None or "data_base64" in event:
        return None
    at = body.find(_DATA_NAME)
    if at < 0 or body[at - 1] not in b", \t\n":  # after a backslash, the quote would be within another name
        return None
    return body[at + len(_DATA_NAME) : body.rindex(b"}")]


def any_data_of(event: dict[str, Any]) -> Any:
    """A structured event's data, of whatever media type."""
    if event.get("data_base64") is None:
        return event.get("data")
    raw, content_type = _base64_data(event), event.get("datacontenttype")
    return from_bytes(raw, content_type) if content_type else raw


def from_bytes(raw: bytes, content_type: object) -> Any:
    """Data as its media type describes it: a JSON value, text, or the bytes themselves."""
    if not raw:
        return None
    if not content_type:
        with suppress(ContractError):
            return parse(raw)
        return raw
    if _is_json(content_type):
        return parse(raw, "the CloudEvent's data")
    media_type = _media_type(content_type)
    if media_type.startswith("text/") or media_type.endswith(("/xml", "+xml")):
        charset = _CHARSET.search(str(content_type))
        with suppress(LookupError, ValueError):  # the handler gets the bytes, and so loses nothing
            return raw.decode(charset[1] if charset else "utf-8")
    return raw


def events_in(document: Any, content_type: object) -> list[Any] | None:
    """The members of a batch, or None if this is no batch. A file has no content type to say so."""
    if not isinstance(document, list):
        return None
    if _media_type(content_type) == BATCH_CONTENT_TYPE:
        return document
    all_events = all(isinstance(member, dict) and "specversion" in member for member in document)
    # A bare `[]` is more likely a mistake than an empty batch, and is kept as a dead letter.
    return document if document and all_events else None


def _media_type(content_type: object) -> str:
    return str(content_type).partition(";")[0].strip().lower()


def _is_json(content_type: object) -> bool:
    return _media_type(content_type).endswith(("/json", "+json"))


def _base64_data(event: dict[str, Any]) -> bytes:
    if event.get("data") is not None:
        raise ContractError("the CloudEvent has both data and data_base64; send one")
    try:
        return base64.b64decode(event["data_base64"], validate=True)
    except (ValueError, TypeError):
        raise ContractError("the CloudEvent's data_base64 is not base64") from None


def _data_or_none(event: dict[str, Any]) -> Any:
    try:
        return event.get("data") or data_of(event)
    except ContractError:
        return None
