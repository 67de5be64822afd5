"""The pages on dead letters. They do not refresh themselves, so a button acts on what was read."""

from starlette.responses import RedirectResponse, Response

from dostavka import operations
from dostavka.console.picks import pick
from dostavka.console.visit import PAGE, Visit
from dostavka.operations import Selection


def groups(visit: Visit) -> Response:
    offset = visit.whole("offset")
    visit.survey()
    found = visit.each(operations.dead_groups)
    every = sorted((one for some in found.values() for one in some), key=lambda one: -one.count)
    return visit.render(
        "dead",
        groups=every[offset : offset + PAGE],
        offset=offset,
        more=len(every) > offset + PAGE,
        pick=pick,
    )


def group(visit: Visit) -> Response:
    service, offset = visit.service(), visit.whole("offset")
    selection = Selection(group=visit.given.get("group", ""))
    visit.survey()
    found = visit.one(service, lambda one: operations.dead_groups(one, selection))
    if not found:  # the last of them has just been repaired
        done = {name: visit.given.get(name) for name in ("replayed", "discarded")}
        return RedirectResponse(visit.url("dead", **done), 303)
    letters = visit.one(
        service, lambda one: operations.dead_letters(one, selection, limit=PAGE, offset=offset)
    )
    details = visit.one(service, lambda one: operations.dead_letter_details(one, selection, limit=1))
    tracebacks = [entry.traceback for one in details for entry in one.history if entry.traceback]
    return visit.render(
        "letters",
        group=found[0],
        letters=letters,
        traceback=tracebacks[-1] if tracebacks else None,
        offset=offset,
        more=found[0].count > offset + PAGE,
        pick=pick,
    )
