"""The broker: a list of nodes, and a connection of its own for every job."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from dostavka.errors import BrokerUnavailable, ConfigurationError
from dostavka.transports.port import Binding, Queue, QueueState, TopologyLost
from dostavka.transports.rabbitmq import frames
from dostavka.transports.rabbitmq.consumer import Consumer
from dostavka.transports.rabbitmq.io_thread import SharedIOThread
from dostavka.transports.rabbitmq.link import Link
from dostavka.transports.rabbitmq.nodes import parse_url
from dostavka.transports.rabbitmq.publisher import Publisher
from dostavka.transports.rabbitmq.topology import Topology, missing_queue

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

    def publisher(self) -> Publisher:
        return self._start("publisher", lambda link: Publisher(link, self._namespace, self._confirm_timeout))

    def consumer(self, queue: Queue, wake: Callable[[], None] = lambda: None) -> Consumer:
        return self._start(f"consumer of {queue.name}", lambda link: Consumer(link, queue, wake))

    def declare(self, *queues: Queue) -> None:
        with self._connect("setup") as link:
            topology = Topology(link)
            missing = [queue for queue in queues if topology.inspect(queue.name) is None]
            if lost := {queue.name: "queue" for queue in missing if queue.was_declared}:
                raise TopologyLost(lost)
            topology.declare_exchange(self._namespace)
            owned = [queue for queue in queues if queue.owned]
            for queue in owned:
                topology.declare_queue(queue.name)
            if any(queue.owned for queue in missing):
                time.sleep(SETTLE)
            # Ours first, so that a missing foreign exchange or queue costs none of our own messages.
            bindings = [(queue.name, binding) for queue in owned for binding in queue.bindings]
            for name, binding in sorted(bindings, key=lambda each: each[1].exchange != self._namespace):
                topology.bind(name, binding)
            for queue in missing:
                if not queue.owned:
                    raise missing_queue(queue.name, owned=False)

    def verify(self, queue: Queue | None = None) -> None:
        with self._connect("status") as link:
            Topology(link).verify(self._namespace, queue)

    def unbind(self, queue: str, bindings: Sequence[Binding]) -> None:
        if bindings:
            with self._connect("setup") as link:
                Topology(link).unbind(queue, bindings)

    def inspect(self, queue: str) -> QueueState | None:
        with self._connect("status") as link:
            return Topology(link).inspect(queue)

    def alarm(self) -> str | None:
        with self._connect("status") as link:
            # The broker tells only those who publish. It then either says so or answers the next request.
            channel = link.channel()
            channel.write(frames.unfinished_publish(channel.number))
            answered = link.open_channel()
            link.expect(lambda: link.blocked or answered, "new channel")
            return link.blocked

    def _start(self, purpose: str, build: Callable[[Link], T]) -> T:
        link = self._connect(purpose)
        try:
            return build(link)
        except BaseException:
            link.close()
            raise

    def _connect(self, purpose: str) -> Link:
        first, failures = self._first, []
        for step in range(len(self._nodes)):
            index = (first + step) % len(self._nodes)
            try:
                name = f"{self._name}: {purpose}"
                return Link(self._nodes[index], name, self._io, partial(self._pass_over, index))
            except BrokerUnavailable as error:
                failures.append(str(error))
        raise BrokerUnavailable(". ".join(failures))

    def _pass_over(self, index: int) -> None:
        """A node that fails, even after it has accepted a connection, is the last to be tried next time."""
        if self._first == index:
            self._first = (index + 1) % len(self._nodes)
