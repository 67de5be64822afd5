"""One connection on the shared I/O thread, with bounded waits for the thread that uses it."""

import threading
import time
from collections.abc import Callable
from typing import Any, Self

from dostavka.errors import BrokerUnavailable
from dostavka.transports.rabbitmq.compat import Stream, pika
from dostavka.transports.rabbitmq.failures import explain
from dostavka.transports.rabbitmq.frames import Reader
from dostavka.transports.rabbitmq.io_thread import SharedIOThread
from dostavka.transports.rabbitmq.nodes import Node

REPLY_TIMEOUT = 20.0
CLOSE_TIMEOUT = 1.0
FORBIDDEN = 403
NOT_FOUND = 404
LOCKED = 405
PRECONDITION_FAILED = 406


class ChannelError(Exception):
    """The broker closed a channel over one request. The connection lives on."""

    def __init__(self, code: int, text: str | bytes) -> None:
        self.code = code
        # The broker cuts a long text at 255 bytes, even inside a character.
        self.text = text if isinstance(text, str) else text.decode(errors="replace")
        super().__init__(f"{code} {self.text}")


class Channel:
    def __init__(self, connection: "Connection", raw: Any) -> None:
        self.connection = connection
        self.raw = raw
        self.number: int = raw.channel_number
        self.error: ChannelError | None = None
        raw.add_on_close_callback(self._closed)

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        """Call a method of pika's channel and return the broker's reply, or raise `ChannelError`."""
        replies: list[Any] = []

        def request() -> None:
            if self.raw.is_open:
                getattr(self.raw, method)(*args, **options, callback=replies.append)

        self.connection.soon(request)
        self.connection.expect(lambda: replies or self.error, f"reply to {method}")
        if self.error and not replies:
            raise self.error
        return replies[0].method

    def write(self, data: bytes) -> None:
        with self.connection.lock:
            if self.raw.is_open:  # A frame on a closed channel would cost the whole connection.
                self.connection.stream.write(data)

    def close(self) -> None:
        self.connection.soon(lambda: self.raw.is_open and self.raw.close())

    def _closed(self, _: Any, reason: BaseException) -> None:
        if isinstance(reason, pika.exceptions.ChannelClosedByBroker):
            self.error = ChannelError(reason.reply_code, reason.reply_text)


class Connection:
    """One thread at a time may wait on it; any may close it. `lock` guards all that the I/O thread sets."""

    def __init__(self, node: Node, name: str, io: SharedIOThread, on_failure: Callable[[], None]) -> None:
        self.node = node
        self.lock = threading.Condition()
        self.reader = Reader()
        self.on_read: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self.failure: str | None = None
        self.blocked: str | None = None
        self.progress_at = 0.0
        self.stream: Stream
        self._on_failure = on_failure
        self._awaited: Callable[[], object] = lambda: False
        self._opened = False
        self._has_stream = False
        self._ended = threading.Event()
        try:
            params = _parameters(node, name)
            self._thread = io.acquire(self._crashed)
        except OSError as error:
            hint = "; check cacertfile, certfile, keyfile and password" if node.tls else ""
            raise BrokerUnavailable(f"Cannot connect to RabbitMQ at {node}: {error}{hint}") from None
        self._schedule(lambda: self._connect(params))
        self.expect(lambda: self._opened, "answer", node.connection_timeout / 1000)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def channel(self) -> Channel:
        opened = self.open_channel()
        self.expect(lambda: opened, "new channel")
        return opened[0]

    def open_channel(self) -> list[Channel]:
        """The list gets the channel once it is open."""
        opened: list[Channel] = []
        self.soon(lambda: self.stream.channel(on_open_callback=lambda raw: opened.append(Channel(self, raw))))
        return opened

    def soon(self, action: Callable[[], object]) -> None:
        """Run it on the I/O thread, unless the connection has ended by then."""
        self._schedule(lambda: self.failure or action())

    def _schedule(self, action: Callable[[], object]) -> None:
        with self.lock:
            if not self._ended.is_set():
                self._thread.loop.add_callback_threadsafe(lambda: self._run(action))

    def check(self) -> None:
        if self.failure:
            raise BrokerUnavailable(self.failure)

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """False after `timeout`. The condition may depend only on what the broker sends."""
        with self.lock:
            self._awaited = condition
            met = self.lock.wait_for(lambda: self.failure or condition(), timeout)
            self._awaited = lambda: False
            self.check()
            return bool(met)

    def expect(self, condition: Callable[[], object], what: str, timeout: float = REPLY_TIMEOUT) -> None:
        """Give the connection up after `timeout` without progress. Time under an alarm does not count."""
        self.progress_at = time.monotonic()
        remaining = timeout
        while not self.wait(condition, remaining):
            remaining = timeout if self.blocked else self.progress_at + timeout - time.monotonic()
            if remaining <= 0:
                self.fail(f"no {what} came within {timeout:g} s")

    def fail(self, reason: str) -> None:
        """Drop a connection that no longer works."""
        with self.lock:
            if not self.failure:
                self._on_failure()
                verb = "Lost the connection to" if self._opened else "Cannot connect to"
                self._end(f"{verb} RabbitMQ at {self.node}: {reason}", polite=False)

    def abandon(self, reason: str) -> None:
        """End a healthy connection whose channel is of no more use."""
        self._end(f"RabbitMQ at {self.node} {reason}", polite=True)

    def close(self, wait: bool = True) -> None:
        self._end(f"The connection to RabbitMQ at {self.node} was closed", polite=True)
        if wait and self._thread is not threading.current_thread():
            self._ended.wait(2 * CLOSE_TIMEOUT)
            if self._thread.is_ending:
                self._thread.join(CLOSE_TIMEOUT)

    def _end(self, failure: str, polite: bool) -> None:
        with self.lock:
            if not self.failure:
                self.failure = failure
                self.lock.notify_all()
                self.on_end()
                self._schedule(self._leave if polite else self._abort)

    # The rest runs on the I/O thread.

    def _run(self, action: Callable[[], object]) -> None:
        """An error ends this connection, and not the others that share the thread."""
        try:
            if not self._ended.is_set():
                action()
        except Exception as error:
            if self.failure:
                raise  # it cannot even be closed
            self.fail(explain(error, self.node))

    def _connect(self, params: Any) -> None:
        self.stream = Stream(
            params,
            self.lock,
            self._read,
            on_open_callback=self._open,
            on_open_error_callback=self._lost,
            on_close_callback=self._lost,
            custom_ioloop=self._thread.loop,
        )
        self._has_stream = True

    def _open(self, stream: Stream) -> None:
        stream.add_on_connection_blocked_callback(
            lambda _, frame: self._block(frame.method.reason or "alarm")
        )
        stream.add_on_connection_unblocked_callback(lambda *_: self._block(None))
        with self.lock:
            self._opened = True
            self.lock.notify_all()

    def _block(self, reason: str | None) -> None:
        self.progress_at = time.monotonic()
        self.blocked = reason

    def _read(self, data: bytes) -> None:
        with self.lock:
            for frame in self.reader.feed(data):
                self.stream.dispatch(frame)
            if self.failure:
                self.reader.messages.clear()
                return
            self.on_read()
            if self._awaited():
                self.lock.notify_all()

    def _lost(self, stream: Stream, error: BaseException) -> None:
        hint = " while deliveries waited unread, which the broker allows for 30 s" if stream.is_paused else ""
        self.fail(explain(error, self.node) + hint)
        self._release()

    def _crashed(self, error: Exception) -> None:
        self.fail(explain(error, self.node))
        if self._has_stream:
            self.stream.close_socket()
        self._release()

    def _leave(self) -> None:
        if self.blocked or not self.stream.is_open:
            self._abort()
        else:
            self._thread.loop.call_later(CLOSE_TIMEOUT, lambda: self._run(self._abort))
            self.stream.say_goodbye(then=self._abort)
            self.stream.resume_reading()

    def _abort(self) -> None:
        if self._has_stream:
            self.stream.abort()
        else:
            self._release()

    def _release(self) -> None:
        with self.lock:
            self._thread.remove_user(self._crashed)
            self._ended.set()


def _parameters(node: Node, name: str) -> Any:
    tls = None
    if node.scheme == "amqps":
        tls = pika.SSLOptions(node.tls_context(), node.tls.get("server_name_indication", node.host))
    credentials = pika.PlainCredentials(node.user, node.password)
    if node.tls.get("auth_mechanism") == "external":
        credentials = pika.credentials.ExternalCredentials()
    return pika.ConnectionParameters(
        host=node.host,
        port=node.port,
        virtual_host=node.vhost,
        credentials=credentials,
        ssl_options=tls,
        heartbeat=node.heartbeat,
        frame_max=node.frame_max,
        channel_max=node.channel_max or 65_535,  # 0 asks for no limit
        # Half, so that a host's second address gets its turn.
        socket_timeout=node.connection_timeout / 2000,
        stack_timeout=node.connection_timeout / 1000,
        client_properties={"connection_name": name},
    )
