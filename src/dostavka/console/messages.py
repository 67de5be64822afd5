"""Finding messages, and one message's way."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console import chains, selection, states
from dostavka.console.request import PAGE, PageRequest
from dostavka.declarations.declaration import Declaration
from dostavka.operations import FailedMessage, Journey, Selection, Trace
from dostavka.operations.common import spellings

KINDS = {"": "Anything", "id": "Message id", "key": "Key", "correlation": "Correlation id"}

_LONGEST_CHAIN = 200


def _trace(request: PageRequest, term: str, by: str, limit: int = PAGE) -> Trace:
    if not term or not request.available:
        return Trace(term, (), False)
    return operations.trace(term, *request.available, by=by or None, limit=limit)  # type: ignore[arg-type]


def search(request: PageRequest) -> Response:
    term, by = request.params.get("q", ""), request.params.get("by", "")
    if by not in KINDS:
        raise HTTPException(400, "Search by id, key or correlation.")
    request.read_statuses()
    for spelling in spellings(term):
        if (found := _trace(request, spelling, by)).messages:
            break
    return request.render("search", term=term, by=by, kinds=KINDS, found=found)


def chain(request: PageRequest) -> Response:
    term = request.params.get("id", "")
    request.read_statuses()
    found = _trace(request, term, "correlation", _LONGEST_CHAIN)
    if not found.messages:
        return request.render("search", 404, term=term, by="correlation", kinds=KINDS, found=found)
    return request.render(
        "chain", found=found, chain=chains.chain(found.messages), current=request.params.get("at")
    )


def message(request: PageRequest) -> Response:
    term, source = request.params.get("id", ""), request.params.get("source")
    request.read_statuses()
    found = _trace(request, term, "id")
    journeys = [one for one in found.messages if source in (None, one.source)]
    if len(journeys) != 1:  # none, or one id from several senders
        return request.render(
            "search", 200 if journeys else 404, term=term, by="id", kinds=KINDS, found=found
        )
    (journey,) = journeys
    keepers = {journey.producer, *(one.service for one in journey.receptions)}
    failures = request.ask_each(lambda one: _failures(one, journey))
    contents = request.ask_each(
        lambda one: operations.content(one, journey.id, journey.source) if one.name in keepers else None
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
