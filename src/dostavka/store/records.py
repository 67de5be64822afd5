"""The rows that travel between the store and the engine."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from pydantic_core import from_json

SEPARATOR = "\x1f"


class State(IntEnum):
    """Where a row of the outbox or the inbox stands. The numbers are stored."""

    READY = 0
    WAITING = 1  # for its next attempt
    DEAD = 2
    PARKED = 3  # behind an earlier message of its key
    UNROUTED = 4  # outbox only


def route_to(exchange: str | None, routing_key: str) -> str:
    """One string for a destination. `None` is the namespace's exchange, "" the broker's default one."""
    return routing_key if exchange is None else f"{exchange}{SEPARATOR}{routing_key}"


def split_route(route: str) -> tuple[str | None, str]:
    exchange, separator, routing_key = route.rpartition(SEPARATOR)
    return (exchange if separator else None), routing_key


@dataclass(slots=True)
class Outgoing:
    """An outbox row on its way out."""

    seq: int
    key: str | None
    gate: int
    blocked: int
    attempts: int
    size: int
    body: bytes
    id: str
    source: str
    type: str
    route: str
    content_type: str
    correlation_id: str | None
    headers_json: str | None

    @property
    def headers(self) -> dict[str, Any] | None:
        """AMQP headers; the values are strings."""
        return from_json(self.headers_json) if self.headers_json else None
