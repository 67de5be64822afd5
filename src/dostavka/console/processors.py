"""The page on what processors remember."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka.console.request import PAGE, PageRequest
from dostavka.contracts import bounded
from dostavka.operations import processors


def processor(request: PageRequest) -> Response:
    """The page of one processor's keys and late events, or of one key's."""
    every = [(one.name, name) for one in request.fleet.services.values() for name in processors.names(one)]
    request.read_statuses()
    if not every:
        return request.render("processors", every=every)
    chosen = (request.params.get("service", every[0][0]), request.params.get("name", every[0][1]))
    if chosen not in every:
        raise HTTPException(404, "There is no such processor here.")
    service, name = request.service(chosen[0]), chosen[1]
    key, after, entry = (
        request.params.get("key", ""),
        bounded(request.params.get("after", "")),
        request.whole_number("late"),
    )
    found = request.ask_each(
        lambda one: (
            processors.key_state(one, name, key)
            if key
            else processors.key_states(one, name, after=after, limit=PAGE + 1),
            processors.late_events(one, name, key=key or None, after=entry, limit=PAGE + 1),
        ),
        service,
    )
    keys, late = found.get(service.name, ([], []))
    more = len(keys) > PAGE
    if more:  # the next page starts after a whole key, so one key's stages must stay together
        keys = [one for one in keys if one.key != keys[-1].key] or keys
    return request.render("processors", every=every, chosen=chosen, key=key, keys=keys, more=more, late=late)
