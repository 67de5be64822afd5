"""One subscription's reader: finds a delivery's wire form, its identity and its contract."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dostavka.contracts import cloudevents, foreign
from dostavka.contracts.arrival import HEADER, Decoded, Identity, label
from dostavka.contracts.envelope import Envelope
from dostavka.contracts.foreign import Shape
from dostavka.contracts.message import Message
from dostavka.contracts.times import parse_time
from dostavka.contracts.validation import BOM, parse, quoted, validate
from dostavka.contracts.versions import Route, Upcaster, plan
from dostavka.errors import ContractError, MessageTooLarge, UnknownContract


class Reader:
    """Holds nothing that changes, so threads may share it."""

    def __init__(
        self, contracts: Sequence[type[Message]], upcasters: Sequence[Upcaster] = (), max_size: int = 1 << 20
    ) -> None:
        self.max_size = max_size
        self._routes = plan(contracts, upcasters)
        self.contracts = tuple(route.contract for route in self._routes.values())
        self.specs = tuple(route.spec for route in self._routes.values())
        self.types = frozenset(spec.type for spec in self.specs)
        self._events: dict[str, dict[int, Route]] = {}
        enveloped: dict[Envelope, list[Route]] = {}
        for _, route in sorted(self._routes.items(), reverse=True):
            if route.spec.envelope is None:
                self._events.setdefault(route.spec.type, {})[route.spec.version] = route
            else:
                enveloped.setdefault(route.spec.envelope, []).append(route)
        self._shapes = [Shape(envelope, routes) for envelope, routes in enveloped.items()]

    def identify(self, body: bytes, properties: Mapping[str, Any]) -> Identity:
        """Asks as little as it can of the message: one that will be refused must still hold its key."""
        headers = properties.get("headers") or {}
        event = cloudevents.from_headers(properties, headers) if headers else None
        try:
            document = parse(body)
        except ContractError:
            document = _salvage(body)
            if document is None and event is None:
                if identity := foreign.from_headers(properties, headers):
                    return identity
                raise
        if event is not None:
            return cloudevents.identify(event | {"data": document}, properties, self._events)
        if _is_cloudevent(document, headers):
            return cloudevents.identify(document, properties, self._events)
        return self._identify_foreign(document, properties, headers)[0]

    def decode(self, body: bytes, properties: Mapping[str, Any]) -> Decoded:
        if len(body) > self.max_size:
            raise MessageTooLarge(
                f"the message is {len(body)} bytes and the limit is {self.max_size}; "
                "raise the service's size limit, or send a reference to the data"
            )
        headers = properties.get("headers") or {}
        if headers and (event := cloudevents.from_headers(properties, headers)):
            return self._decode_event(event | {"data": parse(body) if body else None}, properties)
        document = parse(body)
        if _is_cloudevent(document, headers):
            return self._decode_event(document, properties)

        identity, shape = self._identify_foreign(document, properties, headers)
        if shape is None or identity.type not in shape.types:
            raise self._unknown(identity.type, cloudevents.version_of(headers.get(HEADER + "version")))
        version = shape.version_of(identity.type, document, headers)
        if version is None:
            raise ContractError(f"{identity.type}: {shape.envelope.version or 'version'} must be an integer")
        route = shape.types[identity.type].get(version)
        if route is None:
            raise self._unknown(identity.type, version, shape.envelope.version)
        foreign.check_id(shape.envelope, identity.id)
        time = shape.time_of(document, headers)
        cause = headers.get(HEADER + "causation-id")
        return _decoded(route, foreign.data_of(route, document), identity, time, cause, headers)

    def _decode_event(self, event: dict[str, Any], properties: Mapping[str, Any]) -> Decoded:
        identity = cloudevents.identify(event, properties, self._events)
        version = cloudevents.check(event)
        route = self._routes.get((identity.type, version))
        if route is None or route.spec.envelope is not None:
            raise self._unknown(identity.type, version)
        time = event.get("time")
        if time is not None:
            time = parse_time(time, "the CloudEvent's time")
        return _decoded(route, cloudevents.data_of(event), identity, time, event.get("causationid"), event)

    def _identify_foreign(
        self, document: Any, properties: Mapping[str, Any], headers: Mapping[str, Any]
    ) -> tuple[Identity, Shape | None]:
        stated = foreign.from_headers(properties, headers) if headers else None
        if not isinstance(document, dict):
            problem = ContractError("the body must be a JSON object")
        elif not self._shapes:
            problem = ContractError(
                "the message is no CloudEvent (it has no specversion), so it has no id; "
                "send a CloudEvent, or give its contract an Envelope"
            )
        else:
            shape = self._shapes[0]
            if len(self._shapes) > 1:
                shape = max(self._shapes, key=lambda shape: shape.fit(document, properties, headers))
            try:
                identity = shape.identify(document, properties, headers)
            except ContractError as error:
                problem = error
            else:
                if stated is None or identity.type in shape.types:
                    return identity, shape
                return stated, None
        if stated is None:
            raise problem
        return stated, None

    def _unknown(self, type: str, version: int | None, place: str | None = None) -> UnknownContract:
        known = sorted(spec.version for spec in self.specs if spec.type == type)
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


def _decoded(
    route: Route, data: Any, identity: Identity, time: Any, cause: object, attributes: Mapping[str, Any]
) -> Decoded:
    message = validate(route.contract, route.spec, data)
    for upcaster in route.steps:
        message = upcaster.apply(message)
    return Decoded(
        message,
        identity.id,
        identity.source,
        identity.type,
        route.spec.version,
        identity.key,
        time,
        identity.correlation_id,
        None if cause is None else label(cause),
        attributes,
        route.spec.envelope,
    )


def _is_cloudevent(document: Any, headers: Mapping[str, Any]) -> bool:
    return type(document) is dict and "specversion" in document and HEADER + "id" not in headers


def _salvage(body: bytes) -> Any:
    """NaN or half a surrogate pair spoils the data, but the id and the key beside it can still be read."""
    try:
        return json.loads(body.removeprefix(BOM).decode())
    except (ValueError, RecursionError):
        return None
