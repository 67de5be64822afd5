"""Deliveries from one queue, in order and in bounded memory."""

from collections.abc import Callable

from dostavka.transports.port import Incoming, Queue
from dostavka.transports.rabbitmq import frames
from dostavka.transports.rabbitmq.link import ChannelError, Link
from dostavka.transports.rabbitmq.properties import decode
from dostavka.transports.rabbitmq.topology import check_names, is_missing, missing_queue, objection

PREFETCH = 2000
TAKE_COUNT = 1000
TAKE_BYTES = 8 * 2**20
BUFFER_BYTES = 2 * TAKE_BYTES


class Consumer:
    def __init__(self, link: Link, queue: Queue, wake: Callable[[], None]) -> None:
        check_names(queue.name)
        self._link = link
        self._queue = queue.name
        self._taken_bytes = self._taken_tag = self._acked_tag = 0
        self._paused = False
        self._wake = wake
        self._has_woken = False
        self._channel = channel = link.channel()
        link.soon(lambda: channel.raw.add_on_cancel_callback(self._cancelled))
        try:
            channel.call("basic_qos", prefetch_count=PREFETCH)
            channel.call("basic_consume", queue.name, lambda *_: None, consumer_tag="dostavka")
        except ChannelError as error:
            if is_missing(error, "queue"):
                raise missing_queue(queue.name, queue.owned) from None
            raise objection(link, error, "queue", queue.name) from None
        link.on_read = self._watch
        link.on_end = wake
        link.soon(self._watch)

    def take(self, timeout: float) -> list[Incoming]:
        link = self._link
        arrived = link.reader.messages
        with link.lock:
            if not link.wait(lambda: arrived, timeout):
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
                link.soon(link.stream.resume_reading)
        self._taken_tag = frames.delivery_tag(taken[-1][0])
        address = frames.delivered_to
        return [Incoming(body, decode(address(method), properties)) for method, properties, body in taken]

    def ack(self) -> None:
        self._link.check()
        if self._taken_tag > self._acked_tag:  # Acknowledging a tag twice closes the channel.
            self._acked_tag = self._taken_tag
            self._channel.write(frames.ack_up_to(self._channel.number, self._acked_tag))

    def close(self, wait: bool = True) -> None:
        self._link.close(wait)

    def _announce(self) -> None:
        """Wake the taker once for all that waits, and not again for each read from the socket."""
        if self._link.reader.messages and not self._has_woken:
            self._has_woken = True
            self._wake()

    def _is_full(self) -> bool:
        return self._link.reader.message_bytes - self._taken_bytes >= BUFFER_BYTES

    # The rest runs on the I/O thread.

    def _watch(self) -> None:
        with self._link.lock:
            self._announce()
            if error := self._channel.error:
                self._link.abandon(f"closed the channel that consumes {self._queue!r} ({error})")
            elif self._is_full():  # Prefetch bounds only the count, so TCP has to hold the rest back.
                self._paused = True
                self._link.stream.pause_reading()

    def _cancelled(self, _: object) -> None:
        self._link.abandon(
            f"cancelled the consumer of {self._queue!r}: "
            "the queue was deleted, its node went down, or deliveries stayed unacknowledged for too long"
        )
