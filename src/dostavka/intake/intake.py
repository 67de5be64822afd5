"""Intake: stores what the broker delivers in the inbox, and only then acknowledges it.

The broker feeds one consumer of a queue at a time, so the inbox's numbers follow the queue's order.
A crash between the store and the acknowledgement brings a repeat, which its receipt turns away.
"""

import logging
import secrets
import time
from typing import Any

from dostavka import topology
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.intake.arrivals import identify
from dostavka.store import inbox, registry
from dostavka.store.database import Link
from dostavka.store.records import Arrival
from dostavka.transports.port import Broker, Consumer
from dostavka.transports.resent import admit_resent

log = logging.getLogger("dostavka")

LEASE = 8.0
REDECLARE = 60.0
# Small batches start at least this far apart: the first after a pause is stored at once, and a fast
# trickle does not cost a transaction for each message at every later stage.
_GATHER = 0.008
_WORTH_STORING = 200


class Intake:
    def __init__(self, service: Declaration, subscription: Subscription, link: Link, broker: Broker) -> None:
        self._service = service
        self._subscription = subscription
        self._routes = subscription.routes
        self._link = link
        self._broker = broker
        self._declare_at = 0.0
        self._room = 0
        self._storing = False
        self._id = secrets.token_hex(8)
        self._renew_at = 0.0
        self._standing_by = False
        self.consumer: Consumer | None = None

    def step(self) -> float:
        """Store one batch. Return the seconds to wait before the next step."""
        try:
            return self._step()
        except Exception:
            self.disconnect()  # what is not stored goes back to the queue, for this process or another
            raise

    def _may_read(self) -> bool:
        """Another system's queue may feed all its consumers at once, so a lease leaves it only one."""
        if self._subscription.foreign_queue is not None and (now := time.monotonic()) >= self._renew_at:
            name = self._subscription.queue_name
            self._standing_by = not self._link.run(registry.lease_intake, name, self._id, LEASE)
            self._renew_at = now + LEASE / 8
        return not self._standing_by

    def _step(self) -> float:
        if not self._may_read():
            self.disconnect()
            return LEASE / 8
        name, backlog = self._subscription.queue_name, self._service.backlog
        consumer = self.consumer
        if consumer is None or time.monotonic() >= self._declare_at:
            # Again now and then: a deleted exchange takes its bindings with it, and tells no consumer.
            topology.declare(self._broker, self._link, self._subscription)
            self._declare_at = time.monotonic() + REDECLARE
            self.consumer = consumer or self._broker.consumer(self._subscription.queue)
            return 0
        if self._room <= 0:
            self._room = backlog - self._link.run(inbox.runnable, name, backlog)
            if self._room <= backlog // 10:
                self._room = 0
                consumer.ack()  # nothing is due, but it raises if the connection or the queue has gone
                return 0.25
        self._storing = False
        if deliveries := consumer.take(1.0):
            self._storing, started = True, time.monotonic()
            arrivals = [self._arrival(delivery.body, delivery.properties) for delivery in deliveries]
            stored = self._link.run(inbox.receive, name, [arrival for arrival in arrivals if arrival])
            self._service.wakeups.signal(self._service.database, name)
            consumer.ack()
            self._room -= stored
            if self._service.observer is not None:
                self._service.observer.received(name, len(deliveries))
            if len(deliveries) < _WORTH_STORING:
                return started + _GATHER - time.monotonic()
        return 0

    def _arrival(self, body: bytes, properties: dict[str, Any]) -> Arrival | None:
        arrival = identify(self._subscription, body, properties)
        if arrival.reason:
            log.error(
                "%s: a message is set aside as %s: %s",
                self._subscription.queue_name,
                arrival.id,
                arrival.error,
            )
        if headers := properties.get("headers"):
            oldest = self._service.database.dialect.time() - self._service.retention.receipts
            return admit_resent(arrival, headers, self._subscription.namespace, self._routes, oldest)
        return arrival

    def interrupt(self) -> None:
        """From another thread, end a wait for deliveries. A batch that is being stored is still acknowledged."""
        if not self._storing:
            self.disconnect()

    def disconnect(self) -> None:
        consumer, self.consumer = self.consumer, None
        if consumer is not None:
            consumer.close()
