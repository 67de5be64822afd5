"""One request: its parameters, its links, what it has read of the services, and its page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from dostavka import operations
from dostavka.console import figures, formats, notices, states
from dostavka.console.fleet import Fleet
from dostavka.declarations.declaration import Declaration
from dostavka.operations import Status
from dostavka.operations.backlogs import with_exact_ages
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
_templates.globals.update(states=states, figures=figures, PAGE=PAGE, MAX_BODY=formats.MAX_BODY)


@dataclass(frozen=True)
class ListPage(Generic[T]):
    """One page of a long list."""

    items: Sequence[T]
    offset: int
    has_next: bool


class DatabaseUnavailable(HTTPException):
    """A page cannot be shown at all without a database that did not answer."""

    def __init__(self, service: Declaration) -> None:
        super().__init__(503, f"This page needs the database of {service.name}.")


class PageRequest:
    """What every page function is given. It lives for one request, and one thread at a time uses it."""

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
        query = urlencode({name: value for name, value in values.items() if value is not None}, doseq=True)
        return f"{self.prefix}/{page}{'?' if query else ''}{query}"

    def same_page(self, **values: object) -> str:
        """This page's address, with some parameters changed."""
        return self._rebuilt(self.http.path_params["page"], self.http.query_params, values)

    def previous_page(self, **values: object) -> str:
        """The page that a form came from. Its address is built anew, so it cannot lead out of the console."""
        page, _, query = self.params.get("back", "").removeprefix(f"{self.prefix}/").partition("?")
        if page and not (page.isascii() and page.isalpha()):
            return self.url("", **values)
        return self._rebuilt(page, QueryParams(query), values)

    def _rebuilt(self, page: str, query: QueryParams, values: dict[str, object]) -> str:
        """Notices are left out, so that each is said once."""
        kept = {name: query.getlist(name) for name in query if name not in notices.PARAMETERS}
        return self.url(page, **kept | values)

    def go_back(self, **outcome: int | str) -> Response:
        """End a form: redirect to the page that it came from, which shows the outcome as a notice."""
        return RedirectResponse(self.previous_page(**outcome), 303)

    def page_of(self, items: Sequence[T]) -> ListPage[T]:
        """The page that `offset` asks for, or the last one if repairs have made the list shorter than that."""
        last_offset = max(0, len(items) - 1) // PAGE * PAGE
        offset = min(self.whole_number("offset"), last_offset)
        return ListPage(items[offset : offset + PAGE], offset, len(items) > offset + PAGE)

    def whole_number(self, name: str) -> int:
        """A parameter that must be 0 or more, and is 0 if it is missing."""
        text = self.params.get(name) or "0"
        if not (text.isascii() and text.isdigit() and len(text) <= 15):
            raise HTTPException(400, f"The parameter {name} must be a whole number.")
        return int(text)

    def service(self, name: str | None = None) -> Declaration:
        """The service of this name, or the one that the `service` parameter names."""
        name = self.params.get("service", "") if name is None else name
        if name not in self.fleet.services:
            raise HTTPException(
                404, f"There is no such service here; choose from {', '.join(self.fleet.services)}."
            )
        return self.fleet.services[name]

    def advice(self, text: str, service: str) -> str:
        """Advice with this service's reference in place of APP."""
        return for_app(text, self._references.get(service, "APP"))

    def read_statuses(self, *, broker: bool = False) -> None:
        """Every page starts here, to learn which databases answer."""
        self.statuses = self.ask_each(
            lambda one: operations.status(
                one, broker_timeout=2.0 if broker else None, peers=self.fleet.services.values()
            )
        )
        # Only now, since a producer whose database is silent would hold up its subscribers' reads.
        if any(one.queued for status in self.statuses.values() for one in status.subscriptions):
            statuses, producers = self.statuses, self.available
            self.statuses = self.ask_each(lambda one: with_exact_ages(statuses[one.name], one, producers))

    def ask_each(self, question: Callable[[Declaration], T], only: Declaration | None = None) -> dict[str, T]:
        """The answers of the services that are up. One that fails is not asked again for this page."""
        names = [service.name for service in self.available if only in (None, service)]
        answers, failures = self.fleet.read(names, question)
        self.unavailable |= failures
        return answers

    def ask_one(self, service: Declaration, question: Callable[[Declaration], T]) -> T:
        """One service's answer. Raises `DatabaseUnavailable` if it gives none."""
        answers = self.ask_each(question, service)
        if service.name not in answers:
            raise DatabaseUnavailable(service)
        return answers[service.name]

    @property
    def available(self) -> list[Declaration]:
        """The services that have not failed during this request."""
        return [service for name, service in self.fleet.services.items() if name not in self.unavailable]

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        """A page from its template, with the navigation's counts and the notices."""
        loads = [load for one in self.statuses.values() for load in (one.outbox, *one.subscriptions)]
        page = _templates.get_template(f"{template}.html").render(
            request=self,
            url=self.url,
            loads=loads,
            notices=notices.of_query(self.http.query_params),
            **values,
        )
        return HTMLResponse(page, status)
