"""pika's callback connection, with access to its bytes. Every use of pika's private names is in this file.

pika's public API builds several objects for each frame, and cannot stop reading a socket. We need the
first for speed and the second to bound memory. A test checks that the names used here still exist.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from dostavka import forks
from dostavka.errors import require

pika: Any = require("pika", "rabbitmq")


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

    def _on_connection_workflow_done(self, outcome: object) -> None:
        # For a handshake that was given up, pika 1.3 passes the error's class. It would then fail its own
        # assertion, and take the I/O thread with it.
        super()._on_connection_workflow_done(outcome() if isinstance(outcome, type) else outcome)

    def _proto_connection_made(self, transport: Any) -> None:
        self._socket = transport._sock
        forks.keep_from_children(self, self._socket.fileno())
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
