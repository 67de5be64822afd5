"""Everything that the console changes. The request has been authorised, and its origin checked."""

import logging
import re
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from dostavka import operations
from dostavka.console import selection
from dostavka.console.access import address
from dostavka.console.formats import plural
from dostavka.console.request import PageRequest
from dostavka.console.selection import Reference
from dostavka.operations import FailedMessage, Repair, RepairInterrupted
from dostavka.operations.letters import by_wording
from dostavka.operations.repairs import repairs_since

log = logging.getLogger("dostavka.console")

_WORDINGS_SHOWN = 200


@dataclass(frozen=True)
class Action:
    """What one button does to one kind of message."""

    operation: Callable[..., Repair[Any]]
    verb: str
    past: str
    noun: str
    notice: str


_ACTIONS = {
    ("replay", "dead"): Action(operations.replay, "replay", "replayed", "dead letter", "replayed"),
    ("discard", "dead"): Action(operations.discard, "discard", "discarded", "dead letter", "discarded"),
    ("retry", "retrying"): Action(operations.retry_now, "retry", "retried", "retrying message", "retried"),
    ("discard", "retrying"): Action(
        operations.discard_retrying, "discard", "discarded", "retrying message", "discarded_retrying"
    ),
}


def repair(request: PageRequest, verb: str) -> Response:
    """Replay, retry or discard what is selected, or lead to the page that asks first."""
    if not (references := selection.references(request)):
        return request.go_back(unselected=1)
    action = _action(verb, references)
    # The second click of a double click waits here, and then finds out what the first has done.
    with request.fleet.changing(request.service(one.service) for one in references):
        selected = selection.look_up(request, references)
        if not selected.messages or (verb == "retry" and _were_retried(request, references)):
            return _say_what_became_of(request, action, references)
        needs_confirmation = verb == "discard" or len(selected.messages) > 1
        is_confirmed = request.params.get("confirmed") == verb
        if not selected.is_as_shown or (needs_confirmation and not is_confirmed):
            question = request.url("confirm", verb=verb, selected=references, back=request.previous_page())
            return RedirectResponse(question, 303)
        return _carry_out(request, action, selected.messages)


def confirm(request: PageRequest) -> Response:
    """The page that asks. It changes nothing, so it is safe to reload and to come back to."""
    if not (references := selection.references(request)):
        return request.go_back(unselected=1)
    action = _action(request.params.get("verb", ""), references)
    request.read_statuses()
    selected = selection.look_up(request, references)
    if not (messages := selected.messages):
        return _say_what_became_of(request, action, references)
    wordings = by_wording(messages)
    return request.render(
        "confirm",
        action=action,
        count=len(messages),
        has_changed=not selected.is_as_shown,
        wordings=wordings[:_WORDINGS_SHOWN],
        unlisted=sum(map(len, wordings[_WORDINGS_SHOWN:])),
        references=[
            selection.to_messages(request, reference.scope, remaining)
            for reference, remaining in selected.remaining.items()
            if remaining
        ],
    )


def pause(request: PageRequest) -> Response:
    """Pause the subscription that the form names."""
    return _switch(request, operations.pause, "paused")


def resume(request: PageRequest) -> Response:
    """Resume the subscription that the form names."""
    return _switch(request, operations.resume, "resumed")


def confirm_run(request: PageRequest) -> Response:
    """The page that asks before a schedule is run. Its form has an id, so that sending it twice is one run."""
    service, name = request.service(), request.params.get("name", "")
    if name not in service.schedules:
        raise HTTPException(404, "There is no such schedule here.")
    request.read_statuses()
    return request.render("run_schedule", service=service, name=name, request_id=secrets.token_hex(8))


def run_schedule(request: PageRequest) -> Response:
    """Run the schedule that the form names, now."""
    service, name = request.service(), request.params.get("name", "")
    if not re.fullmatch(r"[0-9a-f]{16}", request_id := request.params.get("request_id", "")):
        raise HTTPException(400, "Run a schedule from the overview.")
    operations.run_schedule(service, name, request_id=request_id, by=who(request))
    _record(request, service.name, f"ran the schedule {name}")
    return request.go_back(ran=1)


def _action(verb: str, references: list[Reference]) -> Action:
    if (verb, references[0].kind) not in _ACTIONS:
        raise HTTPException(
            400, "A dead letter is replayed or discarded; a retrying message, retried or discarded."
        )
    return _ACTIONS[verb, references[0].kind]


def _carry_out(request: PageRequest, action: Action, messages: list[FailedMessage]) -> Response:
    changed = unreadable = 0
    for name in dict.fromkeys(message.service for message in messages):
        try:
            done = action.operation(request.service(name), messages, by=who(request))
        except RepairInterrupted as error:  # it has been logged, with the operator's name
            changed += len(error.changed)
            return request.go_back(
                **{action.notice: changed}, of=len(messages), uncertain=len(error.uncertain)
            )
        _record(request, name, f"{action.past} {plural(len(done.changed), action.noun)}")
        changed += len(done.changed)
        unreadable += len(done.unreadable)
    # The others moved on between being looked up and being changed, or needed no hurrying.
    why_left = {"retried": "due", "discarded_retrying": "not_retrying"}.get(action.notice, "gone")
    counts = {
        action.notice: changed,
        "unreadable": unreadable,
        why_left: len(messages) - changed - unreadable,
    }
    return request.go_back(**{notice: count for notice, count in counts.items() if count})


def _repairs_since_shown(request: PageRequest, reference: Reference) -> set[str]:
    """The journal knows, whichever process made them. The outbox has none."""
    if reference.side == "out":
        return set()
    return repairs_since(request.service(reference.service), reference.seqs, reference.shown_at)


def _were_retried(request: PageRequest, references: list[Reference]) -> bool:
    """An attempt can fail between the two clicks of a double click, which must not spend another."""
    return all("retried" in _repairs_since_shown(request, reference) for reference in references)


def _say_what_became_of(request: PageRequest, action: Action, references: list[Reference]) -> Response:
    counts: Counter[str] = Counter()
    for reference in references:
        counts[_fate(action, reference, _repairs_since_shown(request, reference))] += reference.count
    return request.go_back(**counts, already=1)


def _fate(action: Action, reference: Reference, repairs: set[str]) -> str:
    """The name of the notice that says what has happened to messages that are no longer as they were shown."""
    if reference.kind == "dead":
        known = repairs & {"replayed", "discarded"}
        return known.pop() if len(known) == 1 else "gone"
    if "discarded" in repairs:
        return "discarded_retrying"
    return "retried" if "retried" in repairs and action.verb == "retry" else "not_retrying"


def _switch(request: PageRequest, change: Callable[..., list[str]], done: str) -> Response:
    service = request.service()
    if not (subscription := request.params.get("subscription")):
        raise HTTPException(400, "Name the subscription.")
    (name,) = change(service, subscription, by=who(request))
    _record(request, service.name, f"{done} {name}")
    return request.go_back(**{done: 1})


def who(request: PageRequest) -> str:
    """The operator's name and address, for the log."""
    return f"{request.operator!r} (console, from {address(request.http)!r})"


def _record(request: PageRequest, service: str, what: str) -> None:
    # A warning, so that it is kept by an application that has not turned on INFO, where each id is logged.
    log.warning("%s: %s %s", service, who(request), what)
