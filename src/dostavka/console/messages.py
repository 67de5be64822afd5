"""Finding messages, and one message's way."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console import states
from dostavka.console.selection import pick
from dostavka.console.request import PAGE, PageRequest
from dostavka.operations import Selection, Trace

KINDS = {"": "Anything", "id": "Message id", "key": "Key", "correlation": "Correlation id"}


def _trace(request: PageRequest, term: str, by: str) -> Trace:
    if not term or not request.available:
        return Trace(term, (), False)
    return operations.trace(term, *request.available, by=by or None, limit=PAGE)  # type: ignore[arg-type]


def search(request: PageRequest) -> Response:
    term, by = request.params.get("q", ""), request.params.get("by", "")
    if by not in KINDS:
        raise HTTPException(400, "Search by id, key or correlation.")
    request.read_statuses()
    found = _trace(request, term, by)
    if not found.messages and term != term.strip():  # pasted with a space, unless a key really has one
        found = _trace(request, term.strip(), by)
    return request.render("search", term=term, by=by, kinds=KINDS, found=found)


def message(request: PageRequest) -> Response:
    term, source = request.params.get("id", ""), request.params.get("source")
    request.read_statuses()
    found = _trace(request, term, "id")
    journeys = [one for one in found.messages if source in (None, one.source)]
    if len(journeys) != 1:  # none, or one id from several senders
        return request.render("search", 200 if journeys else 404, term=term, by="id", kinds=KINDS, found=found)
    (journey,) = journeys
    waits = [wait for wait in (journey.wait, *(one.wait for one in journey.receptions)) if wait]
    dead_in = {wait.service for wait in waits if wait.state == "dead"}
    keepers = {journey.producer, *(one.service for one in journey.receptions)}
    letters = request.ask_each(
        lambda one: operations.dead_letters(one, Selection(ids=(journey.id,))) if one.name in dead_in else []
    )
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
        unfinished=bool(waits or request.unavailable),
        picks={
            (one.service, one.subscription): pick(one)
            for some in letters.values()
            for one in some
            if one.source == journey.source
        },
        content=next(filter(None, contents.values()), None),
    )
