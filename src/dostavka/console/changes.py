"""Everything that the console changes. The request has been authorised, and its origin checked."""

import logging
from collections import Counter
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console.access import address
from dostavka.console.formats import plural
from dostavka.console.selection import picked
from dostavka.console.request import PageRequest
from dostavka.operations import DeadLetter, Repair

log = logging.getLogger("dostavka.console")


def replay(request: PageRequest) -> Response:
    letters = picked(request, request.params.getlist("selected"))
    if len(letters) > 1 and request.params.get("confirmed") != "replay":
        return _confirm(request, "replay", letters)
    return _repair(request, letters, operations.replay, "replayed")


def discard(request: PageRequest) -> Response:
    letters = picked(request, request.params.getlist("selected"))
    if request.params.get("confirmed") != "discard":
        return _confirm(request, "discard", letters)
    return _repair(request, letters, operations.discard, "discarded")


def pause(request: PageRequest) -> Response:
    return _switch(request, operations.pause, "paused")


def resume(request: PageRequest) -> Response:
    return _switch(request, operations.resume, "resumed")


def _confirm(request: PageRequest, verb: str, letters: list[DeadLetter]) -> Response:
    request.read_statuses()
    example = {letter.group: letter for letter in reversed(letters)}
    groups = [(example[group], count) for group, count in Counter(one.group for one in letters).most_common()]
    return request.render("confirm", verb=verb, count=len(letters), groups=groups)


def _repair(request: PageRequest, letters: list[DeadLetter], repair: Callable[..., Repair], done: str) -> Response:
    changed = unreadable = 0
    for name in dict.fromkeys(letter.service for letter in letters):
        result = repair(request.service(name), [one for one in letters if one.service == name], by=_who(request))
        _record(request, name, f"{done} {plural(len(result.changed), 'dead letter')}")
        changed, unreadable = changed + len(result.changed), unreadable + len(result.unreadable)
    return request.go_back(**{done: changed, "unreadable": unreadable})


def _switch(request: PageRequest, change: Callable[..., list[str]], done: str) -> Response:
    service = request.service()
    if not (subscription := request.params.get("subscription")):
        raise HTTPException(400, "Name the subscription.")
    (name,) = change(service, subscription, by=_who(request))
    _record(request, service.name, f"{done} {name}")
    return request.go_back(**{done: 1})


def _who(request: PageRequest) -> str:
    return f"{request.operator!r} (console, from {address(request.http)!r})"


def _record(request: PageRequest, service: str, what: str) -> None:
    # A warning, so that it is kept by an application that has not turned on INFO, where each id is logged.
    log.warning("%s: %s %s", service, _who(request), what)
