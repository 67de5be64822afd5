"""What a fill, a rename and a retirement share: taking a subscription from its processes for a while."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import DatabaseError, Superseded, summary
from dostavka.handling.presence import SILENT, tag_of
from dostavka.intake import storing
from dostavka.intake.arrivals import unpack
from dostavka.operations.common import OperationError, run, subscription_name
from dostavka.store import fills, registry, steps
from dostavka.store.fills import Purpose
from dostavka.store.sql import Sql
from dostavka.transports.port import Broker, Consumer, Queue
from dostavka.transports.resent import admit_resent

log = logging.getLogger("dostavka")

Progress = Callable[[int, int], object]
"""Called after each batch, with how many are done and how many there are in all."""

_POLL = 0.1


class Counter:
    """Adds batches up for a `Progress`."""

    def __init__(self, progress: Progress | None, total: int, done: int = 0) -> None:
        self._progress = progress
        self.total = total
        self.done = done
        self.add(0)

    def add(self, count: int) -> None:
        """Count some more as done, and tell whoever shows the progress."""
        self.done += count
        if self._progress is not None:
            self._progress(min(self.done, self.total), self.total)


def declared(service: Declaration, name: str) -> Subscription:
    """A subscription that has handlers in this code, and has been set up."""
    found = service.subscriptions.get(run(service, subscription_name, service, name))
    if found is None or not found.handlers:
        raise OperationError(
            f"{service.name} has no handlers for {name!r} in this code; name one that it has"
        )
    return found


def running(sql: Sql, service: str, subscription: str | None = None) -> list[tuple[float, dict[str, Any]]]:
    """The silence and the report of each process of a service, or of one subscription, that has not died."""
    return [
        (silence, report)
        for process, (silence, report) in registry.processes(sql, service).items()
        if subscription is None or subscription in report.get("subscriptions", ())
        if silence <= SILENT or _may_be_alive(sql, process)
    ]


def _may_be_alive(sql: Sql, silent_process: str) -> bool:
    """A frozen process still has connections. On SQLite, a slow handler keeps every heartbeat from being written."""
    if sql.dialect.connections(sql, tag_of(silent_process)):
        return True
    return not sql.begun and sql.dialect.is_write_locked(sql)


def describe(report: dict[str, Any]) -> str:
    """A process in words, from its heartbeat's report."""
    return f"the process {report.get('pid')} on {report.get('host')}"


def require_stopped(sql: Sql, service: str, subscription: str | None, what: str) -> None:
    """Raise `OperationError` if a process still runs the service, or this subscription of it."""
    if found := running(sql, service, subscription):
        raise OperationError(f"{describe(found[0][1])} still runs {what}; stop it, or let the deploy finish")


def wake(service: Declaration, subscription: Subscription) -> None:
    """Have its processes look at once whether they may handle."""
    service.wakeups.signal(service.database, subscription.leases_signal)


def wait_for_handlers(service: Declaration, subscription: Subscription, timeout: float) -> None:
    """Return once every process has seen that the subscription waits, and has no handler of it running."""
    name, began = subscription.queue_name, time.monotonic()
    wake(service, subscription)
    while True:
        waited = time.monotonic() - began
        # A report that is older than the wait may tell of an earlier pause.
        busy = [
            report
            for silence, report in run(service, running, service.full_name, name)
            if silence >= waited or name not in report.get("stopped", ())
        ]
        if not busy:
            run(service, steps.collect)  # results that wait outside the table would keep their old numbers
            run(service, steps.collect)  # so that steps' results follow their messages to new numbers
            return
        if waited > timeout:
            raise OperationError(
                f"{describe(busy[0])} has not stopped handling {subscription.name} within {timeout:g} s, and the"
                " subscription stays waiting; let its handler finish or end the process, then repeat the command"
            )
        time.sleep(_POLL)


class Turn:
    """One command's work on a waiting subscription, and its record of how far it has got."""

    def __init__(self, service: Declaration, name: str, purpose: Purpose, origin: str | None = None) -> None:
        self.purpose = purpose
        self._name = name
        self._runner = secrets.token_hex(8)
        run(service, fills.take, name, self._runner, purpose, origin)
        fill = run(service, fills.read_all).get(name)
        if fill is None:
            raise Superseded
        self.live_since = fill.live_since
        self.progress = fill.progress

    def save(self, sql: Sql, /, **changes: object) -> None:
        """Call it first in each transaction. It fails if another command has taken the subscription over."""
        self.progress |= changes
        fills.save_progress(sql, self._name, self._runner, self.progress)


@contextmanager
def resumable(name: str, what: str, by: str) -> Iterator[None]:
    """Log an interruption, and say how to go on."""
    try:
        yield
    except Superseded:
        raise OperationError(
            f"another command has taken over the {what} of {name}; let that one finish"
        ) from None
    except BaseException as error:
        log.warning("%s: the %s by %s was stopped by: %s", name, what, by, summary(error))
        if isinstance(error, DatabaseError):
            text = f"the {what} of {name} was interrupted: {summary(error)}; repeat the command to go on"
            raise DatabaseError(text) from error
        raise


def drain(service: Declaration, broker: Broker, queue: str, reader: Subscription, timeout: float) -> None:
    """See all that a queue holds now into the inbox of its name. `reader` identifies the messages."""
    deadline = time.monotonic() + timeout
    while (state := broker.inspect(queue)) is not None and state.messages:
        if not state.consumers:
            consumer = broker.consumer(Queue(queue))
            try:
                return _store_deliveries(service, consumer, queue, reader, state.messages, timeout)
            finally:
                consumer.close()
        if time.monotonic() > deadline:
            raise OperationError(
                f"the queue {queue} has not emptied within {timeout:g} s; repeat the command"
            )
        time.sleep(_POLL)
    return None


def _store_deliveries(
    service: Declaration, consumer: Consumer, queue: str, reader: Subscription, count: int, timeout: float
) -> None:
    connection = service.database.connection()
    routes = reader.routes | run(service, registry.routes, queue)
    oldest = service.database.dialect.time() - service.retention.receipts
    while count > 0 and (deliveries := consumer.take(timeout)):
        arrivals = [
            arrival
            for delivery in deliveries
            for arrival in unpack(reader, delivery.body, delivery.properties)[0]
            if admit_resent(
                arrival, delivery.properties.get("headers") or {}, service.namespace, routes, oldest
            )
        ]
        storing.store(connection, queue, arrivals)
        consumer.ack()
        count -= len(deliveries)
