"""pika's callback connection with access to its bytes. Every use of pika's private names is in this file."""

import contextlib
import ssl
import threading
from collections.abc import Callable
from typing import Any

from dostavka.errors import require
from dostavka.transports.rabbitmq.nodes import Node

pika: Any = require("pika", "rabbitmq")


def parameters(node: Node, name: str) -> Any:
    tls = None
    if node.scheme == "amqps":
        tls = pika.SSLOptions(node.tls_context(), node.tls.get("server_name_indication", node.host))
    by_certificate = node.tls.get("auth_mechanism") == "external"
    return pika.ConnectionParameters(
        host=node.host,
        port=node.port,
        virtual_host=node.vhost,
        credentials=pika.credentials.ExternalCredentials()
        if by_certificate
        else pika.PlainCredentials(node.user, node.password),
        ssl_options=tls,
        heartbeat=node.heartbeat,
        frame_max=node.frame_max,
        # Half, so that a host's second address gets its turn.
        socket_timeout=node.connection_timeout / 2000,
        stack_timeout=node.connection_timeout / 1000,
        client_properties={"connection_name": name},
    )


class Stream(pika.SelectConnection):  # type: ignore[misc]
    """`write` is for any thread that holds `lock`; all else is for the I/O thread."""

    def __init__(
        self, params: Any, lock: threading.Condition, on_data: Callable[[bytes], None], **options: Any
    ) -> None:
        self._lock = lock
        self._on_data = on_data
        self._socket: Any = None
        self._unsent: list[bytes] = []
        self._pulse: object = None
        super().__init__(params, **options)

    def write(self, data: bytes) -> None:
        """Send whole frames, after everything written so far. It never blocks."""
        if self._socket is None:
            return
        if not self._unsent:
            # Writing from the caller's thread saves a thread switch. A TLS socket allows only one thread.
            if not self.params.ssl_options and not self._transport.get_write_buffer_size():
                with contextlib.suppress(OSError):  # The I/O thread will meet the same error.
                    data = data[self._socket.send(data) :]
                if not data:
                    return
            self.ioloop.add_callback_threadsafe(self._flush)
        self._unsent.append(data)

    def dispatch(self, frame: bytes) -> None:
        """Let pika handle a frame."""
        self._on_data_available(frame)

    def say_goodbye(self, then: Callable[[], None]) -> None:
        """Close without first closing each channel: the broker finishes their work by itself."""
        self.callbacks.add(0, pika.spec.Connection.CloseOk, lambda _: then())
        self._send_method(0, pika.spec.Connection.Close(200, "Normal shutdown", 0, 0))

    def abort(self) -> None:
        """Close the socket without a word. pika then calls the close callback, or the one for a failed open."""
        if self.is_open:
            self._terminate_stream(pika.exceptions.ConnectionClosedByClient(200, "Dropped"))
        elif not self.is_closing and not self.is_closed:
            self.close()  # pika gives up a handshake at once

    def close_socket(self) -> None:
        """For when the I/O loop has died, so that pika can do nothing more."""
        with self._lock:
            if self._socket is not None:
                self._socket.close()
                self._socket = None

    @property
    def is_paused(self) -> bool:
        return self._pulse is not None

    def pause_reading(self) -> None:
        if not self.is_paused and self._socket is not None:
            self._nbio.remove_reader(self._socket.fileno())
            self._transport._on_socket_readable = lambda: None  # Under TLS, pika also calls it unprompted.
            self._excuse_silence()

    def resume_reading(self) -> None:
        if self.is_paused and self._socket is not None:
            self.ioloop.remove_timeout(self._pulse)
            self._pulse = None
            del self._transport._on_socket_readable
            self._nbio.set_reader(self._socket.fileno(), self._transport._on_socket_readable)
            self._transport._on_socket_readable()

    def _excuse_silence(self) -> None:
        """The broker's heartbeats wait unread, and pika must not take that for a dead peer."""
        self.bytes_received += 1
        self._pulse = self.ioloop.call_later(2, self._excuse_silence)

    def _flush(self) -> None:
        with self._lock:
            if self._socket is not None:
                for data in self._unsent:
                    super()._adapter_emit_data(data)
            self._unsent.clear()

    def _adapter_emit_data(self, data: bytes) -> None:
        with self._lock:
            self._flush()  # A heartbeat must not land inside a frame that is half written.
            super()._adapter_emit_data(data)

    def _proto_connection_made(self, transport: Any) -> None:
        self._socket = transport._sock
        transport._MAX_RECV_BYTES = 65_536  # 4,096 in older pika
        super()._proto_connection_made(transport)

    def _proto_connection_lost(self, error: BaseException | None) -> None:
        with self._lock:  # pika closes the socket next, and its number may be reused at once.
            self._socket = None
        if self.is_paused:
            self.ioloop.remove_timeout(self._pulse)
        super()._proto_connection_lost(error)

    def _proto_data_received(self, data: bytes) -> None:
        if self.is_open:
            self.bytes_received += len(data)  # pika's heartbeat check watches this.
            self._on_data(data)
        else:
            self._on_data_available(data)


def explain(error: BaseException, node: Node) -> str:
    """The cause at the bottom of pika's wrappers, in a few words."""
    while True:
        inner = getattr(error, "exception", None) or getattr(error, "exceptions", [None])[-1]
        inner = inner or next((arg for arg in error.args if isinstance(arg, BaseException)), None)
        if not inner:
            break
        error = inner
    kind, text = type(error).__name__, str(error)
    # pika guesses "probable authentication error" for any early disconnect. Only the broker's word counts.
    if "ACCESS_REFUSED" in text:
        return f"the login of user {node.user!r} was refused; check the user name and password"
    if "NOT_ALLOWED" in text and "vhost" in text and "limit" not in text:
        if "not found" in text:
            return f"the virtual host {node.vhost!r} does not exist; create it or correct the URL"
        return f"user {node.user!r} may not use the virtual host {node.vhost!r}; grant it permissions there"
    if isinstance(error, pika.exceptions.ConnectionClosedByBroker):
        return f"the broker closed the connection ({error.reply_code} {error.reply_text})"
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its TLS certificate was rejected ({error.verify_message}); "
            "use the host name that it was issued for, and name a private CA with cacertfile=PATH"
        )
    if isinstance(error, ssl.SSLError) or "SSLError" in text:
        return f"TLS failed ({text}); check that this is a TLS port, and whether it needs certfile=PATH"
    if kind == "AMQPHeartbeatTimeout":
        return "the broker's heartbeats stopped"
    if "Timeout" in kind:
        return "it did not answer in time"
    if isinstance(error, OSError):
        return error.strerror or text
    if kind == "StreamLostError":
        return "the connection was cut"
    if kind == "AuthenticationError":
        return "the broker does not offer this login mechanism; check auth_mechanism"
    if kind in ("IncompatibleProtocolError", "ProbableAuthenticationError", "ProbableAccessDeniedError"):
        return f"the connection ended during the AMQP handshake ({text})"
    return f"{kind}: {text}"
