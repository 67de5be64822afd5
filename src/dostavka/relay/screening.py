"""Keeps outbox rows that plain SQL wrote wrongly away from the transports and the indexes."""

from dostavka.contracts import bounded
from dostavka.store.records import Outgoing, split_route


def screen(messages: list[Outgoing]) -> tuple[list[Outgoing], list[tuple[Outgoing, str]]]:
    """Those that can be sent now, and the wrong ones with their faults. The rest wait behind a wrong one."""
    sound, wrong, stopped = [], [], set()
    for message in messages:
        if message.key in stopped:
            continue
        if (fault := _fault(message)) is None:
            sound.append(message)
            continue
        wrong.append((message, f"{fault}; mend the row and replay it, or discard it"))
        # A hold must be able to index these, and an operator to read them.
        message.id, message.type = _legible(message.id), _legible(message.type)
        if message.key is not None:
            stopped.add(message.key)
            message.key = _legible(message.key)
    return sound, wrong


def _legible(value: object) -> str:
    return bounded(value if type(value) is str else repr(value))


def _is_name(value: object) -> bool:
    return value is None or (type(value) is str and value != "" and bounded(value) is value)


def _fault(message: Outgoing) -> str | None:
    for column, value in (
        ("id", message.id),
        ("type", message.type),
        ("message_key", message.key),
        ("source", message.source),
        ("content_type", message.content_type),
        ("correlation_id", message.correlation_id or None),
    ):
        if not _is_name(value):
            return f"its {column} must be text of 1 to 255 bytes"
    if (route := message.route) != message.type and not (
        route and type(route) is str and all(_is_name(part or None) for part in split_route(route))
    ):
        return "its route must be a routing key of 1 to 255 bytes"
    if message.headers_json:
        try:
            headers = message.headers
        except (ValueError, TypeError):
            headers = None
        if type(headers) is not dict or not all(type(value) is str for value in headers.values()):
            return "its headers must be a JSON object of strings"
    return None
