"""Reads messages in an Envelope's shape."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from dostavka.contracts.arrival import HEADER, Identity, label
from dostavka.contracts.cloudevents import version_of
from dostavka.contracts.envelope import Envelope
from dostavka.contracts.keys import key_text, stored_key
from dostavka.contracts.layout import path_of, pick
from dostavka.contracts.routing import binds
from dostavka.contracts.times import parse_time
from dostavka.contracts.validation import describe, unknown_fields
from dostavka.contracts.versions import Route
from dostavka.errors import ContractError

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


def from_headers(properties: Mapping[str, Any], headers: Mapping[str, Any]) -> Identity | None:
    """The identity that our own writer sends beside any shape, for readers that do not know the shape."""
    source, id, type, key = (label(headers.get(HEADER + name)) for name in ("source", "id", "type", "key"))
    if source is None or id is None or type is None:
        return None
    return Identity(source, id, type, key, _correlation(properties, headers))


def id_of(envelope: Envelope, document: dict[str, Any], properties: Mapping[str, Any]) -> str | None:
    value: object
    if isinstance(envelope.id, str):
        value = pick(document, path_of(envelope.id))
    elif callable(envelope.id):
        try:
            value = envelope.id(document, properties)
            value = None if value is None else key_text(value)
        except Exception as error:
            raise ContractError(f"the envelope's id function raised {describe(error, document)}") from None
    else:
        value = properties.get("message_id")
    id = label(value)
    return id.lower() if id and envelope.id_format == "uuid" and _UUID.fullmatch(id) else id


def check_id(envelope: Envelope, id: str) -> None:
    if envelope.id_format == "uuid" and not _UUID.fullmatch(id):
        raise ContractError(f"{envelope.attributes.get('id', 'the id')} must be a UUID")


def _correlation(properties: Mapping[str, Any], headers: Mapping[str, Any]) -> str | None:
    return label(headers.get(HEADER + "correlation-id") or properties.get("correlation_id"))


class Shape:
    """One envelope, and the contracts that a reader knows in it."""

    def __init__(self, envelope: Envelope, routes: Sequence[Route]) -> None:
        self.envelope = envelope
        self._paths = {name: path_of(place) for name, place in envelope.attributes.items()}
        self._routes = routes
        self.types: dict[str, dict[int, Route]] = {}
        for route in routes:
            self.types.setdefault(route.spec.type, {})[route.spec.version] = route

    def type_of(self, document: Any, properties: Mapping[str, Any], headers: Mapping[str, Any]) -> str | None:
        if "type" in self._paths:
            return label(pick(document, self._paths["type"]))
        if stated := label(headers.get(HEADER + "type")):
            return stated
        stated = label(properties.get("type"))
        if stated in self.types:
            return stated
        routing_key = label(properties.get("routing_key")) or ""
        routed = {
            r.spec.type for r in self._routes if any(binds(k, routing_key) for k in r.spec.binding_keys)
        }
        if len(routed) == 1:
            return routed.pop()
        if stated is None and len(self.types) == 1:
            return next(iter(self.types))
        return stated or routing_key or None

    def version_of(self, type: str, document: Any, headers: Mapping[str, Any]) -> int | None:
        if "version" in self._paths:
            value = pick(document, self._paths["version"])
            return value if isinstance(value, int) and not isinstance(value, bool) else None
        if HEADER + "version" in headers:
            return version_of(headers[HEADER + "version"])
        return min(self.types.get(type, (1,)))  # a sender that states no version has never changed it

    def fit(
        self, document: Any, properties: Mapping[str, Any], headers: Mapping[str, Any]
    ) -> tuple[int, ...]:
        """How well a document matches, for choosing among a subscription's envelopes."""
        type = self.type_of(document, properties, headers)
        versions = self.types.get(type or "", {})
        present = [pick(document, path) is not None for path in self._paths.values()]
        return (
            bool(versions) and "type" in self._paths,
            bool(versions) and self.version_of(type or "", document, headers) in versions and all(present),
            any(
                binds(route.spec.routing_key, str(properties.get("routing_key")))
                for route in versions.values()
            ),
            all(present),
            sum(present),
        )

    def identify(
        self, document: dict[str, Any], properties: Mapping[str, Any], headers: Mapping[str, Any]
    ) -> Identity:
        envelope = self.envelope
        id = id_of(envelope, document, properties)
        if id is None and envelope.id is Envelope.MESSAGE_ID:
            id = label(headers.get(HEADER + "id"))
        if id is None:
            place = envelope.attributes.get(
                "id", "its id function" if callable(envelope.id) else "message_id"
            )
            raise ContractError(
                f"the message is no CloudEvent and has no id in {place}; the sender must set it"
            )
        type = self.type_of(document, properties, headers)
        if type is None:
            place = envelope.type or "the AMQP type or routing key"
            raise ContractError(f"the message has no type in {place}; the sender must set it")
        key = label(headers.get(HEADER + "key"))
        if key is None:
            versions = self.types.get(type, {})
            exact = versions.get(self.version_of(type, document, headers) or 0)
            # An unknown version or type most likely keeps its key where the known ones do.
            for route in (exact,) if exact else versions.values() or self._routes:
                if (text := route.key_in(document)) is not None:
                    key = stored_key(text, route.spec.key_space)
                    break
        return Identity(envelope.source, id, type, key, _correlation(properties, headers))

    def time_of(self, document: dict[str, Any], headers: Mapping[str, Any]) -> datetime | None:
        if self.envelope.time is not None:
            return parse_time(pick(document, self._paths["time"]), self.envelope.time)
        stated = headers.get(HEADER + "time")
        return None if stated is None else parse_time(stated, HEADER + "time")


def data_of(route: Route, document: dict[str, Any]) -> dict[str, Any]:
    layout = route.spec.layout
    assert layout is not None
    strangers = list(layout.strangers(document))
    if strangers and route.spec.unknown_fields == "refuse":
        raise unknown_fields(route.spec, strangers)
    return layout.unpack(document)
