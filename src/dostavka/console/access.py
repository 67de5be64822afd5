"""Who may use the console, and which requests may change something."""

import base64
import hmac
import inspect
import ipaddress
import re
import time
from collections.abc import Awaitable, Callable
from hashlib import sha256
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from dostavka.errors import ConfigurationError

Verdict = str | Response | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]

SESSION = 12 * 3600
MIN_TOKEN = 16
MAX_FORM = 100_000
NEW_TOKEN = "python -c 'import secrets; print(secrets.token_urlsafe())'"

_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.]+))(?::[0-9]+)?")


def is_loopback(host: str) -> bool:
    """Nothing is looked up: a name that resolves to this machine is how a hostile page would get in."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def local_only(operator: str) -> Authorize:
    """Admits, with no token, a browser that is on this machine and knows that it is."""

    async def authorize(request: Request) -> str:
        host = _HOST.fullmatch(request.headers.get("host", "").lower())
        direct = not any(name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
        if host and is_loopback(host[1] or host[2]) and direct and is_loopback(address(request)):
            return operator
        raise HTTPException(
            403,
            "Without a token, the console answers only at localhost, and not through a proxy."
            " Open it there, or start it with DOSTAVKA_CONSOLE_TOKEN set.",
        )

    return authorize


def address(request: Request) -> str:
    """The client's IP address, for the log."""
    return request.client.host if request.client else "an unknown address"


async def ask(authorize: Authorize, request: Request) -> str | Response:
    """The application's verdict. Only a name admits, so no stray truthy value can."""
    verdict: object = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    if not verdict:
        raise HTTPException(403, "You are not allowed to use this console. Sign in to the application first.")
    if not isinstance(verdict, str | Response):
        raise ConfigurationError(
            f"authorize= returned a {type(verdict).__name__}; return the operator's name, or None to refuse"
        )
    return verdict


class Token:
    """A shared secret, exchanged once for a signed cookie. Nothing is stored, so any process can check one."""

    def __init__(self, secret: str) -> None:
        if not isinstance(secret, str) or len(secret.strip()) < MIN_TOKEN:
            raise ConfigurationError(
                f"the console's token must be text of at least {MIN_TOKEN} characters; make one with: {NEW_TOKEN}"
            )
        self._key = _digest(secret)

    def matches(self, offered: str) -> bool:
        """Whether this is the secret. It takes the same time either way."""
        return hmac.compare_digest(_digest(offered), self._key)  # digests, so the length is hidden too

    def issue(self, request: Request, name: str) -> str:
        """The cookie's value for an operator who has just signed in."""
        claim = f"{int(time.time()) + SESSION}.{base64.b16encode(name.encode()).decode()}"
        return f"{claim}.{self._sign(request, claim)}"

    def holder(self, request: Request) -> str | None:
        """The operator's name, if the request has a valid cookie that has not expired."""
        claim, _, signature = request.cookies.get(cookie_name(request), "").rpartition(".")
        if not hmac.compare_digest(signature.encode(), self._sign(request, claim).encode()):
            return None
        expires, _, name = claim.partition(".")
        return base64.b16decode(name).decode() if time.time() < int(expires) else None

    def _sign(self, request: Request, claim: str) -> str:
        return hmac.new(self._key, f"{cookie_name(request)}={claim}".encode(), sha256).hexdigest()


def cookie_name(request: Request) -> str:
    """A browser sends a host's cookies to all of its ports, so each console's address gets a name of its own."""
    address = request.headers.get("host", "") + request.scope.get("root_path", "")
    return f"dostavka_console_{_digest(address).hex()[:12]}"


def _digest(secret: str) -> bytes:
    return sha256(secret.strip().encode("utf-8", "surrogatepass")).digest()


def check_origin(request: Request) -> None:
    """A page cannot forge either header. Browsers send the first only to HTTPS and localhost."""
    if site := request.headers.get("sec-fetch-site"):
        ours = site == "same-origin"
    else:
        origin = request.headers.get("origin", "").partition("://")[2]
        ours = bool(origin) and origin == request.headers.get("host")
    if not ours:
        raise HTTPException(
            403,
            "This request did not come from the console's own pages, so nothing was changed."
            " A proxy in front of the console must pass on the Host header.",
        )


async def read_form(request: Request) -> QueryParams:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM:
            raise HTTPException(413, f"The form is over {MAX_FORM:,} bytes. Select fewer at a time.")
    return QueryParams(parse_qsl(body.decode("utf-8", "replace"), keep_blank_values=True))
