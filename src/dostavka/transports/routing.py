"""RabbitMQ's rules for routing, for all that must know where a message goes without asking a broker.

The database transport and the test harness deliver by them. `fill`, `trace` and `settled` predict by them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from dostavka.contracts.routing import binds
from dostavka.store.records import Outgoing, split_route


class Address(NamedTuple):
    """Where a message is published."""

    exchange: str
    routing_key: str

    @classmethod
    def of(cls, route: str, namespace: str) -> Self:
        """The address of an outbox row. A route that names no exchange means that of the sender's namespace."""
        exchange, routing_key = split_route(route)
        return cls(namespace if exchange is None else exchange, routing_key)

    @property
    def named_queue(self) -> str | None:
        """The default exchange, whose name is empty, delivers to the queue that the routing key names."""
        return self.routing_key if self.exchange == "" else None

    def matches(self, binding: str) -> bool:
        """Whether a binding takes the message, by a topic exchange's rule."""
        exchange, binding_key = split_route(binding)
        return exchange == self.exchange and binds(binding_key, self.routing_key)

    def matches_any(self, bindings: Iterable[str]) -> bool:
        return any(map(self.matches, bindings))

    def reaches(self, queue: str, bindings: Iterable[str]) -> bool:
        """Whether a queue gets the message, by its name or by one of its bindings."""
        return self.named_queue == queue or self.matches_any(bindings)


def properties_of(message: Outgoing, address: Address) -> dict[str, Any]:
    """What a broker would deliver with the message, as far as a handler needs it."""
    properties: dict[str, Any] = {
        "exchange": address.exchange,
        "routing_key": address.routing_key,
        "content_type": message.content_type,
        "message_id": message.id,
        "type": message.type,
    }
    if headers := message.headers:
        properties["headers"] = headers
    return properties
