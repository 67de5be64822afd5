"""A webhook's endpoint for any ASGI framework."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dostavka.declarations.declaration import Declaration
from dostavka.webhooks.receiver import NOT_POST, Answer, Receiver, Verified
from dostavka.webhooks.signatures import Signature

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]

STORE_SECONDS = 8.0
"""How long a request waits for the database. GitHub gives up after ten seconds."""
_THREADS = 4


class WebhookEndpoint:
    """An ASGI application that stores one sender's webhooks in a subscription's inbox.

    It answers 200 once the webhook has committed, 401 to a bad signature or a stale timestamp, 413 to a body
    over the service's `max_size`, and 503 while the database is away.

    Example:
        ```python
        endpoint = WebhookEndpoint(service, Stripe(secret), subscription="stripe")
        app.add_route("/webhooks/stripe", endpoint, methods=["POST"])
        ```

    Args:
        service: The service that handles the webhooks.
        signature: The sender's way of signing, with its secret.
        subscription: The subscription whose handlers get them. The sender can reach all of those handlers,
            so give each sender a subscription of its own.
    """

    def __init__(self, service: Declaration, signature: Signature, *, subscription: str) -> None:
        self._receiver = Receiver(service, signature, subscription)
        # Threads of its own, so that a database that hangs cannot use up the application's.
        self._threads = ThreadPoolExecutor(_THREADS, "dostavka-webhook")

    async def __call__(
        self, scope: Event, receive: Receive, send: Callable[[Event], Awaitable[None]]
    ) -> None:
        """Answer one ASGI request."""
        if scope["type"] != "http":
            return
        answer = await self._answer(scope, receive)
        if answer is None:
            return
        headers = [(b"content-type", b"text/plain; charset=utf-8")]
        if answer is NOT_POST:
            headers.append((b"allow", b"POST"))
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        await send({"type": "http.response.body", "body": answer.text.encode()})

    async def _answer(self, scope: Event, receive: Receive) -> Answer | None:
        """None if the sender has hung up."""
        headers = {
            name.decode("latin-1").lower(): value.decode("latin-1") for name, value in scope["headers"]
        }
        if refusal := self._receiver.refusal(scope["method"], headers):
            return refusal
        body = await _read(receive, self._receiver.max_size)
        if body is None:
            return None
        request = self._receiver.verify(headers, body)
        return await self._store(request) if isinstance(request, Verified) else request

    async def _store(self, request: Verified) -> Answer:
        storing = asyncio.get_running_loop().run_in_executor(self._threads, self._receiver.store, request)
        try:
            return await asyncio.wait_for(storing, STORE_SECONDS)
        except TimeoutError:  # it may commit yet, and the sender's next try is then a repeat
            return self._receiver.unavailable(f"the database did not answer in {STORE_SECONDS:g} s")


async def _read(receive: Receive, limit: int) -> bytes | None:
    """The body, or the start of one that is over the limit. None if the sender has hung up."""
    body = bytearray()
    while True:
        event = await receive()
        if event["type"] == "http.disconnect":
            return None
        body += event.get("body", b"")
        if len(body) > limit or not event.get("more_body"):
            return bytes(body)
