"""Prometheus gauges of what waits. They are read from the database at each scrape, so they need no live relay."""

import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from dostavka.background import BackgroundCall
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError
from dostavka.operations import Status, SubscriptionStatus, status

log = logging.getLogger("dostavka")

TIMEOUT = 5.0
"""Half of Prometheus's default, so that a silent database shows as such and the counters still arrive."""
_BROKER_TIMEOUT = 2.0
_READERS = 4

_Table = dict[str, tuple[str, Callable[[Any], float | None]]]
_BOTH: _Table = {
    "oldest_age_seconds": (
        "The age of the oldest waiting message; 0 if none.",
        lambda one: one.oldest_age or 0,
    ),
    "backlog_messages": (
        "Messages that are ready, retrying, throttled or behind a held key.",
        lambda one: one.backlog,
    ),
    "retrying_messages": ("Messages that wait for another attempt.", lambda one: one.retrying),
    "dead_letters": ("Dead letters.", lambda one: one.dead),
    "held_keys": ("Keys that wait behind a retry or a dead letter.", lambda one: one.held_keys),
    "processes": ("Live processes that work on it.", lambda one: one.processes),
}
_OUTBOX: _Table = _BOTH | {
    "unrouted_messages": ("Messages that no queue takes yet.", lambda one: one.unrouted),
    "scheduled_messages": ("Delayed messages that are not due yet.", lambda one: one.scheduled),
}


def _oldest_anywhere(one: SubscriptionStatus) -> float | None:
    """What is still at the broker came after whatever the inbox holds."""
    if one.oldest_age is not None:
        return one.oldest_age
    return None if one.queue_problem else one.queued_age or 0


_INBOX: _Table = _BOTH | {
    "oldest_age_seconds": (
        "The age of the oldest waiting message, in the inbox or at the broker; 0 if none, absent if unknown.",
        _oldest_anywhere,
    ),
    "throttled_messages": ("Messages that wait for a limit.", lambda one: one.throttled),
    "stalled": ("1 while it has work and finishes none.", lambda one: one.stalled_for is not None),
    "paused": ("1 while an operator has paused it.", lambda one: one.paused_at is not None),
    "tripped": (
        "1 while it only probes, because every message fails.",
        lambda one: one.tripped_at is not None,
    ),
    "gap": (
        "1 if it may have missed messages, until the gap is cleared.",
        lambda one: one.gap_at is not None,
    ),
    "queued_messages": (
        "Messages that wait at the broker; absent without its answer.",
        lambda one: one.queued,
    ),
}


class Gauges(Collector):
    def __init__(self) -> None:
        self._services: dict[str, tuple[Declaration, threading.Semaphore]] = {}

    def add(self, service: Declaration) -> None:
        known = self._services.get(service.name)
        if known and known[0].namespace != service.namespace:
            raise ConfigurationError(
                f"{known[0].full_name} and {service.full_name} would have one label; give one of them its own registry="
            )
        self._services[service.name] = service, threading.Semaphore(_READERS)

    def describe(self) -> list[GaugeMetricFamily]:
        """Without it, registering would read the database."""
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        reads = {name: BackgroundCall(partial(_read, *one)) for name, one in list(self._services.items())}
        up = GaugeMetricFamily(
            "dostavka_database_up", "1 if this scrape read the database.", labels=["service"]
        )
        found: list[Status] = []
        for name, read in reads.items():
            try:
                found.append(read.result(TIMEOUT))
            except Exception:  # its gauges are left out: a zero would say that nothing waits
                log.warning("%s: a scrape could not read the database; run `dostavka doctor APP`", name)
                up.add_metric([name], 0)
            else:
                up.add_metric([name], 1)
        yield up
        yield from _families("outbox", _OUTBOX, ["service"], [([one.service], one.outbox) for one in found])
        inboxes = [([one.service, load.name], load) for one in found for load in one.subscriptions]
        yield from _families("inbox", _INBOX, ["service", "subscription"], inboxes)


def _read(service: Declaration, readers: threading.Semaphore) -> Status:
    if not readers.acquire(
        blocking=False
    ):  # a silent database must not gain a waiting thread with each scrape
        raise TimeoutError
    try:
        return status(service, broker_timeout=_BROKER_TIMEOUT)
    finally:
        readers.release()


def _families(
    box: str, table: _Table, labels: list[str], loads: list[tuple[list[str], Any]]
) -> Iterator[GaugeMetricFamily]:
    for name, (text, read) in table.items():
        family = GaugeMetricFamily(f"dostavka_{box}_{name}", text, labels=labels)
        for values, load in loads:
            if (value := read(load)) is not None:
                family.add_metric(values, float(value))
        yield family
