"""One subscription's reader: finds a delivery's wire form, its identity and its contract."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import combinations
from typing import Any

from pydantic_core import to_json

from dostavka.contracts import cloudevents, foreign
from dostavka.contracts.arrival import Decoded, Identity, label
from dostavka.contracts.compression import decompressed
from dostavka.contracts.envelope import CAUSATION_HEADER, ID_HEADER, VERSION_HEADER, Envelope
from dostavka.contracts.foreign import Received, RouteMatch, Shape
from dostavka.contracts.keys import stored_key
from dostavka.contracts.message import Message, Spec
from dostavka.contracts.times import parse_time
from dostavka.contracts.validation import BOM, parse, quoted, validate
from dostavka.contracts.versions import Route, Upcaster, first_matching, plan
from dostavka.errors import ConfigurationError, ContractError, MessageTooLarge, UnknownContract

Properties = Mapping[str, Any]


class Reader:
    """Turns a subscription's deliveries into messages. It holds nothing that changes, so threads may share it.

    Intake calls `split` and `identify`, which find just enough to store a message. A worker calls `decode`
    later, which checks all of it. `namespace` is the exchange of the contracts that name none.
    """

    def __init__(
        self,
        contracts: Sequence[type[Message]],
        upcasters: Sequence[Upcaster] = (),
        max_size: int = 1 << 20,
        namespace: str = "dostavka",
    ) -> None:
        self.max_size = max_size
        self._namespace = namespace
        self._all_routes = list(plan(contracts, upcasters).values())
        self.contracts = tuple(route.contract for route in self._all_routes)
        self.specs = tuple(route.spec for route in self._all_routes)
        self.types = frozenset(spec.type for spec in self.specs)
        _check_distinguishable(self.specs)

        exact = {(r.spec.type, r.spec.version): r for r in self._all_routes if not r.spec.is_pattern}
        self._routes = dict(sorted(exact.items(), key=lambda item: item[0], reverse=True))
        self._exact_types = {type for type, _ in exact}
        self._all_patterns = [route for route in self._all_routes if route.spec.is_pattern]
        self._patterns = [route for route in self._all_patterns if route.spec.envelope is None]
        self._events: dict[str, dict[int, Route]] = {}
        enveloped: dict[Envelope, list[Route]] = {}
        for route in (*self._routes.values(), *self._all_patterns):
            if route.spec.envelope is not None:
                enveloped.setdefault(route.spec.envelope, []).append(route)
            elif not route.spec.is_pattern:
                self._events.setdefault(route.spec.type, {})[route.spec.version] = route
        self._shapes = [Shape(envelope, routes) for envelope, routes in enveloped.items()]
        self._skipping = [shape for shape in self._shapes if shape.envelope.skip is not None]
        self._no_route = self._route_match({})

    def takes(self, type: str) -> bool:
        """Whether it has a contract or a pattern for some version of a type."""
        if type in self._exact_types:
            return True
        return bool(self._all_patterns) and first_matching(self._all_patterns, type) is not None

    def split(self, body: bytes, properties: Properties) -> list[tuple[bytes, Properties]] | None:
        """The messages in a delivery, or None if it is one itself, as nearly all are.

        A batch of CloudEvents has several. What an envelope skips, such as a heartbeat, has none.
        """
        if body[:1] == b"{" and not self._skipping:
            return None
        headers = properties.get("headers") or {}
        if cloudevents.from_headers(properties, headers) is not None:
            return None
        try:
            body = decompressed(body, properties, headers, self.max_size)
            received = Received(parse(body) if body else None, properties, headers)
            events = cloudevents.events_in(received.document, properties.get("content_type"))
            if events is None:
                return [] if self._is_skipped(received) else None
        except ContractError:
            return None  # `identify` says what is wrong with it
        shared = {name: properties[name] for name in ("exchange", "routing_key") if name in properties}
        return [(to_json(event), {**shared, "content_type": cloudevents.CONTENT_TYPE}) for event in events]

    def _is_skipped(self, received: Received) -> bool:
        if not self._skipping or _is_cloudevent(received.document, received.headers):
            return False
        if ID_HEADER in received.headers:  # our own writer sends only messages
            return False
        match = self._route_match(received.properties)
        return any(
            shape.envelope.skip and shape.is_matched_by(match) and received.find("skip", shape.envelope.skip)
            for shape in self._skipping
        )

    def identify(self, body: bytes, properties: Properties) -> Identity:
        """Asks as little as it can of the message: one that will be refused must still hold its key."""
        headers = properties.get("headers") or {}
        event = cloudevents.from_headers(properties, headers) if headers else None
        try:
            if headers or "content_encoding" in properties:
                body = decompressed(body, properties, headers, self.max_size)
            document = parse(body)
        except ContractError:
            document = _parse_leniently(body)
            if document is None and event is None:
                if identity := foreign.from_headers(properties, headers):
                    return identity
                raise
        if event is not None:
            return self._identify_event(event | {"data": document}, properties)
        if _is_cloudevent(document, headers):
            return self._identify_event(document, properties)
        return self._identify_foreign(Received(document, properties, headers))[0]

    def _identify_event(self, event: dict[str, Any], properties: Properties) -> Identity:
        identity = cloudevents.identify(event, properties, self._events)
        if identity.key is None and self._patterns and (pattern := self._pattern_for(identity.type)):
            text = pattern.key_in(event)
            identity.key = None if text is None else stored_key(text)
        return identity

    def decode(self, body: bytes, properties: Properties) -> Decoded:
        """Check a message against its contract, and upcast it to its handler's version. Raises `ContractError`."""
        self._check_size(body)
        headers = properties.get("headers") or {}
        if headers or "content_encoding" in properties:
            body = decompressed(body, properties, headers, self.max_size)
            if event := cloudevents.from_headers(properties, headers):
                return self._decode_binary_event(event, body, properties)
        document = parse(body)
        if _is_cloudevent(document, headers):
            return self._decode_event(document, self._identify_event(document, properties), body)
        received = Received(document, properties, headers)
        return self._decode_foreign(received, *self._identify_foreign(received), body)

    def decode_line(self, document: Any, body: bytes) -> Decoded | None:
        """As `decode`, for a file's line, which has no properties and is parsed already.

        No broker has chosen among a file's messages. One of a type that it does not take gives None, and needs
        only an id and a type.
        """
        if _is_cloudevent(document, {}):
            identity = self._identify_event(document, {})
            if not self.takes(identity.type):
                return None
            self._check_size(body)
            return self._decode_event(document, identity, body)
        received = Received(document, {}, {})
        shape, id, type, types = self._recognize(received, self._no_route)
        if not self.takes(type):
            return None
        self._check_size(body)
        return self._decode_foreign(received, shape.identity_of(id, type, received), shape, types, body)

    def _check_size(self, body: bytes) -> None:
        if len(body) > self.max_size:
            raise MessageTooLarge(
                f"the message is {len(body)} bytes and the limit is {self.max_size}; "
                "raise the service's size limit, or send a reference to the data"
            )

    def _decode_binary_event(self, event: dict[str, Any], body: bytes, properties: Properties) -> Decoded:
        if self._pattern_for(label(event.get("type")) or "") is None:
            data = parse(body) if body else None
        else:
            data = cloudevents.from_bytes(body, event["datacontenttype"])
        event = event | {"data": data}
        return self._decode_event(event, self._identify_event(event, properties), body, is_structured=False)

    def _decode_event(
        self, event: dict[str, Any], identity: Identity, body: bytes, is_structured: bool = True
    ) -> Decoded:
        cloudevents.check(event)
        version = cloudevents.version_of(event.get("schemaversion"))
        time, cause = event.get("time"), event.get("causationid")
        if time is not None:
            time = parse_time(time, "the CloudEvent's time")
        route = self._routes.get((identity.type, version or 0))
        if route is not None and route.spec.envelope is None:
            text = cloudevents.data_text(event, body) if is_structured else None
            message = _validated(route, cloudevents.data_of(event), text)
        elif route := self._pattern_for(identity.type):
            data = cloudevents.any_data_of(event)
            message = _raw(route, identity, version, data, event.get("datacontenttype"), body)
        elif version is None:
            raise ContractError("the CloudEvent's schemaversion must be a positive integer")
        else:
            raise self._unknown(identity.type, version)
        return _decoded(message, identity, version or 1, time, cause, event, None)

    def _decode_foreign(
        self, received: Received, identity: Identity, shape: Shape | None, types: list[str], body: bytes
    ) -> Decoded:
        if len(types) > 1:
            raise ContractError(
                f"the message states no type, and its route fits {' and '.join(types)} alike; "
                "give each contract its own exchange= or routing_key=, or have the sender set the AMQP type"
            )
        headers, content_type = received.headers, received.properties.get("content_type")
        if shape is None or not shape.takes(identity.type):
            # Our own writer's headers make a message in an unknown shape fit for a plain pattern.
            version = cloudevents.version_of(headers.get(VERSION_HEADER))
            route = self._pattern_for(identity.type) if ID_HEADER in headers else None
            if route is None:
                raise self._unknown(identity.type, version)
            time = foreign.time_of(None, received)
            message = _raw(route, identity, version, received.document, content_type, body)
        else:
            envelope, version = shape.envelope, shape.version_of(identity.type, received)
            route = self._route_in(shape, identity.type, version)
            foreign.check_id(envelope, identity.id)
            time = foreign.time_of(envelope, received)
            if route.spec.is_pattern:
                data = received.document if envelope.data is None else received.find("data", envelope.data)
                message = _raw(route, identity, version, data, content_type, body)
            else:
                message = _validated(route, foreign.data_of(route.spec, received))
        cause = headers.get(CAUSATION_HEADER)
        return _decoded(message, identity, version or 1, time, cause, headers, route.spec.envelope)

    def _route_in(self, shape: Shape, type: str, version: int | None) -> Route:
        if type not in shape.types and (pattern := first_matching(shape.patterns, type)):
            return pattern
        if version is None:
            raise ContractError(f"{type}: {shape.envelope.version or 'version'} must be an integer")
        if version not in shape.types[type]:
            raise self._unknown(type, version, shape.envelope.version)
        return shape.types[type][version]

    def _pattern_for(self, type: str) -> Route | None:
        """A type that has a contract never goes to a pattern, so an unknown version waits for its handler."""
        return None if type in self._exact_types else first_matching(self._patterns, type)

    def _route_match(self, properties: Properties) -> RouteMatch:
        return RouteMatch(properties, self._all_routes, self._namespace)

    def _identify_foreign(self, received: Received) -> tuple[Identity, Shape | None, list[str]]:
        """Also gives the shape, if it is known, and every type that the message could be."""
        stated = foreign.from_headers(received.properties, received.headers) if received.headers else None
        try:
            shape, id, type, types = self._recognize(received, self._route_match(received.properties))
        except ContractError:
            if stated is None:
                raise
        else:
            if stated is None or shape.takes(type):
                return shape.identity_of(id, type, received), shape, types
        return stated, None, [stated.type]

    def _recognize(self, received: Received, match: RouteMatch) -> tuple[Shape, str, str, list[str]]:
        """The shape that fits best, the message's id and type in it, and every type that the message could be."""
        if not self._shapes:
            if not isinstance(received.document, dict):
                raise ContractError("the body must be a JSON object")
            raise ContractError(
                "the message is no CloudEvent (it has no specversion), so it has no id; "
                "send a CloudEvent, or give its contract an Envelope"
            )
        if len(self._shapes) > 1:
            return self._recognize_among_several(received, match)
        id, types = self._shapes[0].recognize(received, match)
        return self._shapes[0], id, types[0], types

    def _recognize_among_several(
        self, received: Received, match: RouteMatch
    ) -> tuple[Shape, str, str, list[str]]:
        fits = [shape.fit(received, match) for shape in self._shapes]
        best = [shape for shape, fit in zip(self._shapes, fits, strict=True) if fit == max(fits)]
        id, types = best[0].recognize(received, match)
        type = types[0]
        if len(best) > 1:
            types = sorted(
                {one for shape in best for one in shape.types_of(received, match) if one in shape.types}
            )
        return best[0], id, type, types

    def _unknown(self, type: str, version: int | None, place: str | None = None) -> UnknownContract:
        known = sorted(number for name, number in self._routes if name == type)
        if not known:
            return UnknownContract(f"unknown type {quoted(type)}; deploy a handler for it")
        if version in known:
            return UnknownContract(
                f"{type} version {version} came in another shape than its contract declares; "
                "give the sender's and the reader's contracts the same envelope="
            )
        return UnknownContract(
            f"unknown version {str(version)[:20]} of {type}{f' in {place}' if place else ''} "
            f"(known: {', '.join(map(str, known))}); deploy a handler or an upcaster for it"
        )


def _check_distinguishable(specs: Sequence[Spec]) -> None:
    """Refuse two systems' contracts when nothing in a delivery would say which system sent it."""
    untyped = [(spec, spec.envelope) for spec in specs if spec.envelope and spec.envelope.type is None]
    for (one, its), (other, others) in combinations(untyped, 2):
        same_route = one.exchange == other.exchange and set(one.binding_keys) & set(other.binding_keys)
        look_alike = its.id == others.id and its.attributes == others.attributes
        if same_route and look_alike and its.source != others.source and one.type != other.type:
            raise ConfigurationError(
                f"{one.type} and {other.type} arrive by the same route and state no type, so they cannot be "
                "told apart; give each its own exchange= or routing_key=, or their envelopes a type="
            )


def _validated(route: Route, data: Any, text: bytes | None = None) -> Message:
    message = validate(route.contract, route.spec, data, text)
    for upcaster in route.steps:
        message = upcaster.apply(message)
    return message


def _raw(
    route: Route, identity: Identity, version: int | None, data: Any, content_type: object, body: bytes
) -> Message:
    return route.contract.model_construct(
        type=identity.type, version=version, data=data, content_type=label(content_type), body=body
    )


def _decoded(
    message: Message,
    identity: Identity,
    version: int,
    time: datetime | None,
    cause: object,
    attributes: Mapping[str, Any],
    envelope: Envelope | None,
) -> Decoded:
    return Decoded(
        message,
        identity.id,
        identity.source,
        identity.type,
        version,
        identity.key,
        time,
        identity.correlation_id,
        None if cause is None else label(cause),
        attributes,
        envelope,
    )


def _is_cloudevent(document: Any, headers: Mapping[str, Any]) -> bool:
    return type(document) is dict and "specversion" in document and ID_HEADER not in headers


def _parse_leniently(body: bytes) -> Any:
    """NaN or half a surrogate pair spoils the data, but the id and the key beside it can still be read."""
    try:
        return json.loads(body.removeprefix(BOM).decode())
    except (ValueError, RecursionError):
        return None
