"""Takes the copies of answers from the broker, and keeps them in the sender's database.

It runs beside the relay, which every sender has, with or without handlers. A service that has never sent a
command has no queue for answers, and this then does nothing.
"""

import logging
import time
from collections.abc import Callable, Sequence

from dostavka.declarations.declaration import Declaration
from dostavka.errors import TopologyError, summary
from dostavka.store import answers as kept_answers
from dostavka.store.database import LibraryConnection
from dostavka.store.records import Outgoing
from dostavka.transports import answers
from dostavka.transports.port import Binding, Broker, Consumer, Queue

log = logging.getLogger("dostavka")

_IDLE = 1.0
_REDECLARE = 60.0
"""A deleted exchange takes its bindings with it and tells no consumer, so the queue is declared this often."""


class AnswerIntake:
    """One thread steps it. The relay's thread calls `notice`."""

    def __init__(
        self,
        service: Declaration,
        broker: Broker,
        connection: LibraryConnection,
        relay_leads: Callable[[], bool],
    ) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Makes the next step come at once."""
        self._service = service
        self._broker = broker
        self._connection = connection
        self._relay_leads = relay_leads
        binding = Binding(service.namespace, answers.routing_key(service.stored_name))
        self._queue = Queue(answers.queue_name(service.full_name), (binding,))
        self._is_needed = False
        self._has_looked = False
        self._has_warned = False
        self._declare_at = 0.0
        self._consumer: Consumer | None = None

    def notice(self, relays_connection: LibraryConnection, claimed: Sequence[Outgoing]) -> None:
        """Start to work once the relay meets a command that asks for a copy of its answer."""
        if not self._is_needed and any(answers.COPY_TO in (one.headers_json or "") for one in claimed):
            # Before the command leaves, so that the next relay collects its answer if this one dies.
            relays_connection.run(kept_answers.note_queue, self._service.full_name)
            self._is_needed = True
            self.wake()

    def step(self) -> float:
        """Keep one batch. Return the seconds until the next step."""
        if not self._is_needed and not self._has_inherited_queue():
            return _IDLE
        try:
            self._keep_batch()
        except TopologyError as error:
            # A broker user who may only publish can send commands. That must not make the process unready.
            self.close()
            if not self._has_warned:
                log.warning("%s cannot wait for answers: %s", self._service.name, summary(error))
            self._declare_at = 0.0
            pause, self._has_warned = _REDECLARE if self._has_warned else _IDLE, True
            return pause
        except Exception:
            self.close()  # what is not acknowledged goes back, to a process in better health
            self._declare_at = 0.0
            raise
        return _IDLE

    def _has_inherited_queue(self) -> bool:
        """An earlier relay may have sent commands whose answers are still to come."""
        if not self._relay_leads():
            self._has_looked = False
        elif not self._has_looked:
            if self._connection.run(kept_answers.has_queue, self._service.full_name):
                self._is_needed = True
            self._connection.close()
            self._has_looked = True
        return self._is_needed

    def _keep_batch(self) -> None:
        service = self._service
        if time.monotonic() >= self._declare_at:
            # Until the queue is bound, the owners keep the copies as unrouted, so none is missed.
            self._broker.declare(self._queue)
            self._declare_at = time.monotonic() + _REDECLARE
        if self._consumer is None:
            self._consumer = self._broker.consumer(self._queue, self.wake)
        consumer = self._consumer
        deliveries = consumer.take(0)
        if not deliveries:
            return
        # One byte over the limit is enough for the reader to refuse it, and any database can store that much.
        limit = service.max_size + 1
        found = [answers.to_keep(service.full_name, one.body[:limit], one.properties) for one in deliveries]
        self._connection.run(kept_answers.keep, [answer for answer in found if answer])
        service.wakeups.announce(service.database, answers.signal(service.full_name))
        consumer.ack()
        self.wake()  # a batch is bounded, so more may have arrived already

    def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close(wait=False)
