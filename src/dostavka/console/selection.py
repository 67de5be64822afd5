"""How a form names exactly the failed messages that its page showed.

A group may have a hundred thousand letters, too many to list in a form. So a form describes them, and
carries the sum of their fingerprints. If the messages that fit the description later give another sum,
they are no longer the ones that the operator saw.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError
from starlette.exceptions import HTTPException

from dostavka import operations
from dostavka.console.request import PageRequest
from dostavka.operations import DeadGroup, DeadLetter, FailedMessage, Selection
from dostavka.operations.letters import digest

Kind = Literal["dead", "retrying"]

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_FINGERPRINTS = 2**56
_Number = Annotated[int, Field(ge=0, lt=2**57)]


@dataclass(frozen=True)
class Reference:
    """Some failed messages of one queue. As text, it is the value of a checkbox or a button."""

    kind: Kind
    side: Literal["in", "out"]
    scope: str
    """Names a group, one wording within a group, or one message."""
    first_seq: _Number
    last_seq: _Number
    count: _Number
    fingerprint: _Number
    last_failure: _Number
    """In microseconds, as is `shown`. A letter that died later was not on the page."""
    shown: _Number
    service: str

    def __str__(self) -> str:
        return "~".join(map(str, astuple(self)))

    @property
    def seqs(self) -> range:
        """The numbers among which its messages lie."""
        return range(self.first_seq, self.last_seq + 1)

    @property
    def shown_at(self) -> datetime:
        """When its page was read, by the database's clock."""
        return _EPOCH + self.shown * _MICROSECOND


_REFERENCE = TypeAdapter(Reference)


def to_message(request: PageRequest, message: FailedMessage) -> Reference:
    """A reference to one message."""
    return to_messages(request, _message_scope(message), [message])


def to_wording(request: PageRequest, letters: Sequence[DeadLetter]) -> Reference:
    """A reference to the letters of one group that have exactly the same error."""
    return to_messages(request, _wording_scope(letters[0]), letters)


def to_group(request: PageRequest, group: DeadGroup) -> Reference:
    """A reference to a whole group, made from its totals."""
    return replace(
        to_message(request, group.first),
        scope=group.group,
        last_seq=group.last_seq,
        count=group.count,
        fingerprint=group.fingerprint % _FINGERPRINTS,
        last_failure=_microseconds(group.last_failed_at),
    )


def to_messages(request: PageRequest, scope: str, messages: Sequence[FailedMessage]) -> Reference:
    """A reference to these messages of one queue, which are in order."""
    first = messages[0]
    return Reference(
        kind="dead" if isinstance(first, DeadLetter) else "retrying",
        side="out" if first.subscription is None else "in",
        scope=scope,
        first_seq=first.seq,
        last_seq=messages[-1].seq,
        count=len(messages),
        fingerprint=_fingerprint(messages),
        last_failure=_microseconds(max(message.failed_at for message in messages)),
        shown=_microseconds(request.statuses[first.service].at),
        service=first.service,
    )


def references(request: PageRequest) -> list[Reference]:
    """What a form or an address has selected."""
    found = [_parse(text) for text in dict.fromkeys(request.params.getlist("selected"))]
    if len({reference.kind for reference in found}) > 1:
        raise HTTPException(400, "Select either dead letters or retrying messages.")
    return found


@dataclass(frozen=True)
class Selected:
    """The messages that each reference still has."""

    remaining: dict[Reference, list[FailedMessage]]

    @property
    def messages(self) -> list[FailedMessage]:
        """Each once, though a letter may be selected both alone and with its group."""
        return list(dict.fromkeys(message for some in self.remaining.values() for message in some))

    @property
    def is_as_shown(self) -> bool:
        """Whether each reference still has exactly the messages that its page showed."""
        return all(_fingerprint(some) == reference.fingerprint for reference, some in self.remaining.items())


def look_up(request: PageRequest, wanted: list[Reference]) -> Selected:
    """Find the messages that references describe, as they are now."""
    remaining = {}
    for service in dict.fromkeys(reference.service for reference in wanted):
        here = [reference for reference in wanted if reference.service == service]
        by_scope = _read_by_scope(request, here)
        for reference in here:
            remaining[reference] = [one for one in by_scope[reference.scope] if _was_shown(one, reference)]
    return Selected(remaining)


def _read_by_scope(request: PageRequest, here: list[Reference]) -> defaultdict[str, list[FailedMessage]]:
    """One read serves all of a service's references."""
    seqs = range(min(one.seqs.start for one in here), max(one.seqs.stop for one in here))
    service, selection = request.service(here[0].service), Selection(seqs=seqs)
    by_scope: defaultdict[str, list[FailedMessage]] = defaultdict(list)
    if here[0].kind == "dead":
        for letter in request.ask_one(service, partial(operations.dead_letters, selection=selection)):
            for scope in (letter.group, _wording_scope(letter), _message_scope(letter)):
                by_scope[scope].append(letter)
    else:
        for message in request.ask_one(service, partial(operations.retrying, selection=selection)):
            by_scope[_message_scope(message)].append(message)
    return by_scope


def _was_shown(message: FailedMessage, reference: Reference) -> bool:
    # A retrying message goes on failing while the operator reads about it, and is still the one that is meant.
    died_later = reference.kind == "dead" and _microseconds(message.failed_at) > reference.last_failure
    return message.seq in reference.seqs and not died_later


def _parse(text: str) -> Reference:
    names = list(Reference.__annotations__)
    try:
        return _REFERENCE.validate_python(dict(zip(names, text.split("~", len(names) - 1), strict=False)))
    except ValidationError:
        raise HTTPException(400, "The selection cannot be read. Reload the list and select again.") from None


def _message_scope(message: FailedMessage) -> str:
    return digest(message.subscription, message.seq)[:12]


def _wording_scope(letter: DeadLetter) -> str:
    return digest(letter.group, letter.error)[:12]


def _fingerprint(messages: Sequence[FailedMessage]) -> int:
    return sum(message.fingerprint for message in messages) % _FINGERPRINTS


def _microseconds(at: datetime) -> int:
    return (at - _EPOCH) // _MICROSECOND
