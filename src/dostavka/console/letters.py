"""The pages on dead letters. They do not refresh themselves, so a button acts on what was read."""

from starlette.responses import RedirectResponse, Response

from dostavka import operations
from dostavka.console.selection import pick
from dostavka.console.request import PAGE, PageRequest
from dostavka.operations import Selection


def groups(request: PageRequest) -> Response:
    offset = request.whole_number("offset")
    request.read_statuses()
    found = request.ask_each(operations.dead_groups)
    every = sorted((one for some in found.values() for one in some), key=lambda one: -one.count)
    return request.render(
        "dead",
        groups=every[offset : offset + PAGE],
        offset=offset,
        more=len(every) > offset + PAGE,
        pick=pick,
    )


def group(request: PageRequest) -> Response:
    service, offset = request.service(), request.whole_number("offset")
    selection = Selection(group=request.params.get("group", ""))
    request.read_statuses()
    found = request.ask_one(service, lambda one: operations.dead_groups(one, selection))
    if not found:  # the last of them has just been repaired
        done = {name: request.params.get(name) for name in ("replayed", "discarded")}
        return RedirectResponse(request.url("dead", **done), 303)
    letters = request.ask_one(
        service, lambda one: operations.dead_letters(one, selection, limit=PAGE, offset=offset)
    )
    details = request.ask_one(service, lambda one: operations.dead_letter_details(one, selection, limit=1))
    tracebacks = [entry.traceback for one in details for entry in one.history if entry.traceback]
    return request.render(
        "letters",
        group=found[0],
        letters=letters,
        traceback=tracebacks[-1] if tracebacks else None,
        offset=offset,
        more=found[0].count > offset + PAGE,
        pick=pick,
    )
