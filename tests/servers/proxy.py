"""A loopback TCP proxy that breaks connections in the ways networks do."""

import contextlib
import math
import socket
import threading
from urllib.parse import urlsplit


def redirect(url, port):
    parts = urlsplit(url)
    login, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{login}{at}127.0.0.1:{port}").geturl()


class Proxy:
    """Listens from construction to `close`. A fault applies to open and new connections, until `heal`."""

    def __init__(self, host, port):
        self.target = (host, port)
        self.connections = 0  # Accepted so far, not counting the refused.
        self.refused = 0
        self._changed = threading.Condition()
        self._sockets = set()
        self._requests_flow = self._replies_flow = True
        self._to_refuse = 0
        self.fatal = None  # The connection that next carries these bytes is cut, and they are lost.
        self._closed = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, name="proxy", daemon=True)
        self._acceptor.start()

    @classmethod
    def to(cls, url):
        parts = urlsplit(url)
        return cls(
            parts.hostname, parts.port or {"amqp": 5672, "mysql": 3306}.get(parts.scheme.split("+")[0], 5432)
        )

    def through(self, url):
        """Rewrite a URL to go through this proxy."""
        return redirect(url, self.port)

    def cut(self):
        """Close every open connection, losing whatever was held back."""
        with self._changed:
            self._drop(*self._sockets)

    def silence(self):
        """Hold back everything both ways, closes included, as a partition does."""
        self._set_flow(requests=False, replies=False)

    def swallow_replies(self):
        """Let the server hear the client, but hold back its answers."""
        self._set_flow(requests=True, replies=False)

    def refuse(self, n=None):
        """Close the next `n` new connections at once, or all of them."""
        with self._changed:
            self._to_refuse = math.inf if n is None else n

    def heal(self):
        """End all faults. As in TCP, held bytes now arrive; `cut` first to lose them."""
        self.refuse(0)
        self._set_flow(requests=True, replies=True)

    def close(self):
        with self._changed:
            if self._closed:
                return
            self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # Wakes the acceptor.
        self._acceptor.join()
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _set_flow(self, requests, replies):
        with self._changed:
            self._requests_flow, self._replies_flow = requests, replies
            self._changed.notify_all()

    def _accept(self):
        with self._listener:
            while not self._closed:
                client, _ = self._listener.accept()
                with self._changed:
                    if self._closed:
                        client.close()
                    elif self._to_refuse:
                        self._to_refuse -= 1
                        self.refused += 1
                        client.close()
                    else:
                        self.connections += 1
                        self._sockets.add(client)
                        threading.Thread(target=self._serve, args=[client], name="proxy", daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server:
            try:
                server.connect(self.target)
            except OSError:
                self._drop(client)
                return
            with self._changed:
                self._sockets.add(server)
            replies = (server, client, lambda: self._replies_flow)
            replier = threading.Thread(target=self._pump, args=replies, name="proxy", daemon=True)
            replier.start()
            self._pump(client, server, lambda: self._requests_flow)
            replier.join()

    def _pump(self, source, sink, flowing):
        def was_cut():
            return source not in self._sockets or sink not in self._sockets

        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                try:
                    data = source.recv(65536)
                except OSError:
                    data = b""  # A reset waits its turn like any other close.
                with self._changed:
                    self._changed.wait_for(lambda: flowing() or was_cut())
                    if not data or was_cut():
                        break
                    if self.fatal and self.fatal in data:
                        self.fatal = None
                        break
                sink.sendall(data)
        self._drop(source, sink)

    def _drop(self, *sockets):
        with self._changed:
            self._sockets.difference_update(sockets)
            for each in sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            self._changed.notify_all()
