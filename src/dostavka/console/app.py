"""The ASGI application: the one door that every request goes through."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus
from importlib.resources import files

from anyio import CapacityLimiter, to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from dostavka.console import access, changes, cleanup, letters, messages, notices, processors, queues
from dostavka.console.fleet import Fleet
from dostavka.console.formats import sentence
from dostavka.console.request import DatabaseUnavailable, PageRequest
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError, DatabaseError, DostavkaError, summary
from dostavka.operations import OperationError

log = logging.getLogger("dostavka.console")

Page = Callable[[PageRequest], Response]

PAGES: dict[str, Page] = {
    "": queues.overview,
    "queue": queues.queue,
    "held": queues.held,
    "dead": letters.groups,
    "letters": letters.group,
    "retrying": letters.retrying,
    "confirm": changes.confirm,
    "cleanup": cleanup.page,
    "schedule": changes.confirm_run,
    "search": messages.search,
    "message": messages.message,
    "chain": messages.chain,
    "processors": processors.processor,
    # Open pages ask this whether their operator is still signed in.
    "session": lambda request: Response(status_code=204),
}
CHANGES: dict[str, Page] = {
    "replay": partial(changes.repair, verb="replay"),
    "retry": partial(changes.repair, verb="retry"),
    "discard": partial(changes.repair, verb="discard"),
    "run": changes.run_schedule,
    "pause": changes.pause,
    "resume": changes.resume,
    "rename": cleanup.rename,
    "retire": cleanup.retire,
}
_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # under no-referrer, a browser would send `Origin: null` with our forms
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class Console:
    """An ASGI application that shows and repairs services. It works under any prefix.

    Whoever gets in can read every body and make every change, so it needs exactly one of `token` and `authorize`.

    Example:
        ```python
        app.mount("/ops", Console(shop, catalog, token=os.environ["CONSOLE_TOKEN"]))
        ```

    Args:
        *services: The services to show. Their databases are read directly, so they need not be running.
        token: A shared secret of at least 16 characters, which operators type into a form with their names.
        authorize: A plain or async function of the Starlette request. It returns the operator's name, None to
            refuse, or a response to send, such as a redirect to the application's sign-in page.
        references: Each service's `module:attribute`, by its name, for the commands that pages suggest.
        timeout: The seconds that a database gets to answer, after which its service is shown as unavailable.
    """

    def __init__(
        self,
        *services: Declaration,
        token: str | None = None,
        authorize: access.Authorize | None = None,
        references: Mapping[str, str] | None = None,
        timeout: float = 10.0,
    ) -> None:
        if (token is None) == (authorize is None):
            raise ConfigurationError(
                "the console shows and deletes messages, so it needs exactly one of token=, a shared secret,"
                " and authorize=, a function that gives the name of a request's operator or None"
            )
        self._token = None if token is None else access.Token(token)
        self._authorize = authorize
        self._fleet = Fleet(services, timeout)
        self._references = dict(references or {})
        self._assets = {name: (files(__package__) / "static" / name).read_bytes() for name in _ASSETS}
        # A limit of its own: slow pages must not use up the threads of the application's endpoints.
        self._threads = CapacityLimiter(8)
        self._router = Router([Route("/{page:path}", self._respond, methods=["GET", "POST"])])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one ASGI request."""
        await self._router(scope, receive, send)

    async def _respond(self, http: Request) -> Response:
        request = PageRequest(http, self._fleet, self._references)
        try:
            response = await self._serve(request, http.path_params["page"])
        except HTTPException as error:
            response = await self._run(
                request, partial(_problem, status=error.status_code, text=error.detail)
            )
            response.headers.update(error.headers or {})
        response.headers.update(_HEADERS)
        return response

    async def _serve(self, request: PageRequest, page: str) -> Response:
        http = request.http
        is_form = http.method == "POST"
        if page in _ASSETS and not is_form:
            return Response(self._assets[page], media_type=_ASSETS[page])
        if is_form:
            access.check_origin(http)

        if self._authorize is not None:
            verdict = await access.ask(self._authorize, http)
            if isinstance(verdict, Response):
                return verdict
            request.operator = verdict
        elif self._token is not None:
            request.operator = self._token.holder(http)
            request.can_sign_out = True

        if is_form:
            request.params = await access.read_form(http)
        return await self._run(request, partial(self._submit if is_form else _show, page=page))

    def _submit(self, request: PageRequest, page: str) -> Response:
        if self._token is not None and page == "signin":
            return _sign_in(request, self._token)
        if self._token is not None and page == "signout":
            return _sign_out(request)
        if request.operator is None:
            return request.go_back(signin="expired")
        if page in PAGES:
            raise HTTPException(405, "This address takes only GET.", {"allow": "GET"})
        if page not in CHANGES:
            raise HTTPException(404, "The console has no such page.")
        try:
            return CHANGES[page](request)
        except (DatabaseError, DatabaseUnavailable) as error:
            log.warning("%r could not %s: %s", request.operator, page, summary(error))
            return request.go_back(failed=1)

    async def _run(self, request: PageRequest, page: Page) -> Response:
        """Reading databases and rendering both block, so neither happens on the event loop."""

        def respond() -> Response:
            try:
                return page(request)
            except DostavkaError as error:
                return _problem(request, 404 if isinstance(error, OperationError) else 503, summary(error))

        return await to_thread.run_sync(respond, limiter=self._threads)


def _problem(request: PageRequest, status: int, text: str) -> Response:
    return request.render("problem", status, heading=HTTPStatus(status).phrase, text=sentence(str(text)))


def _show(request: PageRequest, page: str) -> Response:
    if page in (*CHANGES, "signin", "signout"):  # a form's address, from a bookmark or the browser's history
        return RedirectResponse(request.url(), 303)
    if request.operator is None:
        problem = notices.SIGN_IN_PROBLEMS.get(request.params.get("signin", ""))
        return request.render("signin", 401, back=request.same_page(), problem=problem)
    if page not in PAGES:
        raise HTTPException(404, "The console has no such page.")
    return PAGES[page](request)


def _sign_in(request: PageRequest, token: access.Token) -> Response:
    name, http = request.params.get("name", "").strip(), request.http
    if not token.matches(request.params.get("token", "")):
        log.warning("refused a wrong token from %r", access.address(http))
        return request.go_back(signin="token")
    if not 0 < len(name) <= 100 or token.matches(name):
        return request.go_back(signin="name")
    response = request.go_back()
    response.set_cookie(
        access.cookie_name(http),
        token.issue(http, name),
        max_age=access.SESSION,
        path=request.prefix or "/",
        secure=http.scope["scheme"] == "https" or http.headers.get("origin", "").startswith("https:"),
        httponly=True,
        samesite="lax",
    )
    return response


def _sign_out(request: PageRequest) -> Response:
    response = request.go_back()
    response.delete_cookie(access.cookie_name(request.http), path=request.prefix or "/")
    return response
