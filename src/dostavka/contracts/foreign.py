"""Reads messages in an Envelope's shape."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from dostavka.contracts.arrival import Identity, label
from dostavka.contracts.cloudevents import version_of
from dostavka.contracts.envelope import (
    CORRELATION_HEADER,
    HEADER,
    ID_HEADER,
    KEY_HEADER,
    VERSION_HEADER,
    Envelope,
    Finder,
)
from dostavka.contracts.keys import key_text, stored_key
from dostavka.contracts.layout import path_of, pick
from dostavka.contracts.message import Spec
from dostavka.contracts.routing import binds
from dostavka.contracts.times import parse_time
from dostavka.contracts.validation import describe, unknown_fields
from dostavka.contracts.versions import Route, first_matching
from dostavka.errors import ContractError

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


@dataclass(slots=True)
class Received:
    """A delivery with its body parsed."""

    document: Any
    properties: Mapping[str, Any]
    headers: Mapping[str, Any]

    def find(self, part: str, where: str | Finder) -> Any:
        """The value at one of an envelope's places, or what one of its functions returns."""
        if isinstance(where, str):
            return pick(self.document, path_of(where))
        try:
            return where(self.document, {**self.properties, "headers": self.headers})
        except ContractError:
            raise
        except Exception as error:
            cause = describe(error, self.document)
            raise ContractError(f"the envelope's {part} function raised {cause}") from None


def from_headers(properties: Mapping[str, Any], headers: Mapping[str, Any]) -> Identity | None:
    """The identity that our own writer sends beside any shape, for readers that do not know the shape."""
    source, id, type, key = (label(headers.get(HEADER + name)) for name in ("source", "id", "type", "key"))
    if source is None or id is None or type is None:
        return None
    return Identity(source, id, type, key, _correlation(properties, headers))


def id_of(envelope: Envelope, received: Received) -> str | None:
    if isinstance(envelope.id, str):
        value = received.find("id", envelope.id)
    elif callable(envelope.id):
        value = _as_text(received.find("id", envelope.id))
    else:
        value = label(received.properties.get("message_id")) or received.headers.get(ID_HEADER)
    id = label(value)
    return id.lower() if id and envelope.id_format == "uuid" and _UUID.fullmatch(id) else id


def _as_text(id: object) -> str | None:
    try:
        return None if id is None else key_text(id)
    except (ValueError, TypeError):
        raise ContractError(
            f"the envelope's id function returned a {type(id).__name__}; return text"
        ) from None


def check_id(envelope: Envelope, id: str) -> None:
    if envelope.id_format == "uuid" and not _UUID.fullmatch(id):
        raise ContractError(f"{envelope.attributes.get('id', 'the id')} must be a UUID")


def stated_types(envelope: Envelope, received: Received) -> list[str]:
    """What the envelope's type= finds. Some systems list a message's own type and then its base types."""
    found = None if envelope.type is None else received.find("type", envelope.type)
    if type := label(found):
        return [type]
    return list(filter(None, map(label, found))) if isinstance(found, (list, tuple)) else []


def time_of(envelope: Envelope | None, received: Received) -> datetime | None:
    if envelope and isinstance(envelope.time, str):
        return parse_time(received.find("time", envelope.time), envelope.time, envelope.time_unit)
    if envelope and envelope.time and (found := received.find("time", envelope.time)) is not None:
        return parse_time(found, "the message's time", envelope.time_unit)
    stated = received.headers.get(HEADER + "time")
    return None if stated is None else parse_time(stated, HEADER + "time")


def content_of(spec: Spec, received: Received) -> Any:
    """The JSON that a contract's layout describes: the body, or the fields that a data function finds."""
    layout = spec.layout
    assert layout is not None
    if not callable(layout.envelope.data):
        return received.document
    found = received.find("data", layout.envelope.data)
    if not isinstance(found, Mapping):
        raise ContractError(f"{spec}: the message's data must be a JSON object")
    return layout.by_name(found)


def data_of(spec: Spec, received: Received) -> dict[str, Any]:
    """A contract's fields, ready to be validated."""
    layout = spec.layout
    assert layout is not None
    content = content_of(spec, received)
    unknown_places = layout.unknown_places(content)
    if unknown_places and spec.unknown_fields == "refuse":
        raise unknown_fields(spec, unknown_places)
    return layout.unpack(content)


def _correlation(properties: Mapping[str, Any], headers: Mapping[str, Any]) -> str | None:
    return label(headers.get(CORRELATION_HEADER) or properties.get("correlation_id"))


class RouteMatch:
    """The contracts that a delivery's exchange and routing key point to.

    Most messages state their type, so this is worked out only when it is asked for.
    """

    def __init__(self, properties: Mapping[str, Any], known: Sequence[Route], namespace: str) -> None:
        self._properties = properties
        self._known = known
        self._namespace = namespace

    @property
    def routes(self) -> Sequence[Route]:
        """A fanout exchange ignores routing keys, so none need match."""
        return self.by_key or self._by_exchange

    @cached_property
    def by_key(self) -> Sequence[Route]:
        key = label(self._properties.get("routing_key")) or ""
        return [r for r in self._by_exchange if any(binds(binding, key) for binding in r.spec.binding_keys)]

    @cached_property
    def _by_exchange(self) -> Sequence[Route]:
        # A delivery names the exchange that it was published to, which may only lead to one that we know.
        exchange = self._properties.get("exchange")
        return [route for route in self._known if self._exchange_of(route.spec) == exchange] or self._known

    def _exchange_of(self, spec: Spec) -> str:
        return self._namespace if spec.exchange is None else spec.exchange


class Shape:
    """One envelope, and the contracts that a reader knows in it."""

    def __init__(self, envelope: Envelope, routes: Sequence[Route]) -> None:
        self.envelope = envelope
        self._paths = {name: path_of(place) for name, place in envelope.attributes.items()}
        self._routes = [route for route in routes if not route.spec.is_pattern]
        self.patterns = [route for route in routes if route.spec.is_pattern]
        self.types: dict[str, dict[int, Route]] = {}
        for route in self._routes:
            self.types.setdefault(route.spec.type, {})[route.spec.version] = route
        self._first_versions = {type: min(versions) for type, versions in self.types.items()}

    def takes(self, type: str) -> bool:
        return type in self.types or (bool(self.patterns) and first_matching(self.patterns, type) is not None)

    def is_matched_by(self, match: RouteMatch) -> bool:
        return any(route.spec.envelope == self.envelope for route in match.routes)

    def types_of(self, received: Received, match: RouteMatch) -> list[str]:
        """The message's type. There are several if it states none and its route fits them alike."""
        stated = stated_types(self.envelope, received)
        if len(stated) == 1:
            return stated
        if stated:
            return self._first_handled(stated)
        return [] if "type" in self._paths else self._types_by_delivery(received, match)

    def _first_handled(self, stated: list[str]) -> list[str]:
        handled = [type for type in stated if type in self.types] or list(filter(self.takes, stated))
        return (handled or stated)[:1]

    def _types_by_delivery(self, received: Received, match: RouteMatch) -> list[str]:
        """What the headers, the AMQP type and the route say of a message whose body states no type."""
        if ours := label(received.headers.get(HEADER + "type")):
            return [ours]
        amqp_type = label(received.properties.get("type"))
        if amqp_type is not None and amqp_type in self.types:
            return [amqp_type]
        routed = sorted({route.spec.type for route in self._routes if route in match.routes})
        # An AMQP type that we do not know gives way only to a routing key that leaves no doubt.
        if len(routed) == 1 and (match.by_key or amqp_type is None):
            return routed
        if routed and match.by_key and amqp_type is None:
            return routed
        unknown = amqp_type or label(received.properties.get("routing_key"))
        return [unknown] if unknown else []

    def version_of(self, type: str, received: Received) -> int | None:
        if "version" in self._paths:
            value = pick(received.document, self._paths["version"])
            return value if isinstance(value, int) and not isinstance(value, bool) else None
        if VERSION_HEADER in received.headers:
            return version_of(received.headers[VERSION_HEADER])
        return self._first_versions.get(type, 1)  # a sender that states no version has never changed it

    def fit(self, received: Received, match: RouteMatch) -> tuple[int, ...]:
        """How well a delivery matches, for choosing among a subscription's envelopes. Greater is better."""
        try:
            states_type = bool(stated_types(self.envelope, received))
            type = next(iter(self.types_of(received, match)), "")
            has_id = id_of(self.envelope, received) is not None
        except ContractError:
            return ()
        versions = self.types.get(type, {})
        present = [pick(received.document, path) is not None for path in self._paths.values()]
        states_known_type = states_type and bool(versions)
        is_identified = states_type and has_id and self.takes(type)
        is_complete = self.version_of(type, received) in versions and all(present) and has_id
        came_by_its_route = any(route in match.routes for route in versions.values())
        return (  # the strongest evidence first
            states_known_type,
            is_identified,
            is_complete,
            came_by_its_route,
            all(present),
            sum(present),
            self.is_matched_by(match),
            received.headers.get(HEADER + "source") == self.envelope.source,
        )

    def recognize(self, received: Received, match: RouteMatch) -> tuple[str, list[str]]:
        """The message's id and `types_of` it. A message that lacks either is refused."""
        envelope = self.envelope
        if not isinstance(received.document, dict) and not callable(envelope.data):
            raise ContractError("the body must be a JSON object")
        id = id_of(envelope, received)
        if id is None:
            place = envelope.attributes.get(
                "id", "its id function" if callable(envelope.id) else "message_id"
            )
            raise ContractError(
                f"the message is no CloudEvent and has no id in {place}; the sender must set it"
            )
        types = self.types_of(received, match)
        if not types:
            place = envelope.attributes.get("type", "the AMQP type or routing key")
            raise ContractError(f"the message has no type in {place}; the sender must set it")
        return id, types

    def identity_of(self, id: str, type: str, received: Received) -> Identity:
        """The whole identity of a message that it has recognized."""
        key = label(received.headers.get(KEY_HEADER)) or self._key_of(type, received)
        return Identity(
            self.envelope.source, id, type, key, _correlation(received.properties, received.headers)
        )

    def _key_of(self, type: str, received: Received) -> str | None:
        versions = self.types.get(type, {})
        pattern = None if versions else first_matching(self.patterns, type)
        if pattern is not None and (text := pattern.key_in(received.document)) is not None:
            return stored_key(text)
        exact = versions.get(self.version_of(type, received) or 0)
        # An unknown version or type most likely keeps its key where the known ones do.
        for route in (exact,) if exact else versions.values() or self._routes:
            try:
                text = route.key_in(content_of(route.spec, received))
            except ContractError:
                continue  # decoding reports it
            if text is not None:
                return stored_key(text, route.spec.key_space)
        return None
