"""Celery's task protocol 2, with its default JSON serializer."""

import base64
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from dostavka.contracts import Envelope, Parts
from dostavka.contracts.times import parse_time
from dostavka.errors import ContractError

Properties = Mapping[str, Any]

_WORKFLOW = ("callbacks", "errbacks", "chain", "chord")
# A datetime is a date too, so it comes first.
_TAGS = ((datetime, "datetime"), (date, "date"), (time, "time"), (Decimal, "decimal"))


def celery(source: str = "celery") -> Envelope:
    """Celery tasks. A contract's type is the task's name, and its fields are the task's parameters, in order.

    Args:
        source: A name for the Celery application.
    """
    return Envelope(source=source, id=_id, type=_name, data=_arguments, headers=_headers, body=_body)


def _id(body: Any, properties: Properties) -> Any:
    return properties["headers"].get("id")


def _name(body: Any, properties: Properties) -> Any:
    return properties["headers"].get("task")


def _arguments(body: Any, properties: Properties) -> dict[int | str, Any]:
    if not isinstance(body, list) or len(body) != 3:
        raise ContractError("the body is no Celery task of protocol 2; set task_protocol = 2 in the sender")
    positional, named, workflow = body
    _check_runnable(workflow or {}, properties["headers"])
    return {**dict(enumerate(_untagged(positional))), **_untagged(named)}


def _check_runnable(workflow: Mapping[str, Any], headers: Properties) -> None:
    """Running such a task here would silently do something else than its sender asked for."""
    for name in _WORKFLOW:
        if workflow.get(name):
            raise ContractError(
                f"the task is sent with {name}, which only Celery can run; leave it to Celery"
            )
    now = datetime.now(UTC)
    if headers.get("eta") and parse_time(headers["eta"], "the task's eta") > now:
        raise ContractError("the task's eta has not come; replay it then, and send it with delay= in future")
    if headers.get("expires") and parse_time(headers["expires"], "the task's expires") < now:
        raise ContractError("the task has expired; discard it")


def _headers(parts: Parts) -> dict[str, str]:
    return {"lang": "py", "task": parts.type, "id": parts.id, "root_id": parts.id}


def _body(parts: Parts) -> list[Any]:
    values = parts.message.model_dump(by_alias=True, round_trip=True, warnings=False)
    return [[], _tagged(parts.data, values), dict.fromkeys(_WORKFLOW)]


def _tagged(plain: Any, value: Any) -> Any:
    """Celery marks the values that JSON has no type for, so that the task gets a UUID or a datetime back."""
    if isinstance(plain, dict) and isinstance(value, dict):
        return {name: _tagged(member, value.get(name)) for name, member in plain.items()}
    if isinstance(plain, list) and isinstance(value, list | tuple) and len(plain) == len(value):
        return list(map(_tagged, plain, value))
    if isinstance(value, UUID):
        return {"__type__": "uuid", "__value__": {"hex": value.hex}}
    if isinstance(value, bytes):
        return {"__type__": "base64", "__value__": base64.b64encode(value).decode()}
    for kind, tag in _TAGS:
        if isinstance(value, kind):
            text = value.isoformat() if isinstance(value, date | time) else str(value)
            return {"__type__": tag, "__value__": text}
    return plain


def _untagged(node: Any) -> Any:
    """The same values, spelt as a contract reads them."""
    if isinstance(node, list):
        return [_untagged(member) for member in node]
    if not isinstance(node, dict):
        return node
    if node.keys() != {"__type__", "__value__"}:
        return {name: _untagged(member) for name, member in node.items()}
    tag, value = node["__type__"], node["__value__"]
    if tag == "uuid":
        return str(UUID(value["hex"]))
    if tag == "bytes":  # those that happen to be UTF-8
        return base64.b64encode(value.encode()).decode()
    return value
