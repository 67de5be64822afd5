"""Joins metrics and spans to the engine, so that no error of theirs reaches a publish or a handler."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dostavka.contracts import Encoded, Message
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError, require
from dostavka.handling.context import HandlerContext, Refused
from dostavka.store.records import Delivery, Failure, Outgoing
from dostavka.transports.port import Outcome

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from dostavka.telemetry.metrics import Metrics
    from dostavka.telemetry.spans import Spans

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
    """Turn telemetry on, by default into the process's own registry and tracer provider. It does no I/O."""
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
        holder(service).observer = telemetry


def holder(service: Declaration) -> Any:
    """What has the service's own observer: the service, or a test harness's observer that stands in front."""
    return service.observer if hasattr(service.observer, "observer") else service


class _Scope(Generic[T]):
    """Not a generator, which would write to the exception that passes through it."""

    __slots__ = ("_end", "_value")

    def __init__(self, value: T, end: Callable[[BaseException | None], object]) -> None:
        self._value = value
        self._end = end

    def __enter__(self) -> T:
        return self._value

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end(None if isinstance(error, Refused) else error)


class Telemetry:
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

    def creating(self, message: Message, cause: object = None) -> _Scope[dict[str, str]]:
        active = self._safely(self.spans.creating, message, cause) if self.spans else None
        if active is None:
            return _Scope({}, id)
        return _Scope(self._safely(active.carrier) or {}, lambda error: self._safely(active.end, error))

    def created(self, message: Encoded) -> None:
        if self.spans:
            self._safely(self.spans.created, message)

    def sent(self, messages: Sequence[Outgoing], outcomes: Sequence[Outcome], seconds: float) -> None:
        if self.metrics:
            self._safely(self.metrics.sent, outcomes, seconds)
        if self.spans:
            self._safely(self.spans.sent, messages, outcomes, seconds)

    def received(self, queue: str, count: int) -> None:
        if self.metrics:
            self._safely(self.metrics.received, queue, count)

    def handling(self, queue: str, contexts: Sequence[HandlerContext]) -> _Scope[None]:
        active = self._safely(self.spans.processing, contexts) if self.spans else None
        started = time.perf_counter()

        def end(error: BaseException | None) -> None:
            if self.metrics:
                self._safely(self.metrics.ran, queue, time.perf_counter() - started)
            if active is not None:
                self._safely(active.end, error)

        return _Scope(None, end)

    def finished(
        self, queue: str, handled: Sequence[Delivery], failed: Sequence[tuple[Delivery, Failure]]
    ) -> None:
        if self.metrics:
            self._safely(self.metrics.finished, queue, handled, failed)
