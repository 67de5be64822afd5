"""The transport port in memory, doing on demand everything that the port allows a broker to do."""

import contextlib

from dostavka.errors import BrokerUnavailable
from dostavka.transports.port import CONFIRMED, UNROUTED, Fate, Incoming, Outcome, QueueState
from tests.model.actors import current, point

MISHAPS = ("nack", "nack but keep", "refuse", "lose", "lose the confirm")


class Broker:
    def __init__(self, prefetch):
        self.prefetch = prefetch
        self.queues = {}
        self.bindings = {}
        self.consumers = {}
        self.history = []
        self.mishaps = []
        """What happens to the next messages that are published. None lets one pass."""

    def declare(self, *queues, take_over=False):
        for queue in queues:
            point()
            self.queues.setdefault(queue.name, [])
            self.bindings[queue.name] = {binding.routing_key for binding in queue.bindings}

    def inspect(self, name):
        return QueueState(len(self.queues[name]), 0) if name in self.queues else None

    def publisher(self):
        return Publisher(self)

    def consumer(self, queue, wake):
        consumer = Consumer(self, queue.name)
        self.consumers.setdefault(queue.name, []).append(consumer)
        return consumer

    def repeat(self, index):
        if self.history:
            name, delivery = self.history[index % len(self.history)]
            self.queues[name].append(delivery)

    def disconnect(self, actors=None):
        for consumers in self.consumers.values():
            consumers[:] = [one for one in consumers if actors is not None and one.owner not in actors]

    def accept(self, message):
        mishap = self.mishaps.pop(0) if self.mishaps else None
        names = [name for name, routes in self.bindings.items() if message.route in routes]
        for name in names if mishap in (None, "nack but keep", "lose the confirm") else ():
            delivery = Incoming(message.body, {"content_type": message.content_type})
            self.queues[name].append(delivery)
            self.history.append((name, delivery))
        if mishap is None:
            return CONFIRMED if names else UNROUTED
        if mishap.startswith("lose"):
            raise BrokerUnavailable(mishap)
        return Outcome(Fate.REFUSED if mishap == "refuse" else Fate.NACKED, mishap)


def cut_point():
    if point():
        raise BrokerUnavailable("the connection was cut")


class Publisher:
    keeps_order = False
    is_lost = False
    problem = None

    def __init__(self, broker):
        self._broker = broker

    def send(self, messages, then=()):
        outcomes = self._send_wave(messages)
        if then and set(outcomes) == {CONFIRMED}:
            with contextlib.suppress(BrokerUnavailable):
                outcomes += self._send_wave(then[0])
        return outcomes

    def _send_wave(self, messages):
        outcomes = []
        for message in messages:
            cut_point()
            outcomes.append(self._broker.accept(message))
        cut_point()
        return outcomes

    def close(self):
        pass


class Consumer:
    """The oldest of a queue's consumers is the active one. Messages stay in the queue until acknowledged."""

    def __init__(self, broker, name):
        self.owner = current()
        self._broker = broker
        self.prefetch = broker.prefetch
        self._name = name
        self._taken = 0

    def _is_active(self):
        cut_point()
        if self not in (consumers := self._broker.consumers[self._name]):
            raise BrokerUnavailable("the broker closed the connection")
        return consumers[0] is self

    def take(self, timeout):
        if not self._is_active():
            return []
        found = self._broker.queues[self._name][self._taken : self._taken + self._broker.prefetch]
        self._taken += len(found)
        return found

    def ack(self):
        self._is_active()
        del self._broker.queues[self._name][: self._taken]
        self._taken = 0

    def close(self, wait=True):
        if self in (consumers := self._broker.consumers[self._name]):
            consumers.remove(self)
