"""Finding messages, and one message's way."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console import states
from dostavka.console.picks import pick
from dostavka.console.visit import PAGE, Visit
from dostavka.operations import Selection, Trace

KINDS = {"": "Anything", "id": "Message id", "key": "Key", "correlation": "Correlation id"}


def _trace(visit: Visit, term: str, by: str) -> Trace:
    if not term or not visit.up:
        return Trace(term, (), False)
    return operations.trace(term, *visit.up, by=by or None, limit=PAGE)  # type: ignore[arg-type]


def search(visit: Visit) -> Response:
    term, by = visit.given.get("q", ""), visit.given.get("by", "")
    if by not in KINDS:
        raise HTTPException(400, "Search by id, key or correlation.")
    visit.survey()
    found = _trace(visit, term, by)
    if not found.messages and term != term.strip():  # pasted with a space, unless a key really has one
        found = _trace(visit, term.strip(), by)
    return visit.render("search", term=term, by=by, kinds=KINDS, found=found)


def message(visit: Visit) -> Response:
    term, source = visit.given.get("id", ""), visit.given.get("source")
    visit.survey()
    found = _trace(visit, term, "id")
    journeys = [one for one in found.messages if source in (None, one.source)]
    if len(journeys) != 1:  # none, or one id from several senders
        return visit.render("search", 200 if journeys else 404, term=term, by="id", kinds=KINDS, found=found)
    (journey,) = journeys
    waits = [wait for wait in (journey.wait, *(one.wait for one in journey.receptions)) if wait]
    dead_in = {wait.service for wait in waits if wait.state == "dead"}
    keepers = {journey.producer, *(one.service for one in journey.receptions)}
    letters = visit.each(
        lambda one: operations.dead_letters(one, Selection(ids=(journey.id,))) if one.name in dead_in else []
    )
    contents = visit.each(
        lambda one: operations.content(one, journey.id, journey.source) if one.name in keepers else None
    )
    badge = states.of_journey(journey)
    if visit.down and badge.tone == "good":  # a subscriber that cannot be read may not be done
        badge = states.Badge("Partly known", "warn")
    return visit.render(
        "message",
        journey=journey,
        badge=badge,
        unfinished=bool(waits or visit.down),
        picks={
            (one.service, one.subscription): pick(one)
            for some in letters.values()
            for one in some
            if one.source == journey.source
        },
        content=next(filter(None, contents.values()), None),
    )
