"""The page that shows what a rename or a removal has left behind, and moves or retires it."""

import logging
from collections.abc import Callable

from starlette.responses import RedirectResponse, Response

from dostavka import operations
from dostavka.console.changes import who
from dostavka.console.formats import sentence
from dostavka.console.request import PageRequest
from dostavka.declarations.declaration import Declaration
from dostavka.errors import DostavkaError, summary
from dostavka.operations import Leftover, OperationError

log = logging.getLogger("dostavka.console")


def alerts(request: PageRequest) -> dict[str, dict[str, str]]:
    """What to say of each leftover on the overview, with the label and address of its links.

    Services that share a database all find the same leftover service. It is named once, and linked to each
    service that it may have become.
    """
    found: dict[str, dict[str, str]] = {}
    for name, status in request.statuses.items():
        for one in status.leftovers:
            address = request.url("cleanup", service=name, kind=one.kind, name=one.name)
            if one.kind == "subscription":
                found[f"In {name}, {one.text}."] = {"Clean up": address}
            else:
                links = found.setdefault(f"{sentence(one.text)}.", {})
                links |= {f"Renamed to {name}?": address} if one.successor else {}
    return found


def page(request: PageRequest) -> Response:
    """It changes nothing, so it is safe to reload and to come back to."""
    service = request.service()
    request.read_statuses()
    leftover = request.ask_one(service, lambda one: _leftover(request, one))
    if leftover is None:
        return request.render("cleanup", service=service, plan=None, refusal=None)
    new = request.params.get("new") or leftover.successor

    def plan(one: Declaration) -> operations.Plan | OperationError:
        try:
            if leftover.kind == "service":
                return operations.plan_rename_service(one, leftover.name)
            if new is None:
                return operations.plan_retire(one, leftover.name)
            return operations.plan_rename(one, leftover.name, new)
        except OperationError as refusal:
            return refusal

    found = request.ask_one(service, plan)
    if isinstance(found, OperationError):
        return request.render("cleanup", service=service, plan=None, refusal=summary(found))
    return request.render("cleanup", service=service, plan=found, refusal=None)


def rename(request: PageRequest) -> Response:
    """Move a leftover's messages and rows to its new name."""

    def move(service: Declaration, leftover: Leftover) -> dict[str, int]:
        if leftover.kind == "service":
            done = operations.rename_service(service, leftover.name, by=who(request))
        else:
            done = operations.rename(service, leftover.name, request.params.get("new"), by=who(request))
        return {"renamed": 1, "handled_twice": done.handled_twice}

    return _clean_up(request, move)


def retire(request: PageRequest) -> Response:
    """Delete a leftover subscription, with its queue and rows."""

    def delete(service: Declaration, leftover: Leftover) -> dict[str, int]:
        done = operations.retire(service, leftover.name, by=who(request))
        return {"retired": 1, "retired_messages": done.messages}

    return _clean_up(request, delete)


def _clean_up(request: PageRequest, change: Callable[[Declaration, Leftover], dict[str, int]]) -> Response:
    service = request.service()
    # The second click of a double click waits here, and then finds nothing left.
    with request.fleet.changing([service]):
        try:
            leftover = _leftover(request, service)
            outcome = {"cleaned_up": 1} if leftover is None else change(service, leftover)
        except DostavkaError as error:
            log.warning("%s: %s could not clean up: %s", service.name, who(request), summary(error))
            which = {name: request.params.get(name) for name in ("service", "kind", "name", "new")}
            return RedirectResponse(request.url("cleanup", **which, unfinished=1), 303)
    return RedirectResponse(request.url(**{notice: count for notice, count in outcome.items() if count}), 303)


def _leftover(request: PageRequest, service: Declaration) -> Leftover | None:
    """The one that the request names. The console's own services are none, even while they are stopped."""
    wanted = request.params.get("kind"), request.params.get("name")
    found = operations.leftovers(service, peers=request.fleet.services.values())
    return next((one for one in found if (one.kind, one.name) == wanted), None)
