"""Everything that the console changes. The request has been authorised, and its origin checked."""

import logging
from collections import Counter
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console.access import address
from dostavka.console.formats import plural
from dostavka.console.picks import picked
from dostavka.console.visit import Visit
from dostavka.operations import DeadLetter, Repair

log = logging.getLogger("dostavka.console")


def replay(visit: Visit) -> Response:
    letters = picked(visit, visit.given.getlist("pick"))
    if len(letters) > 1 and visit.given.get("confirmed") != "replay":
        return _confirm(visit, "replay", letters)
    return _repair(visit, letters, operations.replay, "replayed")


def discard(visit: Visit) -> Response:
    letters = picked(visit, visit.given.getlist("pick"))
    if visit.given.get("confirmed") != "discard":
        return _confirm(visit, "discard", letters)
    return _repair(visit, letters, operations.discard, "discarded")


def pause(visit: Visit) -> Response:
    return _switch(visit, operations.pause, "paused")


def resume(visit: Visit) -> Response:
    return _switch(visit, operations.resume, "resumed")


def _confirm(visit: Visit, verb: str, letters: list[DeadLetter]) -> Response:
    visit.survey()
    example = {letter.group: letter for letter in reversed(letters)}
    groups = [(example[group], count) for group, count in Counter(one.group for one in letters).most_common()]
    return visit.render("confirm", verb=verb, count=len(letters), groups=groups)


def _repair(visit: Visit, letters: list[DeadLetter], repair: Callable[..., Repair], done: str) -> Response:
    changed = unreadable = 0
    for name in dict.fromkeys(letter.service for letter in letters):
        result = repair(visit.service(name), [one for one in letters if one.service == name], by=_who(visit))
        _record(visit, name, f"{done} {plural(len(result.changed), 'dead letter')}")
        changed, unreadable = changed + len(result.changed), unreadable + len(result.unreadable)
    return visit.go_back(**{done: changed, "unreadable": unreadable})


def _switch(visit: Visit, change: Callable[..., list[str]], done: str) -> Response:
    service = visit.service()
    if not (subscription := visit.given.get("subscription")):
        raise HTTPException(400, "Name the subscription.")
    (name,) = change(service, subscription, by=_who(visit))
    _record(visit, service.name, f"{done} {name}")
    return visit.go_back(**{done: 1})


def _who(visit: Visit) -> str:
    return f"{visit.operator!r} (console, from {address(visit.request)!r})"


def _record(visit: Visit, service: str, what: str) -> None:
    # A warning, so that it is kept by an application that has not turned on INFO, where each id is logged.
    log.warning("%s: %s %s", service, _who(visit), what)
