"""Joins metrics and spans to the engine, so that no error of theirs reaches a publish or a handler."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from dostavka.declarations.context import Context
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.hooks import Publication
from dostavka.errors import ConfigurationError, require
from dostavka.handling.context import HandlerContext, Refused
from dostavka.handling.middleware import hears_outcome_later
from dostavka.store.records import Delivery, Failure, Outgoing
from dostavka.transports.port import Outcome

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from dostavka.telemetry.metrics import Metrics
    from dostavka.telemetry.spans import Active, Spans

T = TypeVar("T")

log = logging.getLogger("dostavka")

_REMIND = 60.0


def instrument(
    *services: Declaration,
    metrics: bool = True,
    traces: bool = True,
    registry: CollectorRegistry | None = None,
    tracer_provider: TracerProvider | None = None,
) -> None:
    """Turn telemetry on. It does no I/O.

    Args:
        services: The services to observe.
        metrics: Whether to keep Prometheus metrics.
        traces: Whether to make OpenTelemetry spans, and pass their context on in messages.
        registry: Where the metrics go; by default the process's own registry.
        tracer_provider: Where the spans go; by default the process's own provider.
    """
    if not services or not all(isinstance(one, Declaration) for one in services):
        raise ConfigurationError("name the services to observe, as in instrument(service)")
    for service in services:
        telemetry = Telemetry(service)
        if metrics:
            require("prometheus_client", "telemetry")
            from dostavka.telemetry.metrics import Metrics

            telemetry.metrics = Metrics(service, registry)
        if traces:
            require("opentelemetry.trace", "telemetry")
            from dostavka.telemetry.spans import Spans

            telemetry.spans = Spans(service, tracer_provider)
        _install(service, telemetry)


def _install(service: Declaration, telemetry: Telemetry) -> None:
    """In place of any earlier one, and outside the application's own hooks, whose logs then have the span."""
    hooks, earlier = service.hooks, holder(service).observer

    def is_kept(hook: object) -> bool:
        return earlier is None or getattr(hook, "__self__", None) is not earlier

    hooks.middleware[:] = [telemetry.middleware, *filter(is_kept, hooks.middleware)]
    hooks.publish[:] = [telemetry.on_publish, *filter(is_kept, hooks.publish)]
    service.apply_middleware()
    holder(service).observer = telemetry


def holder(service: Declaration) -> Any:
    """What has the service's own observer: the service, or a test harness's observer that stands in front."""
    return service.observer if hasattr(service.observer, "observer") else service


class _Scope:
    """Not a generator, which would write to the exception that passes through it."""

    __slots__ = ("_end",)

    def __init__(self, end: Callable[[BaseException | None], object]) -> None:
        self._end = end

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end(None if isinstance(error, Refused) else error)


class Telemetry:
    """One service's observer, which passes what the engine reports on to its metrics and spans."""

    def __init__(self, service: Declaration) -> None:
        self.metrics: Metrics | None = None
        self.spans: Spans | None = None
        self._service = service
        self._quiet_until = 0.0

    def _safely(self, work: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return work(*arguments)
        except Exception as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _REMIND
                log.warning(
                    "%s: telemetry raised %s in %s; messages are not affected",
                    self._service.name,
                    type(error).__name__,
                    work.__qualname__,
                )
            return None

    def on_publish(self, publication: Publication) -> _Scope | None:
        """A publish hook. It opens the `create` span, and puts the trace context into the message."""
        spans = self.spans
        active = self._safely(spans.creating, publication.message, publication.cause) if spans else None
        if spans is None or active is None:
            return None
        publication.extensions |= self._safely(active.carrier) or {}

        def end(error: BaseException | None) -> None:
            if publication.id is not None:
                self._safely(spans.created, publication.id)
            self._safely(active.leave)
            self._safely(active.end, error)

        return _Scope(end)

    def sent(self, messages: Sequence[Outgoing], outcomes: Sequence[Outcome], seconds: float) -> None:
        """The relay has the transport's answers for a batch."""
        if self.metrics:
            self._safely(self.metrics.sent, outcomes, seconds)
        if self.spans:
            self._safely(self.spans.sent, messages, outcomes, seconds)

    def received(self, queue: str, count: int) -> None:
        """Intake has taken deliveries from the broker."""
        if self.metrics:
            self._safely(self.metrics.received, queue, count)

    @hears_outcome_later
    def middleware(self, context: Context) -> _Scope:
        """Times an attempt, and holds its `process` span open."""
        contexts = HandlerContext.of(context).each
        queue, transaction = contexts[0].subscription.queue_name, contexts[0].transaction
        active = self._safely(self.spans.processing, contexts) if self.spans else None
        started = time.perf_counter()

        def end(error: BaseException | None) -> None:
            if self.metrics:
                self._safely(self.metrics.ran, queue, time.perf_counter() - started)
            if active is None:
                return
            self._safely(active.leave)
            if error is None and transaction.has_sent_commit and not transaction.is_committed:
                # The thread runs another message while the commit is on its way, which is not this span's time.
                transaction.report_outcome = partial(self._end_span, active, time.time_ns())
            else:
                self._safely(active.end, error)

        return _Scope(end)

    def _end_span(self, active: Active, at: int, error: BaseException | None) -> None:
        self._safely(active.end, error, at)

    def finished(
        self, queue: str, handled: Sequence[Delivery], failed: Sequence[tuple[Delivery, Failure]]
    ) -> None:
        """Attempts have committed or failed."""
        if self.metrics:
            self._safely(self.metrics.finished, queue, handled, failed)
