"""One subscription's intake: stores what the broker delivers in the inbox, and only then acknowledges it.

The broker feeds one consumer of a queue at a time, so the inbox's numbers follow the queue's order.
A crash between the store and the acknowledgement brings a repeat, which its receipt turns away.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from dostavka import topology
from dostavka.backoff import Backoff
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.intake import storing
from dostavka.intake.arrivals import unpack
from dostavka.intake.connector import Connector, discard
from dostavka.intake.gathering import time_to_gather
from dostavka.intake.room import room
from dostavka.store import dropped, registry
from dostavka.store.database import LibraryConnection
from dostavka.store.records import Arrival
from dostavka.transports.port import Consumer, Incoming, TopologyLost
from dostavka.transports.resent import admit_resent

log = logging.getLogger("dostavka")

LEASE = 8.0
"""Seconds for which one process has the right to read another system's queue."""
REDECLARE = 60.0
"""A deleted exchange takes its bindings with it and tells no consumer, so queues are declared this often."""
KEEP_UNSTORED = 30.0
"""Seconds for which a reader of another system's queue keeps its connection while its store fails."""

_IDLE = 1.0
_WAIT_FOR_ROOM = 0.25
_WAIT_FOR_CONNECTOR = 0.02
# Nothing that follows a gap is stored until every process has had time to see that it must wait for history.
_WAIT_FOR_DISPATCHERS = 1.5

Stored = Callable[[str, list[Arrival], int], None]
"""Is told of each committed batch: its subscription, its messages, and how many of them were new."""


class Feed:
    def __init__(
        self,
        service: Declaration,
        subscription: Subscription,
        connection: LibraryConnection,
        connector: Connector,
        wake: threading.Event,
        outage: str | None,
        stored: Stored,
    ) -> None:
        self.backoff = Backoff(f"{service.name} intake of {subscription.name}", outage)
        self._service = service
        self._subscription = subscription
        self._name = subscription.queue_name
        self._routes = subscription.routes
        self._is_foreign = subscription.foreign_queue is not None
        self._connection = connection
        self._connector = connector
        self._wake_intake = wake
        self._stored = stored

        self._has_news = True
        self._resting_until = 0.0
        self._look_at = 0.0

        self._consumer: Consumer | None = None
        self._attempt: Future[Consumer | None] | None = None
        self._declare_at = 0.0 if outage else time.monotonic() + REDECLARE

        self._unstored: list[Incoming] = []
        self._taken_at = 0.0
        self._owes_ack = False
        self._room = 0
        self._wait_for_room = _WAIT_FOR_ROOM

        self._reader_id = secrets.token_hex(8)
        self._has_lease = False
        self._renew_at = 0.0

    @property
    def due_at(self) -> float:
        """When the next step is due, by the monotonic clock."""
        return self._resting_until if self._has_news else max(self._resting_until, self._look_at)

    def step(self) -> None:
        """Store one batch, without waiting for the broker. A failure is noted and tried again later."""
        self._has_news = False
        try:
            wait = self._step()
        except Exception as error:
            wait = 0.0
            self._resting_until = time.monotonic() + self.backoff.failed(error)
            if not self._keeps_connection():
                self.disconnect()  # a process in better health can take the queue
                self._declare_at = 0.0
        self._look_at = time.monotonic() + wait

    def _step(self) -> float:
        # A batch that could not be stored comes first. Until it is, a new connection would only
        # fetch messages to give them back, and another system's queue may delete them for that.
        if self._unstored:
            self._store()
        if not self._may_read():
            self.disconnect()
            self.backoff.worked()
            return _IDLE
        wait = self._keep_connected()
        if self._consumer is None:
            return wait

        # 1. Take what has arrived.
        self._unstored = self._consumer.take(0)
        # 2. Store it. An acknowledgement before the commit could lose it.
        if self._unstored:
            self._taken_at = time.monotonic()
            self._resting_until = self._taken_at + time_to_gather(self._unstored, self._consumer.prefetch)
            self._store()
        self.backoff.worked()
        # 3. Acknowledge it. While the inbox is full we do not, so the broker stops at the prefetch limit.
        #    All that it has sent is stored by then, and it does no harm if the broker takes that back.
        if self._owes_ack:
            if not self._has_room():
                return min(wait, self._wait_for_room)
            self._consumer.ack()
            self._owes_ack = False
        return wait

    def _store(self) -> None:
        arrivals, skipped = [], 0
        for delivery in self._unstored:
            found, skipped_here = unpack(self._subscription, delivery.body, delivery.properties)
            arrivals += self._admitted(delivery, found)
            skipped += skipped_here
        new = storing.store(self._connection, self._name, arrivals)
        self._room -= new
        self._stored(self._name, arrivals, new)
        if skipped:
            self._connection.run(dropped.add, self._name, skipped)
        count = len(self._unstored)
        self._unstored = []
        self._owes_ack = True
        self._service.wakeups.signal(self._service.database, self._name)
        if self._service.observer is not None:
            self._service.observer.received(self._name, count)

    def _admitted(self, delivery: Incoming, arrivals: list[Arrival]) -> list[Arrival]:
        """Those of a delivery's inbox rows that are to be stored."""
        for arrival in arrivals:
            if arrival.reason:
                log.error("%s: a message is set aside as %s: %s", self._name, arrival.id, arrival.error)
        headers = delivery.properties.get("headers")
        if not headers:
            return arrivals
        namespace = self._subscription.namespace
        oldest = self._service.database.dialect.time() - self._service.retention.receipts
        return [one for one in arrivals if admit_resent(one, headers, namespace, self._routes, oldest)]

    def _has_room(self) -> bool:
        if self._room <= 0:
            started = time.monotonic()
            self._room = self._connection.run(room, self._name, self._service.backlog)
            self._wait_for_room = min(max(_WAIT_FOR_ROOM, 10 * (time.monotonic() - started)), _IDLE)
        return self._room > 0

    def _may_read(self) -> bool:
        """Another system's queue may feed all its consumers at once, so a lease leaves it only one."""
        if not self._is_foreign:
            return True
        now = time.monotonic()
        if now >= self._renew_at:
            self._has_lease = self._connection.run(registry.lease_intake, self._name, self._reader_id, LEASE)
            self._renew_at = now + LEASE / 8
        return self._has_lease

    def _keep_connected(self) -> float:
        """Start or finish an attempt to declare and consume. Return the seconds until the next look."""
        declare = time.monotonic() >= self._declare_at
        consume = self._consumer is None
        if self._attempt is None and (declare or consume):
            if self._connector.is_busy:
                return _WAIT_FOR_CONNECTOR
            queue = self._connection.run(topology.recorded_queue, self._subscription)
            self._attempt = self._connector.start(queue, self._wake, declare=declare, consume=consume)
        if self._attempt is not None and self._attempt.done():
            attempt, self._attempt = self._attempt, None
            try:
                self._consumer = attempt.result() or self._consumer
            except TopologyLost as lost:
                self._connection.run(topology.record_gap, self._subscription, lost)
                if self._subscription.waits_for_history:
                    self._resting_until = time.monotonic() + _WAIT_FOR_DISPATCHERS
                return 0
            self._connection.run(topology.record_declared, self._subscription)
            self._declare_at = math.inf if self._is_foreign else time.monotonic() + REDECLARE
        return _IDLE

    def _wake(self) -> None:
        """From any thread."""
        self._has_news = True
        self._wake_intake.set()

    def _keeps_connection(self) -> bool:
        """Each lost connection counts against a queue's delivery limit, which only our own queues lift."""
        is_recent = time.monotonic() - self._taken_at < KEEP_UNSTORED
        return self._is_foreign and bool(self._unstored) and is_recent

    def disconnect(self) -> Consumer | None:
        """Start to close the consumer, and return it. What is unacknowledged goes back to the queue."""
        if self._attempt is not None:
            discard(self._attempt)
            self._attempt = None
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close(wait=False)
        self._room = 0  # another process may fill the inbox meanwhile
        return consumer
