"""OpenTelemetry spans by the messaging conventions. No body, key or exception text goes into one."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from opentelemetry import context as contexts
from opentelemetry import trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context as Surroundings
from opentelemetry.propagators.textmap import Getter
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic_core import from_json

from dostavka.contracts import Message, spec_of
from dostavka.declarations.declaration import Declaration
from dostavka.errors import RetryAfter
from dostavka.handling.context import HandlerContext
from dostavka.store.records import Outgoing, split_route
from dostavka.transports.port import Fate, Outcome

# Always W3C, whatever the process propagates: CloudEvents fixes these names, and allows no dash in one.
_TRACE, _BAGGAGE = TraceContextTextMapPropagator(), W3CBaggagePropagator()
_LONGEST = {"traceparent": 512, "tracestate": 512, "baggage": 8192}
_LINKS = 128
_ROUTES = 1000
_NOTHING = Surroundings()
_HANDLED = contexts.create_key("dostavka.handled")
_CREATING = contexts.create_key("dostavka.creating")


class Active:
    """A span that is current until `leave` is called."""

    __slots__ = ("_span", "_token")

    def __init__(self, span: Span, parent: Surroundings) -> None:
        self._span = span
        # Without an SDK the span is nothing, and the parent's context must still travel on.
        valid = span.get_span_context().is_valid
        self._token = contexts.attach(trace.set_span_in_context(span, parent) if valid else parent)

    def carrier(self) -> dict[str, str]:
        found: dict[str, str] = {}
        _TRACE.inject(found)
        _BAGGAGE.inject(found)
        return _usable(found)

    def leave(self) -> None:
        contexts.detach(self._token)

    def end(self, error: BaseException | None, at: int | None = None) -> None:
        """`at` is in nanoseconds since 1970, and by default now."""
        if isinstance(error, RetryAfter):
            self._span.set_attribute("dostavka.retry_after", error.seconds)
        elif error is not None:
            kind = type(error)
            _fail(self._span, f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
        self._span.end(at)


class Spans:
    def __init__(self, service: Declaration, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("dostavka", tracer_provider=provider)
        self._exchange = service.namespace
        self._common = {
            "messaging.system": "dostavka" if service.broker is None else "rabbitmq",
            "dostavka.service": service.name,
        }
        # Bounded, since a sender may choose any routing key.
        self._describe_creating = lru_cache(_ROUTES)(self._name_and_attributes_of_creating)
        self._describe_processing = lru_cache(_ROUTES)(self._name_and_attributes_of_processing)

    def _destination(self, exchange: str | None, routing_key: str, queue: str = "") -> str:
        """The conventions leave out what is empty, and name a queue once if it is also the routing key."""
        exchange = self._exchange if exchange is None else exchange
        parts = exchange, routing_key, "" if queue == routing_key else queue
        return ":".join(filter(None, parts)) or "amq.default"

    def _attributes(self, operation: str, destination: str, routing_key: str) -> dict[str, Any]:
        found = self._common | {
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": destination,
        }
        if routing_key and found["messaging.system"] == "rabbitmq":
            found["messaging.rabbitmq.destination.routing_key"] = routing_key
        return found

    def _name_and_attributes_of_creating(self, contract: type[Message]) -> tuple[str, dict[str, Any]]:
        spec = spec_of(contract)
        destination = self._destination(spec.exchange, spec.routing_key)
        return f"create {destination}", self._attributes("create", destination, spec.routing_key)

    def _name_and_attributes_of_processing(
        self, contract: type[Message], exchange: str, routing_key: str, queue: str
    ) -> tuple[str, dict[str, Any]]:
        destination = self._destination(exchange, routing_key, queue)
        attributes = self._attributes("process", destination, routing_key)
        # A sender may choose any routing key, so the name has the contract's.
        spec = spec_of(contract)
        template = self._destination(spec.exchange, spec.routing_key, queue)
        if template != destination:
            attributes["messaging.destination.template"] = template
        return f"process {template}", attributes

    def creating(self, message: Message, cause: object) -> Active:
        parent, links = contexts.get_current(), []
        if isinstance(cause, HandlerContext) and contexts.get_value(_HANDLED) is not cause:
            # A refusal, or the work of one message in a batch: it goes on with that message's own trace.
            own = _of_context(cause)
            if _links([own]):
                parent, links = own, _links([parent])
        name, attributes = self._describe_creating(type(message))
        # A copy, since a sampler may write to it.
        span = self._tracer.start_span(name, parent, SpanKind.PRODUCER, attributes.copy(), links)
        return Active(span, contexts.set_value(_CREATING, span, parent))

    def created(self, message_id: str) -> None:
        # Not the current span, which is the application's if this one failed to start.
        if isinstance(span := contexts.get_value(_CREATING), Span):
            span.set_attribute("messaging.message.id", message_id)

    def sent(self, messages: Sequence[Outgoing], outcomes: Sequence[Outcome], seconds: float) -> None:
        ended = time.time_ns()
        batches: defaultdict[tuple[str, Fate], list[Outgoing]] = defaultdict(list)
        for message, outcome in zip(messages, outcomes, strict=True):
            if outcome.fate is not Fate.UNROUTED:  # those are offered again every second, perhaps for days
                batches[message.route, outcome.fate].append(message)
        for (route, fate), batch in batches.items():
            exchange, routing_key = split_route(route)
            destination = self._destination(exchange, routing_key)
            attributes = self._attributes("send", destination, routing_key)
            origins = [_of_outgoing(message) for message in batch[:_LINKS]]
            if len(batch) == 1:
                attributes["messaging.message.id"] = batch[0].id
            else:
                attributes["messaging.batch.message_count"] = len(batch)
            parent, began = origins[0] if len(batch) == 1 else _NOTHING, ended - int(seconds * 1e9)
            span = self._tracer.start_span(
                f"send {destination}", parent, SpanKind.CLIENT, attributes, _links(origins), began
            )
            if fate is not Fate.CONFIRMED:
                _fail(span, fate.value)
            span.end(ended)

    def processing(self, each: Sequence[HandlerContext]) -> Active:
        first, origins = each[0], list(map(_of_context, each[:_LINKS]))
        queue = first.subscription.foreign_queue or first.subscription.queue_name
        if len(each) > 1:
            name, parent = f"process {queue}", _NOTHING
            attributes = self._attributes("process", queue, "")
            attributes["messaging.batch.message_count"] = len(each)
        else:
            exchange = first.properties.get("exchange", "")
            routing_key = first.properties.get("routing_key", "")
            name, of_route = self._describe_processing(type(first.message), exchange, routing_key, queue)
            attributes = of_route | {
                "messaging.message.id": first.id,
                "messaging.message.conversation_id": first.correlation_id,
                "dostavka.attempt": first.attempt,
            }
            parent = contexts.set_value(_HANDLED, first, origins[0])
        span = self._tracer.start_span(name, parent, SpanKind.CONSUMER, attributes, _links(origins))
        return Active(span, parent)


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _links(origins: Sequence[Surroundings]) -> list[Link]:
    links = []
    for origin in origins:
        span_context = trace.get_current_span(origin).get_span_context()
        if span_context.is_valid:
            links.append(Link(span_context))
    return links


def _usable(values: Mapping[str, Any]) -> dict[str, str]:
    usable = {}
    for name, value in values.items():
        longest = _LONGEST.get(name := name.lower())
        if longest and isinstance(value, str) and len(value) <= longest and value.isprintable():
            usable[name] = value
    return usable


class _TextGetter(Getter[dict[str, str]]):
    """The default one asks of every value whether it is a list, which is slow."""

    def get(self, carrier: dict[str, str], key: str) -> list[str] | None:
        return [carrier[key]] if key in carrier else None

    def keys(self, carrier: dict[str, str]) -> list[str]:
        return list(carrier)


_GETTER = _TextGetter()


def _extract(attributes: Mapping[str, Any], headers: Mapping[str, Any] | None) -> Surroundings:
    """An event's own context is that of its creation, so it outranks one that a client has put in the headers."""
    found = _NOTHING
    for values in (headers, attributes):
        carrier = _usable(values) if values else {}
        if "traceparent" in carrier:
            found = _TRACE.extract(carrier, found, _GETTER)
        if "baggage" in carrier:
            found = _BAGGAGE.extract(carrier, found, _GETTER)
    return found


def _of_context(context: HandlerContext) -> Surroundings:
    return _extract(context.decoded.extensions, context.properties.get("headers"))


def _of_outgoing(message: Outgoing) -> Surroundings:
    # Our writer puts the data last, so it need not be parsed. A row written by hand may be anything.
    head, found, _ = message.body.partition(b',"data":')
    try:
        attributes = from_json(head + b"}") if found and head.startswith(b'{"specversion"') else {}
    except ValueError:
        attributes = {}
    return _extract(attributes, message.headers)
