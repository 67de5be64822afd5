"""Prometheus counters of what this process has done. Every label's values come from the declaration."""

import collections
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from weakref import WeakKeyDictionary

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.registry import Collector

from dostavka.declarations.declaration import Declaration
from dostavka.operations.common import short_name
from dostavka.store.records import Delivery, Failure, Reason
from dostavka.telemetry.gauges import Gauges
from dostavka.transports.port import Fate, Outcome

OTHER = "other"
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)
_FAILURES = (Reason.FAILED, Reason.REJECTED, Reason.TIMEOUT, Reason.CONTRACT, Reason.PROBE)


class _Zeroes(Collector):
    """Starts every series at 0, since `increase()` misses the first event of one that appears at 1.

    It does so at each scrape, because handlers may be declared after `instrument`. A registry asks its
    collectors in the order in which they were registered, so this one must come first.
    """

    def __init__(self) -> None:
        self.of_service: dict[str, Callable[[], None]] = {}

    def collect(self) -> list[Metric]:
        for start_at_zero in list(self.of_service.values()):
            start_at_zero()
        return []


class _Families:
    """A registry takes each name once, so its services share these."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"dostavka_{name}", text, ("service", *labels), registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(
                f"dostavka_{name}", text, ("service", *labels), registry=registry, buckets=_BUCKETS
            )

        self.zeroes = _Zeroes()
        registry.register(self.zeroes)
        self.sent = counter("sent_messages", "Messages offered to the transport.", "outcome")
        self.send_time = histogram("send_duration_seconds", "From offering a batch to its last answer.")
        self.received = counter(
            "received_messages", "Deliveries from the broker, repeats too.", "subscription"
        )
        self.handled = counter(
            "handled_messages", "Messages whose effects committed.", "subscription", "type"
        )
        self.failed = counter("failed_attempts", "Failed attempts.", "subscription", "type", "reason")
        self.handler_time = histogram("handler_duration_seconds", "Calls of a handler.", "subscription")
        self.gauges = Gauges()
        registry.register(self.gauges)


_FAMILIES: WeakKeyDictionary[CollectorRegistry, _Families] = WeakKeyDictionary()


class Metrics:
    def __init__(self, service: Declaration, registry: CollectorRegistry | None) -> None:
        self.registry = REGISTRY if registry is None else registry
        if self.registry not in _FAMILIES:
            _FAMILIES[self.registry] = _Families(self.registry)
        self._families = _FAMILIES[self.registry]
        self._families.gauges.add(service)
        self._service = service
        # Finding a series by its labels costs more than counting in it, and these two count every message.
        self._handler_time = cache(self._find_handler_time)
        self._handled = lru_cache(1000)(self._find_handled)  # a sender may choose any type
        self._families.zeroes.of_service[service.name] = self._start_at_zero

    def _start_at_zero(self) -> None:
        families, name = self._families, self._service.name
        families.send_time.labels(name)
        for fate in Fate:
            families.sent.labels(name, fate.value)
        for subscription in self._service.handled:
            labels = name, subscription.name
            families.received.labels(*labels)
            families.handler_time.labels(*labels)
            for type in (*subscription.reader.types, OTHER):
                families.handled.labels(*labels, type)
                for reason in _FAILURES:
                    families.failed.labels(*labels, type, str(reason))

    def _labels(self, queue: str) -> tuple[str, str]:
        return self._service.name, short_name(self._service, queue)

    def _type_labels(self, queue: str, type: str) -> tuple[str, str, str]:
        service, subscription = self._labels(queue)
        is_known = type in self._service.subscriptions[subscription].reader.types
        return service, subscription, type if is_known else OTHER

    def _find_handler_time(self, queue: str) -> Histogram:
        return self._families.handler_time.labels(*self._labels(queue))

    def _find_handled(self, queue: str, type: str) -> Counter:
        return self._families.handled.labels(*self._type_labels(queue, type))

    def sent(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        for fate, count in collections.Counter(outcome.fate for outcome in outcomes).items():
            self._families.sent.labels(self._service.name, fate.value).inc(count)
        self._families.send_time.labels(self._service.name).observe(seconds)

    def received(self, queue: str, count: int) -> None:
        self._families.received.labels(*self._labels(queue)).inc(count)

    def ran(self, queue: str, seconds: float) -> None:
        self._handler_time(queue).observe(seconds)

    def finished(
        self, queue: str, handled: Sequence[Delivery], failed: Sequence[tuple[Delivery, Failure]]
    ) -> None:
        if len(handled) == 1:
            self._handled(queue, handled[0].type).inc()
        else:
            for type, count in collections.Counter(delivery.type for delivery in handled).items():
                self._handled(queue, type).inc(count)
        for delivery, failure in failed:
            self._families.failed.labels(*self._type_labels(queue, delivery.type), str(failure.reason)).inc()
