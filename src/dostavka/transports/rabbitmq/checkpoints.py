"""Keeps each subscription's checkpoint as the only message of a small queue beside its own."""

from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dostavka.errors import BrokerUnavailable
from dostavka.transports.port import Checkpoint
from dostavka.transports.rabbitmq import frames
from dostavka.transports.rabbitmq.compat import pika
from dostavka.transports.rabbitmq.connection import Channel, ChannelError, Connection
from dostavka.transports.rabbitmq.topology import Topology, objection

# The name of a queue, and of the exchange that leads to it. The default exchange would need a permission
# outside the namespace.
CHECKPOINT = "{queue}.dostavka-checkpoint"
_ARGUMENTS = {
    # A quorum queue would flush to disk on every node for each checkpoint.
    "x-queue-type": "classic",
    # A new message pushes the old one out.
    "x-max-length": 1,
    # That of a subscription which no longer runs goes by itself, after 30 days.
    "x-expires": 30 * 86_400_000,
}
_JSON = TypeAdapter(Checkpoint)


class RabbitCheckpoints(Topology):
    """It needs a connection of its own: an alarm blocks one that publishes, acknowledgements and all."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._declared: set[str] = set()

    @property
    def is_lost(self) -> bool:
        return self._connection.failure is not None

    def read(self, subscription: str) -> Checkpoint | None:
        name = CHECKPOINT.format(queue=subscription)
        if name not in self._declared:
            self._declare(name)
        self._request(name, lambda channel: channel.write(frames.get(channel.number, name)))
        with self._connection.lock:
            fetched = self._connection.reader.messages[:]
            self._connection.reader.messages.clear()
        if not fetched:
            self._declared.discard(name)  # it is new, or its exchange has been deleted
            return None
        method, _, body = fetched[-1]
        self._request(name, lambda channel: channel.raw.basic_reject(frames.got_tag(method), requeue=True))
        try:
            return _JSON.validate_json(body)
        except ValidationError:  # somebody else's message, which the next checkpoint pushes out
            return None

    def write(self, subscription: str, checkpoint: Checkpoint) -> None:
        name = CHECKPOINT.format(queue=subscription)
        if name not in self._declared:
            self._declare(name)
        body = _JSON.dump_json(checkpoint)
        properties = pika.BasicProperties(content_type="application/json", delivery_mode=2)
        self._request(name, lambda channel: channel.raw.basic_publish(name, "", body, properties))

    def close(self) -> None:
        self._connection.close()

    def _declare(self, name: str) -> None:
        self._refuse_if_blocked()
        try:
            self._call("queue_declare", name, durable=True, arguments=_ARGUMENTS)
            self._call("exchange_declare", name, exchange_type="fanout", durable=True, auto_delete=True)
            self._call("queue_bind", name, name, "")
        except ChannelError as error:
            raise objection(self._connection, error, "queue", name) from None
        self._declared.add(name)

    def _request(self, name: str, send: Callable[[Channel], object]) -> None:
        """Send what has no reply of its own, and wait until the broker has dealt with it."""
        self._refuse_if_blocked()
        connection, channel = self._connection, self._open_channel()
        replies: list[Any] = []

        def request() -> None:
            if channel.raw.is_open:
                send(channel)
                # A channel works in order, so the reply to any later request will do.
                channel.raw.basic_qos(prefetch_count=1, callback=replies.append)

        connection.soon(request)
        connection.expect(lambda: replies or channel.error or connection.blocked, "reply")
        if channel.error:
            self._declared.discard(name)
            raise objection(connection, channel.error, "queue", name)
        self._refuse_if_blocked()

    def _refuse_if_blocked(self) -> None:
        if reason := self._connection.blocked:
            raise BrokerUnavailable(f"blocked: {reason}")
