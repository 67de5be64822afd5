"""OpenTelemetry spans by the messaging conventions. No body, key or exception text goes into one."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import context as contexts
from opentelemetry import trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context as Surroundings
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
_HANDLED = contexts.create_key("dostavka.handled")
_CREATING = contexts.create_key("dostavka.creating")


class Active:
    """A span that is current until it ends."""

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

    def end(self, error: BaseException | None) -> None:
        contexts.detach(self._token)
        if isinstance(error, RetryAfter):
            self._span.set_attribute("dostavka.retry_after", error.seconds)
        elif error is not None:
            kind = type(error)
            _fail(self._span, f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
        self._span.end()


class Spans:
    def __init__(self, service: Declaration, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("dostavka", tracer_provider=provider)
        self._exchange = service.namespace
        self._common = {
            "messaging.system": "dostavka" if service.broker is None else "rabbitmq",
            "dostavka.service": service.name,
        }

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

    def creating(self, message: Message, cause: object) -> Active:
        spec, parent, links = spec_of(type(message)), contexts.get_current(), []
        if isinstance(cause, HandlerContext) and contexts.get_value(_HANDLED) is not cause:
            # A refusal, or the work of one message in a batch: it goes on with that message's own trace.
            own = _of_context(cause)
            if _links([own]):
                parent, links = own, _links([parent])
        destination = self._destination(spec.exchange, spec.routing_key)
        attributes = self._attributes("create", destination, spec.routing_key)
        span = self._tracer.start_span(f"create {destination}", parent, SpanKind.PRODUCER, attributes, links)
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
            parent, began = origins[0] if len(batch) == 1 else Surroundings(), ended - int(seconds * 1e9)
            span = self._tracer.start_span(
                f"send {destination}", parent, SpanKind.CLIENT, attributes, _links(origins), began
            )
            if fate is not Fate.CONFIRMED:
                _fail(span, fate.value)
            span.end(ended)

    def processing(self, each: Sequence[HandlerContext]) -> Active:
        first, origins = each[0], [_of_context(one) for one in each[:_LINKS]]
        queue = first.subscription.foreign_queue or f"{self._exchange}.{first.subscription.stored_name}"
        if len(each) > 1:
            attributes, name, parent = self._attributes("process", queue, ""), queue, Surroundings()
            attributes["messaging.batch.message_count"] = len(each)
        else:
            spec, routing_key = spec_of(type(first.message)), first.properties.get("routing_key", "")
            destination = self._destination(first.properties.get("exchange", ""), routing_key, queue)
            attributes = self._attributes("process", destination, routing_key) | {
                "messaging.message.id": first.id,
                "messaging.message.conversation_id": first.correlation_id,
                "dostavka.attempt": first.attempt,
            }
            # A sender may choose any routing key, so the name has the contract's.
            name = self._destination(spec.exchange, spec.routing_key, queue)
            if name != destination:
                attributes["messaging.destination.template"] = name
            parent = contexts.set_value(_HANDLED, first, origins[0])
        span = self._tracer.start_span(
            f"process {name}", parent, SpanKind.CONSUMER, attributes, _links(origins)
        )
        return Active(span, parent)


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _links(origins: Sequence[Surroundings]) -> list[Link]:
    found = [trace.get_current_span(origin).get_span_context() for origin in origins]
    return [Link(one) for one in found if one.is_valid]


def _usable(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        name.lower(): value
        for name, value in values.items()
        if isinstance(value, str) and len(value) <= _LONGEST.get(name.lower(), -1) and value.isprintable()
    }


def _extract(attributes: Mapping[str, Any], headers: Mapping[str, Any] | None) -> Surroundings:
    """An event's own context is that of its creation, so it outranks one that a client has put in the headers."""
    found = Surroundings()
    for values in (headers, attributes):
        if carrier := _usable(values or {}):
            found = _BAGGAGE.extract(carrier, _TRACE.extract(carrier, found))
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
