"""The pages on dead letters and retrying messages. They do not refresh themselves, so ticks stay put."""

from starlette.responses import RedirectResponse, Response

from dostavka import operations
from dostavka.console import notices, selection
from dostavka.console.request import PAGE, PageRequest
from dostavka.operations import Selection
from dostavka.operations.letters import by_wording

_WORDINGS_SHOWN = 10


def groups(request: PageRequest) -> Response:
    """The page of every service's dead letters, grouped by cause."""
    request.read_statuses()
    found = request.ask_each(operations.dead_groups)
    every = sorted((one for some in found.values() for one in some), key=lambda one: -one.count)
    return request.render("dead", groups=request.page_of(every), selection=selection)


def group(request: PageRequest) -> Response:
    """The page of one group: its wordings, a traceback and its letters."""
    service, group = request.service(), request.params.get("group", "")
    request.read_statuses()
    letters = request.ask_one(service, lambda one: operations.dead_letters(one, Selection(group=group)))
    if not letters:  # the last of them has just been repaired
        outcome = {name: request.params.get(name) for name in notices.PARAMETERS}
        return RedirectResponse(request.url("dead", **outcome), 303)
    wordings = by_wording(letters)
    example = wordings[0][0]
    only_example = Selection(group=group, seqs=range(example.seq, example.seq + 1))
    details = request.ask_one(service, lambda one: operations.dead_letter_details(one, only_example))
    tracebacks = [entry.traceback for one in details for entry in one.history if entry.traceback]
    return request.render(
        "letters",
        example=example,
        whole_group=selection.to_messages(request, group, letters),
        wordings=wordings[:_WORDINGS_SHOWN],
        other_wordings=len(wordings[_WORDINGS_SHOWN:]),
        letters=request.page_of(letters),
        traceback=tracebacks[-1] if tracebacks else None,
        selection=selection,
    )


def retrying(request: PageRequest) -> Response:
    """The page of messages that wait for their next attempt."""
    request.read_statuses()
    # One more than this page needs, to learn whether there is a next one.
    limit = request.whole_number("offset") + PAGE + 1
    found = request.ask_each(lambda one: operations.retrying(one, limit=limit))
    every = [message for some in found.values() for message in some]
    return request.render("retrying", messages=request.page_of(every), selection=selection)
