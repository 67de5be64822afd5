"""The broker: a list of nodes, and a connection of its own for every job."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from dostavka.errors import BrokerUnavailable, ConfigurationError
from dostavka.transports.port import Binding, Declared, Owner, Queue, QueueState, TopologyLost
from dostavka.transports.rabbitmq import frames
from dostavka.transports.rabbitmq.checkpoints import CHECKPOINT, RabbitCheckpoints
from dostavka.transports.rabbitmq.connection import Connection
from dostavka.transports.rabbitmq.consumer import RabbitConsumer
from dostavka.transports.rabbitmq.io_thread import SharedIOThread
from dostavka.transports.rabbitmq.nodes import parse_url
from dostavka.transports.rabbitmq.publisher import RabbitPublisher
from dostavka.transports.rabbitmq.topology import Topology, missing_queue

log = logging.getLogger("dostavka")

T = TypeVar("T")

SETTLE = 1.5
"""RabbitMQ saves a new quorum queue's name a moment late, and a crash before then loses the queue with
its confirmed messages. So nothing is routed to one for this many seconds."""


class RabbitMQ:
    """`urls` are the nodes of one cluster. `name` labels the connections in the broker's own tools."""

    def __init__(
        self, urls: Sequence[str], namespace: str, *, name: str = "", confirm_timeout: float = 15.0
    ) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        if not urls:
            raise ConfigurationError("The list of broker URLs is empty; give one URL for each node")
        if not 0 < confirm_timeout < math.inf:
            raise ConfigurationError(f"confirm_timeout is {confirm_timeout}; give seconds above zero")
        self._nodes = [
            parse_url(url, f"Broker URL {number}" if len(urls) > 1 else "The broker URL")
            for number, url in enumerate(urls, 1)
        ]
        self._namespace = namespace
        self._name = name or namespace
        self._confirm_timeout = confirm_timeout
        self._first = 0
        self._io = SharedIOThread()

    def __str__(self) -> str:
        return ", ".join(map(str, self._nodes))

    def __repr__(self) -> str:
        return f"<RabbitMQ {self}>"

    def publisher(self) -> RabbitPublisher:
        def publish(connection: Connection) -> RabbitPublisher:
            return RabbitPublisher(connection, self._namespace, self._confirm_timeout)

        return self._start("publisher", publish)

    def consumer(self, queue: Queue, wake: Callable[[], None] = lambda: None) -> RabbitConsumer:
        def consume(connection: Connection) -> RabbitConsumer:
            if not queue.owned:  # our own queues feed one consumer at a time by themselves
                Topology(connection).lock_for_reading(self._namespace, queue.name)
            return RabbitConsumer(connection, queue, wake)

        return self._start(f"consumer of {queue.name}", consume)

    def checkpoints(self) -> RabbitCheckpoints:
        return self._start("checkpoints", RabbitCheckpoints)

    def declare(self, *queues: Queue, take_over: bool = False) -> None:
        with self._connect("setup") as connection:
            topology = Topology(connection)
            owned = [queue for queue in queues if queue.owned]
            states = {queue.name: topology.inspect(queue.name) for queue in queues}

            # 1. Look for what has been deleted, before declaring it again hides that.
            if lost := {queue.name for queue in owned if self._is_lost(topology, queue, states[queue.name])}:
                raise TopologyLost(lost)

            # 2. Declare. A queue's owner is settled first, so that a stranger changes nothing.
            topology.declare_exchange(self._namespace)
            for queue in owned:
                if queue.declared is Declared.WATCHED and not topology.has_owner(queue.name):
                    log.warning(
                        "%s: the exchange that names its owner had been deleted; restoring it", queue.name
                    )
                if queue.owner is not None:
                    topology.claim(queue.name, queue.owner, states[queue.name], take_over)
                topology.declare_queue(queue.name)
                topology.watch_exchange(self._namespace, queue.name)
                topology.declare_spare(queue.name)
            if any(states[queue.name] is None for queue in owned):
                time.sleep(SETTLE)

            # 3. Bind. Ours first, so that a missing foreign exchange or queue costs none of our own messages.
            bindings = [(queue.name, binding) for queue in owned for binding in queue.bindings]
            for name, binding in sorted(bindings, key=lambda each: each[1].exchange != self._namespace):
                topology.bind(name, binding)
            for queue in owned:
                for exchange in _foreign_exchanges(queue, self._namespace):
                    topology.watch_foreign_exchange(exchange, queue.name)
            for queue in queues:
                if not queue.owned and states[queue.name] is None:
                    raise missing_queue(queue.name, owned=False)

    def _is_lost(self, topology: Topology, queue: Queue, state: QueueState | None) -> bool:
        foreign = _foreign_exchanges(queue, self._namespace)
        if queue.declared is Declared.NOTHING:
            # Its gap has been recorded. An exchange that is still missing must not be reported again.
            for exchange in foreign:
                topology.forget_foreign_exchange(exchange, queue.name)
            return False
        if state is None:
            return True
        if queue.declared is not Declared.WATCHED:
            return False
        if not topology.is_watching(queue.name) or not topology.has_spare(queue.name):
            return True
        return any(topology.has_lost_foreign_exchange(exchange, queue.name) for exchange in foreign)

    def verify(self, queue: Queue | None = None) -> None:
        with self._connect("status") as connection:
            Topology(connection).verify(self._namespace, queue)

    def unbind(self, queue: str, bindings: Sequence[Binding]) -> None:
        if bindings:
            with self._connect("setup") as connection:
                Topology(connection).unbind(queue, bindings)

    def is_owner(self, queue: Queue) -> bool:
        with self._connect("setup") as connection:
            return queue.owner is not None and Topology(connection).is_owner(queue.name, queue.owner)

    def hand_over(self, queue: str, owner: Owner) -> None:
        with self._connect("setup") as connection:
            topology = Topology(connection)
            topology.claim(queue, owner, topology.inspect(queue), take_over=True)

    def delete(self, queue: Queue) -> None:
        with self._connect("setup") as connection:
            topology = Topology(connection)
            topology.delete_queue(queue.name)
            topology.delete_queue(CHECKPOINT.format(queue=queue.name))
            for exchange in _foreign_exchanges(queue, self._namespace):
                topology.forget_foreign_exchange(exchange, queue.name)
            topology.delete_markers(queue.name)

    def inspect(self, queue: str) -> QueueState | None:
        with self._connect("status") as connection:
            return Topology(connection).inspect(queue)

    def alarm(self) -> str | None:
        with self._connect("status") as connection:
            # The broker tells only those who publish. It then either says so or answers the next request.
            channel = connection.channel()
            channel.write(frames.unfinished_publish(channel.number))
            answered = connection.open_channel()
            connection.expect(lambda: connection.blocked or answered, "new channel")
            return connection.blocked

    def _start(self, purpose: str, build: Callable[[Connection], T]) -> T:
        connection = self._connect(purpose)
        try:
            return build(connection)
        except BaseException:
            connection.close()
            raise

    def _connect(self, purpose: str) -> Connection:
        first, failures = self._first, []
        for step in range(len(self._nodes)):
            index = (first + step) % len(self._nodes)
            try:
                name = f"{self._name}: {purpose}"
                return Connection(self._nodes[index], name, self._io, partial(self._pass_over, index))
            except BrokerUnavailable as error:
                failures.append(str(error))
        raise BrokerUnavailable(". ".join(failures))

    def _pass_over(self, index: int) -> None:
        """A node that fails, even after it has accepted a connection, is the last to be tried next time."""
        if self._first == index:
            self._first = (index + 1) % len(self._nodes)


def _foreign_exchanges(queue: Queue, namespace: str) -> list[str]:
    return sorted({binding.exchange for binding in queue.bindings} - {namespace})
