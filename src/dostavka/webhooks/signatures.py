"""How each sender signs its webhooks. All three use HMAC-SHA256, over different bytes."""

import base64
import hmac
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import unquote_to_bytes

from dostavka.declarations.retry import require_number
from dostavka.errors import ConfigurationError, DostavkaError

Headers = Mapping[str, str]
"""A request's headers, with their names in lower case."""

TOLERANCE = 300.0


class SignatureError(DostavkaError):
    """A request does not prove that it comes from the sender, or that it is recent."""


class Signature(ABC):
    """One sender's way of signing. Subclass it for another sender, with `verify` and `headers`.

    Args:
        secrets: The shared secret. While you rotate it, give the old and the new one: either is accepted.
    """

    headers: Sequence[str] = ()
    """The request headers that are stored with the message. The signature should not be among them."""

    def __init__(self, secrets: str | Sequence[str]) -> None:
        listed = [secrets] if isinstance(secrets, str) else secrets
        given = isinstance(listed, Sequence) and len(listed) > 0
        if not given or not all(isinstance(one, str) and one.strip() for one in listed):
            raise ConfigurationError(
                f"{type(self).__name__} needs the secret that the sender signs with, as text that is not empty;"
                " to rotate it, give a list of the old and the new one"
            )
        self._keys = [self._key(secret) for secret in listed]

    def _key(self, secret: str) -> bytes:
        return secret.encode()

    @abstractmethod
    def verify(self, headers: Headers, body: bytes) -> bytes:
        """Return the JSON that the request carries, or raise `SignatureError`.

        Args:
            headers: The request's headers, with their names in lower case.
            body: Its bytes, exactly as they came.
        """

    def require_match(
        self, signed: bytes, offered: Sequence[str], spell: Callable[[bytes], str] = bytes.hex
    ) -> None:
        """Raise `SignatureError` unless an offered signature is right for some secret. It compares in constant time.

        Args:
            signed: The bytes that the sender signs.
            offered: The signatures in the request.
            spell: Turns an HMAC-SHA256 digest into text, as the sender does.
        """
        expected = [spell(hmac.digest(key, signed, "sha256")).encode() for key in self._keys]
        candidates = [one.encode(errors="replace") for one in offered]
        if not any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in candidates):
            raise SignatureError("the signature does not match; check the secret")


class _Timestamped(Signature):
    """Signs the time of sending too, so that a request that was overheard cannot be used for long."""

    def __init__(self, secrets: str | Sequence[str], *, tolerance: float = TOLERANCE) -> None:
        super().__init__(secrets)
        require_number("tolerance=, in seconds,", tolerance, 1)
        self._tolerance = tolerance

    def _require_recent(self, timestamp: str) -> None:
        if not re.fullmatch("[0-9]{1,12}", timestamp):
            raise SignatureError("the timestamp is missing, or is no number of seconds")
        if abs(time.time() - int(timestamp)) > self._tolerance:
            raise SignatureError(f"the timestamp is over {self._tolerance:g} s from now; check both clocks")


class StandardWebhooks(_Timestamped):
    """The symmetric `v1` signatures of Standard Webhooks.

    Args:
        secrets: The secret, which is "whsec_" and base64. Or a list of them, while you rotate it.
        tolerance: How many seconds a request's timestamp may be from now.
    """

    headers = ("webhook-id", "webhook-timestamp")

    def _key(self, secret: str) -> bytes:
        digits = secret.removeprefix("whsec_").rstrip("=")
        try:
            key = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except ValueError:
            key = b""
        if not key:
            raise ConfigurationError(
                "a Standard Webhooks secret is whsec_ and base64; copy it from the sender"
            )
        return key

    def verify(self, headers: Headers, body: bytes) -> bytes:
        """Check the timestamp, and the signature over the id, the timestamp and the body."""
        id, timestamp = _header(headers, "webhook-id"), _header(headers, "webhook-timestamp")
        self._require_recent(timestamp)
        # Servers decode headers as Latin-1, so this gives back the bytes that were signed.
        signed = f"{id}.{timestamp}.".encode("latin-1", "replace") + body
        offered = _header(headers, "webhook-signature").split()
        self.require_match(signed, offered, lambda digest: "v1," + base64.b64encode(digest).decode())
        return body


class Stripe(_Timestamped):
    """Stripe's `Stripe-Signature` header.

    Args:
        secrets: The endpoint's signing secret. Or a list of them, while you rotate it.
        tolerance: How many seconds a request's timestamp may be from now.
    """

    def verify(self, headers: Headers, body: bytes) -> bytes:
        """Check the timestamp, and the signature over the timestamp and the body."""
        items = [item.strip().partition("=") for item in _header(headers, "stripe-signature").split(",")]
        timestamp = next((value for name, _, value in items if name == "t"), "")
        self._require_recent(timestamp)
        offered = [value for name, _, value in items if name == "v1"]
        self.require_match(f"{timestamp}.".encode() + body, offered)
        return body


class GitHub(Signature):
    """GitHub's `X-Hub-Signature-256` header. It signs the body alone, with no timestamp.

    Args:
        secrets: The webhook's secret. Or a list of them, while you rotate it.
    """

    headers = ("x-github-delivery", "x-github-event")

    def verify(self, headers: Headers, body: bytes) -> bytes:
        """Check the signature over the body, and take the JSON out of a form if it came in one."""
        offered = [_header(headers, "x-hub-signature-256")]
        self.require_match(body, offered, lambda digest: "sha256=" + digest.hex())
        if body.startswith(b"payload="):  # a form with the JSON in its one field, which is GitHub's default
            return unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
        return body


def _header(headers: Headers, name: str) -> str:
    if not headers.get(name):
        raise SignatureError(f"the request has no {name} header")
    return headers[name]
