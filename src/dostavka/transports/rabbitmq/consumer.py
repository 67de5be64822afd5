"""Deliveries from one queue, in order and in bounded memory."""

from collections.abc import Callable

from dostavka.transports.port import Incoming, Queue
from dostavka.transports.rabbitmq import frames
from dostavka.transports.rabbitmq.connection import ChannelError, Connection
from dostavka.transports.rabbitmq.properties import decode
from dostavka.transports.rabbitmq.topology import check_names, is_missing, missing_queue, objection

TAKE_COUNT = 1000
TAKE_BYTES = 8 * 2**20
BUFFER_BYTES = 2 * TAKE_BYTES
# At its consumer timeout RabbitMQ 4.3 gives only the overdue deliveries to the next consumer, whose later
# ones then overtake those that we still hold. So we ask for the longest time that its timers allow.
# Another system's queue may be a classic one, which refuses the argument. It has no next consumer.
ARGUMENTS = {"x-consumer-timeout": 2**32 - 1}


class RabbitConsumer:
    def __init__(self, connection: Connection, queue: Queue, wake: Callable[[], None]) -> None:
        check_names(queue.name)
        self.prefetch = connection.node.prefetch
        self._connection = connection
        self._queue = queue.name
        self._taken_bytes = 0
        self._taken_tag = 0
        self._acked_tag = 0
        self._paused = False
        self._wake = wake
        self._has_woken = False
        self._channel = channel = connection.channel()
        connection.soon(lambda: channel.raw.add_on_cancel_callback(self._cancelled))
        arguments = ARGUMENTS if queue.owned else None
        try:
            channel.call("basic_qos", prefetch_count=self.prefetch)
            channel.call(
                "basic_consume",
                queue.name,
                lambda *_: None,
                consumer_tag="dostavka",
                arguments=arguments,
            )
        except ChannelError as error:
            if is_missing(error, "queue"):
                raise missing_queue(queue.name, queue.owned) from None
            raise objection(connection, error, "queue", queue.name) from None
        connection.on_read = self._watch
        connection.on_end = wake
        connection.soon(self._watch)

    def take(self, timeout: float) -> list[Incoming]:
        connection = self._connection
        arrived = connection.reader.messages
        with connection.lock:
            if not connection.wait(lambda: arrived, timeout):
                return []
            count = size = 0
            for _, properties, body in arrived:
                more = len(properties) + len(body)
                if count == TAKE_COUNT or (count and size + more > TAKE_BYTES):
                    break
                count += 1
                size += more
            taken = arrived[:count]
            del arrived[:count]
            self._taken_bytes += size
            self._has_woken = False
            self._announce()
            if self._paused and not self._is_full():
                self._paused = False
                connection.soon(connection.stream.resume_reading)
        self._taken_tag = frames.delivery_tag(taken[-1][0])
        address = frames.delivered_to
        return [Incoming(body, decode(address(method), properties)) for method, properties, body in taken]

    def ack(self) -> None:
        self._connection.check()
        if self._taken_tag > self._acked_tag:  # Acknowledging a tag twice closes the channel.
            self._acked_tag = self._taken_tag
            self._channel.write(frames.ack_up_to(self._channel.number, self._acked_tag))

    def close(self, wait: bool = True) -> None:
        self._connection.close(wait)

    def _announce(self) -> None:
        """Wake the taker once for all that waits, and not again for each read from the socket."""
        if self._connection.reader.messages and not self._has_woken:
            self._has_woken = True
            self._wake()

    def _is_full(self) -> bool:
        return self._connection.reader.message_bytes - self._taken_bytes >= BUFFER_BYTES

    # The rest runs on the I/O thread.

    def _watch(self) -> None:
        with self._connection.lock:
            self._announce()
            if error := self._channel.error:
                self._connection.abandon(f"closed the channel that consumes {self._queue!r} ({error})")
            elif self._is_full():  # Prefetch bounds only the count, so TCP has to hold the rest back.
                self._paused = True
                self._connection.stream.pause_reading()

    def _cancelled(self, _: object) -> None:
        self._connection.abandon(
            f"cancelled the consumer of {self._queue!r}: "
            "the queue was deleted, its node went down, or deliveries stayed unacknowledged for too long"
        )
