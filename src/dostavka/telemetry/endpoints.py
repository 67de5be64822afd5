"""/live, /ready and /metrics, as an ASGI application or on a port of their own."""

import asyncio
import contextlib
import json
import socket
import socketserver
import threading
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from http.server import BaseHTTPRequestHandler
from typing import Any

from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError, require
from dostavka.runtime.runtime import RUNNING
from dostavka.telemetry.observing import Telemetry, holder, instrument

Answer = tuple[int, str, bytes]
_TEXT = "text/plain; charset=utf-8"


class Endpoints:
    """An ASGI application with `/live`, `/ready` and `/metrics`, for services that run in this process.

        app.mount("/ops", Endpoints(service))

    Args:
        services: The services to report on. Their metrics are turned on, unless `instrument` has decided.
    """

    def __init__(self, *services: Declaration) -> None:
        if not services or not all(isinstance(one, Declaration) for one in services):
            raise ConfigurationError("name the services to report on, as in Endpoints(service)")
        self._services = services
        for service in services:
            if holder(service).observer is None:
                instrument(service, traces=False)
        if len(self._registries()) > 1:
            raise ConfigurationError(
                "one /metrics shows one registry; instrument these services with the same one"
            )

    def _registries(self) -> set[object]:
        observers = [holder(service).observer for service in self._services]
        return {one.metrics.registry for one in observers if isinstance(one, Telemetry) and one.metrics}

    def answer(self, method: str, path: str) -> Answer:
        """The status, content type and body for a request, for a framework that does not speak ASGI.

        Args:
            method: The request's HTTP method.
            path: "/live", "/ready" or "/metrics".
        """
        if method not in ("GET", "HEAD"):
            return 405, _TEXT, b"use GET\n"
        if path in ("/live", "/ready"):
            return self._health(path[1:])
        if path == "/metrics" and (registries := self._registries()):
            body = require("prometheus_client", "telemetry").generate_latest(registries.pop())
            return 200, "text/plain; version=0.0.4; charset=utf-8", body
        return 404, _TEXT, b"use /live, /ready or, if metrics are on, /metrics\n"

    def _health(self, question: str) -> Answer:
        live, failing = True, []
        for service in self._services:
            healths = [runtime.health() for runtime in list(RUNNING) if runtime.service is service]
            live = live and bool(healths) and all(health.live for health in healths)
            # Only the parts' names: anyone may ask, and the reasons name hosts and users.
            failing += [part for health in healths for part in health.problems]
            failing += [] if healths else [f"{service.name} is not running"]
        report = {"live": live, "ready": live and not failing, "failing": sorted(failing)}
        return 200 if report[question] else 503, "application/json", json.dumps(report).encode()

    async def __call__(
        self, scope: MutableMapping[str, Any], receive: object, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Answer one ASGI request."""
        if scope["type"] != "http":
            return
        method, path = scope["method"], "/" + scope["path"].rpartition("/")[2]
        if path == "/metrics":
            status, kind, body = await asyncio.to_thread(self.answer, method, path)
        else:  # from memory, so that it never waits for a thread
            status, kind, body = self.answer(method, path)
        headers = [(name.encode(), value.encode()) for name, value in _headers(kind, body)]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": b"" if method == "HEAD" else body})

    @contextlib.contextmanager
    def serving(self, port: int, host: str = "127.0.0.1") -> Iterator[int]:
        """Answer on a background thread for the length of a `with` block, which gets the port.

        Args:
            port: The port to listen on. With 0 the system chooses.
            host: The address to listen on.
        """
        try:
            server = _Server(host, port, self)
        except (OSError, UnicodeError) as error:
            raise ConfigurationError(
                f"cannot listen on {host!r} port {port}: {error}; choose a free port and an address of this host"
            ) from None
        with server:
            threading.Thread(
                target=server.serve_forever, args=(0.2,), name="dostavka-http", daemon=True
            ).start()
            try:
                yield server.socket.getsockname()[1]
            finally:
                server.shutdown()


def _headers(kind: str, body: bytes) -> list[tuple[str, str]]:
    return [("content-type", kind), ("content-length", str(len(body))), ("cache-control", "no-store")]


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, endpoints: Endpoints) -> None:
        self.endpoints = endpoints
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((host, port), _Request)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a probe that has given up
            super().handle()

    def do_GET(self) -> None:
        status, kind, body = self.server.endpoints.answer(self.command, self.path.partition("?")[0])
        self.send_response_only(status)
        for header in _headers(kind, body):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and say nothing."""
