"""A message that a test sends in place of another service."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from dostavka.contracts import Message, encode, spec_of
from dostavka.errors import ConfigurationError
from dostavka.store.records import Outgoing, route_to
from dostavka.testing.exchange import Exchange, Properties, declared, properties_of
from dostavka.testing.stepping import Inbox


def deliver(
    exchange: Exchange,
    message: Message | bytes,
    to: object,
    id: str | None,
    source: str,
    given: Mapping[str, Any],
) -> str:
    """Carry out `Harness.deliver`. `given` holds the AMQP properties that the test has set."""
    if not isinstance(message, Message | bytes):
        raise ConfigurationError(f"deliver takes an event, a command or bytes, not {type(message).__name__}")
    names = ", ".join(one.subscription.name for one in exchange.inboxes) or "none"
    places = [one for one in exchange.inboxes if to in (None, one.service, one.subscription.name)]
    if not places:
        raise ConfigurationError(f"to={to!r} names no subscription of the harness; it has {names}")
    content = message if isinstance(message, bytes) else _outgoing(message, source, id)

    def properties_at(place: Inbox) -> Properties:
        namespace = place.subscription.namespace
        own: Properties = {"exchange": declared(namespace)} | ({"message_id": id} if id else {})
        if isinstance(content, Outgoing):
            own = properties_of(content, namespace)
        headers = {**own.get("headers", {}), **given.get("headers", {})}
        return {**own, **given} | ({"headers": headers} if headers else {})

    if (key := properties_at(places[0]).get("routing_key")) is not None:
        places = [one for one in places if one in exchange.route(properties_at(one))]
        if not places:
            raise ConfigurationError(
                f"no subscription of {'the harness' if to is None else repr(to)} takes {key!r};"
                " give the harness the service that handles it, and import its handlers first"
            )
    elif len(places) > 1:
        raise ConfigurationError(
            f"bytes do not show where they go; give to= one of {names}, or a routing_key in properties="
        )
    body = content if isinstance(content, bytes) else content.body
    ids = [exchange.put(one, body, properties_at(one)) for one in places]
    return ids[0]


def _outgoing(message: Message, source: str, id: str | None) -> Outgoing:
    one = encode(
        message, source=source, id=id, max_size=1 << 30
    )  # the receiver's limit is the one under test
    spec, headers = spec_of(type(message)), to_json(one.headers).decode() if one.headers else None
    row = 0, one.key, None, 0, len(one.body), one.body, one.id, one.source, one.type
    return Outgoing(*row, route_to(spec.exchange, spec.routing_key), one.content_type, None, headers)
