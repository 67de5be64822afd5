"""Keeps outbox rows that plain SQL wrote wrongly away from the transports and the indexes."""

from dostavka.contracts import bounded
from dostavka.relay.rounds import Round
from dostavka.store.records import Outgoing, split_route
from dostavka.transports.port import Fate, Outcome


def screen(messages: list[Outgoing], this_round: Round) -> list[Outgoing]:
    """Return the messages that can be sent now. A malformed one fails, and its key's later ones wait."""
    sound = []
    stopped_keys = set()
    for message in messages:
        if message.key in stopped_keys:
            continue
        fault = _fault(message)
        if fault is None:
            sound.append(message)
            continue
        this_round.malformed.append(message)
        refusal = Outcome(Fate.REFUSED, f"{fault}; mend the row and replay it, or discard it")
        this_round.failed.append((message, refusal))
        # A hold must be able to index these, and an operator to read them.
        message.id = _legible(message.id)
        message.type = _legible(message.type)
        if message.key is not None:
            stopped_keys.add(message.key)
            message.key = _legible(message.key)
    return sound


def _legible(value: object) -> str:
    return bounded(value if type(value) is str else repr(value))


def _is_name(value: object) -> bool:
    return value is None or (type(value) is str and value != "" and bounded(value) is value)


def _is_route(value: object) -> bool:
    if type(value) is not str or value == "":
        return False
    exchange, routing_key = split_route(value)
    return _is_name(exchange or None) and _is_name(routing_key or None)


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
    if message.route != message.type and not _is_route(message.route):
        return "its route must be a routing key of 1 to 255 bytes"
    if message.headers_json:
        try:
            headers = message.headers
        except (ValueError, TypeError):
            headers = None
        if type(headers) is not dict or not all(type(value) is str for value in headers.values()):
            return "its headers must be a JSON object of strings"
    return None
