"""Finding messages, and one message's way."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console import chains, selection, states
from dostavka.console.request import PAGE, ListPage, PageRequest
from dostavka.declarations.declaration import Declaration
from dostavka.operations import FailedMessage, Journey, Selection, Trace
from dostavka.operations.tracing import trace_pasted

KINDS = {"": "Anything", "id": "Message id", "key": "Key", "correlation": "Correlation id"}

_LONGEST_CHAIN = 200


def _trace(request: PageRequest, term: str, by: str, limit: int = PAGE, offset: int = 0) -> Trace:
    if not term or not request.available:
        return Trace(term, (), False)
    return trace_pasted(term, *request.available, by=by or None, limit=limit, offset=offset)


def search(request: PageRequest) -> Response:
    """The page of the messages with an id, a key or a correlation id."""
    term, by = request.params.get("q", ""), request.params.get("by", "")
    if by not in KINDS:
        raise HTTPException(400, "Search by id, key or correlation.")
    request.read_statuses()
    offset = request.whole_number("offset")
    found = _trace(request, term, by, offset=offset)
    unfinished_first = sorted(found.messages, key=lambda journey: not journey.waits)
    return _results(request, 200, term, by, ListPage(unfinished_first, offset, found.truncated))


def _results(request: PageRequest, status: int, term: str, by: str, page: ListPage[Journey]) -> Response:
    return request.render("search", status, term=term, by=by, kinds=KINDS, found=page)


def chain(request: PageRequest) -> Response:
    """The page that draws the messages of one correlation id."""
    term = request.params.get("id", "")
    request.read_statuses()
    found = _trace(request, term, "correlation", _LONGEST_CHAIN)
    if not found.messages:
        return _results(request, 404, term, "correlation", ListPage([], 0, False))
    return request.render(
        "chain", found=found, chain=chains.chain(found.messages), current=request.params.get("at")
    )


def message(request: PageRequest) -> Response:
    """The page of one message: its way, its attempts and its content."""
    term, source = request.params.get("id", ""), request.params.get("source")
    request.read_statuses()
    found = _trace(request, term, "id")
    journeys = [one for one in found.messages if source in (None, one.source)]
    if len(journeys) != 1:  # none, or one id from several senders
        return _results(request, 200 if journeys else 404, term, "id", ListPage(found.messages, 0, False))
    (journey,) = journeys
    on_its_way = {journey.producer, *(one.service for one in journey.receptions)}
    failures = request.ask_each(lambda one: _failures(one, journey))
    contents = request.ask_each(
        lambda one: operations.content(one, journey.id, journey.source) if one.name in on_its_way else None
    )
    badge = states.of_journey(journey)
    if request.unavailable and badge.tone == "good":  # a subscriber that cannot be read may not be done
        badge = states.Badge("Partly known", "warn")
    return request.render(
        "message",
        journey=journey,
        badge=badge,
        unfinished=bool(journey.waits or request.unavailable),
        references={
            (one.service, one.subscription): selection.to_message(request, one)
            for some in failures.values()
            for one in some
        },
        content=next(filter(None, contents.values()), None),
    )


def _failures(service: Declaration, journey: Journey) -> list[FailedMessage]:
    """The copies of a message in one service that an operator can repair."""
    states_here = {wait.state for wait in journey.waits if wait.service == service.name}
    this_message = Selection(ids=(journey.id,))
    found: list[FailedMessage] = []
    if "dead" in states_here:
        found += operations.dead_letters(service, this_message)
    if states_here - {"dead"}:  # a retrying message may be waiting for something else too, such as a pause
        found += operations.retrying(service, this_message)
    return [one for one in found if one.source == journey.source]
