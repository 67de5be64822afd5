"""What a webhook's request leads to, whichever web framework brought it."""

import logging
from typing import NamedTuple

from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError, DostavkaError, summary
from dostavka.intake import storing
from dostavka.intake.arrivals import unpack
from dostavka.store import dropped
from dostavka.webhooks.signatures import Headers, Signature, SignatureError

log = logging.getLogger("dostavka")


class Answer(NamedTuple):
    status: int
    text: str


STORED = Answer(200, "stored")
NOT_POST = Answer(405, "send webhooks with POST")
UNAVAILABLE = Answer(503, "the webhook could not be stored; send it again later")


class Verified(NamedTuple):
    """A request whose signature is right, in the form of a delivery."""

    body: bytes
    properties: dict[str, object]


class Receiver:
    def __init__(self, service: Declaration, signature: Signature, subscription: str) -> None:
        if not isinstance(signature, Signature):
            raise ConfigurationError("a webhook needs its sender's signature, such as Stripe(secret)")
        self.max_size = service.max_size
        self.too_large = Answer(413, f"the body is over the limit of {self.max_size} bytes")
        self._service = service
        self._signature = signature
        self._name = subscription

    def refusal(self, method: str, headers: Headers) -> Answer | None:
        """The answer to a request whose body is not worth reading."""
        if method != "POST":
            return NOT_POST
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self.max_size):
            return self.too_large
        return None

    def verify(self, headers: Headers, body: bytes) -> Verified | Answer:
        """Touches no database, so forged requests cost little."""
        if len(body) > self.max_size:
            return self.too_large
        try:
            payload = self._signature.verify(headers, body)
        except SignatureError as error:
            log.warning("%s: refused a webhook: %s", self._name, error)
            return Answer(401, str(error))
        # Other headers may hold credentials, or pose as those of a trusted sender on the broker.
        kept = {name: headers[name] for name in self._signature.headers if name in headers}
        return Verified(payload, {"content_type": "application/json", "headers": kept})

    def store(self, request: Verified) -> Answer:
        """Blocks until the inbox row has committed. A repeat is answered alike, and its receipt turns it away."""
        try:
            self._store(request)
        except DostavkaError as error:
            return self.unavailable(summary(error))
        return STORED

    def unavailable(self, cause: str) -> Answer:
        log.error("%s: could not store a webhook, so its sender is asked to retry: %s", self._name, cause)
        return UNAVAILABLE

    def _store(self, request: Verified) -> None:
        service = self._service
        subscription = service.subscriptions.get(self._name)
        if subscription is None or not subscription.handlers:
            # Without its contracts this process can find no id or key, and would skip every type.
            raise ConfigurationError(
                f"no handler has subscription={self._name!r}; import the handlers in the web process too"
            )
        queue = subscription.queue_name
        arrivals, skipped = unpack(subscription, request.body, request.properties)
        connection = service.database.connection()
        if arrivals:
            storing.store(connection, queue, arrivals)
            service.wakeups.signal(service.database, queue)
        if skipped:
            connection.run(dropped.add, queue, skipped)
        for arrival in arrivals:
            if arrival.reason:
                log.error("%s: a webhook is set aside as %s: %s", queue, arrival.id, arrival.error)
        if service.observer is not None:
            service.observer.received(queue, 1)
