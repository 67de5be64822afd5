"""An application's own headers: which ones may be written, and how received ones are shown."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from dostavka.contracts.envelope import HEADER
from dostavka.errors import ContractError, MessageTooLarge

MAX_BYTES = 8192
"""Of all a message's names and values. RabbitMQ takes a message's properties only in one frame."""
MAX_COUNT = 64

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_RESERVED = (
    # CC and BCC are more routing keys. RabbitMQ and its plugins keep adding x- names: x-death, x-delay and so on.
    (re.compile(r"b?cc|timestamp_in_ms|x-.*", re.IGNORECASE), "RabbitMQ interprets"),
    (re.compile(r"ce-.*|cloudevents_.*", re.IGNORECASE), "readers take for a CloudEvents attribute"),
    (re.compile(r"compression"), "readers take for the body's compression"),
)


def check_header_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ContractError(
            f"a header's name must be up to 128 letters, digits, dots, dashes and underscores; got {name!r:.200}"
        )
    for pattern, reason in _RESERVED:
        if pattern.fullmatch(name):
            raise ContractError(f"{name} is a header that {reason}; choose another name, such as app-{name}")


def checked_own_headers(headers: object) -> dict[str, str]:
    """A copy of the headers, if every transport can carry them as they are. No error quotes a value."""
    if not isinstance(headers, Mapping):
        raise ContractError(
            f'headers= takes a mapping such as {{"tenant": "acme"}}, not {type(headers).__name__}'
        )
    if len(headers) > MAX_COUNT:
        raise MessageTooLarge(
            f"a message has {len(headers)} headers, and the limit is {MAX_COUNT}; use its fields"
        )
    size = 0
    for name, value in headers.items():
        check_header_name(name)
        if not isinstance(value, str):
            raise ContractError(f"the header {name} must be text, not {type(value).__name__}; use str()")
        try:
            size += len(name) + len(value.encode())
        except UnicodeEncodeError:
            raise ContractError(
                f"the header {name} holds a lone surrogate, which UTF-8 cannot carry"
            ) from None
    if size > MAX_BYTES:
        raise MessageTooLarge(
            f"a message's headers take {size} bytes, and the limit is {MAX_BYTES}; use its fields"
        )
    return dict(headers)


def received_headers(properties: Mapping[str, Any]) -> dict[str, str]:
    """All but the library's own. Another system's numbers, lists and tables become their JSON."""
    return {
        name: value if isinstance(value, str) else to_json(value).decode()
        for name, value in (properties.get("headers") or {}).items()
        if value is not None and not name.startswith(HEADER)
    }
