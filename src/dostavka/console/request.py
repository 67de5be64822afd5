"""One request: its parameters, its links, what it has read of the services, and its page."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from dostavka import operations
from dostavka.console import formats, states
from dostavka.console.fleet import Fleet
from dostavka.declarations.declaration import Declaration
from dostavka.operations import Status
from dostavka.operations.common import for_app

T = TypeVar("T")

PAGE = 50

_templates = Environment(
    loader=PackageLoader("dostavka.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=formats.visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(formats.FILTERS)
_templates.globals.update(states=states, PAGE=PAGE, MAX_BODY=formats.MAX_BODY)

# What a change reports after its redirect. A link can choose among these, but cannot add words of its own.
_NOTICES = {
    "replayed": ("good", "Replayed {}."),
    "discarded": ("good", "Discarded {}."),
    "unreadable": ("warn", "Kept {} that the service's code still cannot read."),
    "paused": ("good", "Paused. Handlers that are running may finish, and messages still arrive."),
    "resumed": ("good", "Resumed."),
}


class PageRequest:
    def __init__(self, http: Request, fleet: Fleet, references: Mapping[str, str]) -> None:
        self.http = http
        self.fleet = fleet
        self.params = http.query_params
        """The query, or a POST's form."""
        self.operator: str | None = None
        self.can_sign_out = False
        self.statuses: dict[str, Status] = {}
        self.unavailable: dict[str, str] = {}
        self.prefix = quote(http.scope.get("root_path", "").rstrip("/"))
        self._references = references

    def url(self, page: str = "", /, **values: object) -> str:
        """Ids and keys go in the query, where no character is special and no proxy tidies them."""
        query = urlencode({name: value for name, value in values.items() if value is not None})
        return f"{self.prefix}/{page}{'?' if query else ''}{query}"

    def same_page(self, **values: object) -> str:
        """This page, with some parameters changed."""
        kept = {name: value for name, value in self.http.query_params.items() if name not in _NOTICES}
        return self.url(self.http.path_params["page"], **kept | values)

    def previous_page(self, **values: object) -> str:
        """The page that a form came from. It is built anew, so it cannot lead out of the console."""
        path, _, query = self.params.get("back", "").removeprefix(f"{self.prefix}/").partition("?")
        if not (path.isascii() and path.isalpha()):
            return self.url("", **values)
        kept = urlencode([*QueryParams(query).items(), *((k, v) for k, v in values.items() if v)])
        return f"{self.prefix}/{path}{'?' if kept else ''}{kept}"

    def go_back(self, **notices: int) -> Response:
        return RedirectResponse(self.previous_page(**notices), 303)

    def whole_number(self, name: str) -> int:
        text = self.params.get(name) or "0"
        if not (text.isascii() and text.isdigit() and len(text) <= 15):
            raise HTTPException(400, f"The parameter {name} must be a whole number.")
        return int(text)

    def service(self, name: str | None = None) -> Declaration:
        name = self.params.get("service", "") if name is None else name
        if name not in self.fleet.services:
            raise HTTPException(
                404, f"There is no such service here; choose from {', '.join(self.fleet.services)}."
            )
        return self.fleet.services[name]

    def advice(self, text: str, service: str) -> str:
        return for_app(text, self._references.get(service, "APP"))

    def read_statuses(self, *, broker: bool = False) -> None:
        """Every page starts here, to learn which databases answer."""
        self.statuses = self.ask_each(lambda one: operations.status(one, broker_timeout=2.0 if broker else None))

    def ask_each(self, question: Callable[[Declaration], T], only: Declaration | None = None) -> dict[str, T]:
        """The answers of the services that are up. One that fails is not asked again for this page."""
        names = [service.name for service in self.available if only in (None, service)]
        answers, failures = self.fleet.read(names, question)
        self.unavailable |= failures
        return answers

    def ask_one(self, service: Declaration, question: Callable[[Declaration], T]) -> T:
        answers = self.ask_each(question, service)
        if service.name not in answers:
            raise HTTPException(503, f"This page needs the database of {service.name}.")
        return answers[service.name]

    @property
    def available(self) -> list[Declaration]:
        return [service for name, service in self.fleet.services.items() if name not in self.unavailable]

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        loads = [load for one in self.statuses.values() for load in (one.outbox, *one.subscriptions)]
        notices = [
            (tone, text.format(formats.plural(int(count), "dead letter")))
            for name, (tone, text) in _NOTICES.items()
            if (count := self.http.query_params.get(name, "")[:12]).isdecimal()
        ]
        page = _templates.get_template(f"{template}.html").render(
            request=self, url=self.url, loads=loads, notices=notices, **values
        )
        return HTMLResponse(page, status)
