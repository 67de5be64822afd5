"""Finding and reading failed messages, dead or retrying, of the outbox and of every subscription."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, TypeVar

from pydantic_core import from_json

from dostavka.contracts import bounded
from dostavka.declarations.declaration import Declaration
from dostavka.operations import causes
from dostavka.operations.common import maybe_moment, moment, queue_tables, run, subscription_name
from dostavka.operations.contents import written_headers
from dostavka.store.holds import QueueTable
from dostavka.store.records import Reason, State, split_key
from dostavka.store.reports import letters
from dostavka.store.reports.letters import Pending
from dostavka.store.sql import Sql

_EVERY_NUMBER = range(2**62)
_WORDINGS_IN_A_GROUP = 3


def digest(*values: object) -> str:
    """A hash of some plain values, in hexadecimal. It is the same in every process."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()


@dataclass(frozen=True)
class FailedMessage:
    """A message whose latest attempt failed: a `DeadLetter` or a `RetryingMessage`.

    Attributes:
        id: Its id.
        service: The service in whose database it waits.
        subscription: None for a message in the outbox that the broker did not take.
        seq: Its number in the inbox or the outbox.
        source: Who sent it.
        type: Its type.
        key: The key that it is ordered by, if any.
        key_space: That key's space, if any.
        attempts: How many it has spent.
        reason: The kind of failure, such as failed, rejected, timeout, crashed or contract.
        error: The latest error, in one line.
        failed_at: When that was.
    """

    id: str
    service: str
    subscription: str | None
    seq: int
    source: str
    type: str
    key: str | None
    key_space: str | None
    attempts: int
    reason: str
    error: str
    failed_at: datetime

    @property
    def fingerprint(self) -> int:
        """Tells this message from every other."""
        return int(digest(self.service, self.subscription, self.seq, self.id)[:32], 16)


@dataclass(frozen=True)
class RetryingMessage(FailedMessage):
    """A message that will be tried again by itself. Its key's later messages wait meanwhile.

    Attributes:
        due_at: When its next attempt is due. None once that time has come.
    """

    due_at: datetime | None


@dataclass(frozen=True)
class DeadLetter(FailedMessage):
    """A message that will not be tried again until it is replayed.

    Attributes:
        raised_at: The file, line and function that raised its error. None if it has no traceback.
    """

    raised_at: str | None

    @property
    def group(self) -> str:
        """Equal for letters of one queue and type whose errors are of one type, raised at one place."""
        cause = causes.cause(self.reason, self.error, self.raised_at)
        return digest(self.service, self.subscription, self.type, self.reason, cause)[:12]

    @property
    def fingerprint(self) -> int:
        """Names this death of this message: it changes if the message is replayed and dies again."""
        return int(digest(super().fingerprint, self.failed_at.timestamp(), self.error)[:32], 16)


Failed = TypeVar("Failed", bound=FailedMessage)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The failed messages that meet every condition given. With none given, all of them.

    Attributes:
        ids: Any of these message ids.
        subscription: In this subscription.
        outbox: In the outbox. Together with `subscription`, in either.
        type: Of this type.
        key: With this key, in any key space.
        error: Text within the error or its reason, in any case.
        group: A `DeadGroup.group`. Only dead letters are in groups.
        seqs: The numbers, in the inbox or the outbox, to look among.
    """

    ids: tuple[str, ...] = ()
    subscription: str | None = None
    outbox: bool = False
    type: str | None = None
    key: str | None = None
    error: str | None = None
    group: str | None = None
    seqs: range = _EVERY_NUMBER

    def __post_init__(self) -> None:
        ids = [self.ids] if isinstance(self.ids, str) else self.ids
        object.__setattr__(self, "ids", tuple(map(bounded, ids)))

    def matches(self, letter: FailedMessage) -> bool:
        """Whether a message meets the conditions, apart from `subscription` and `outbox`."""
        return (
            (not self.ids or letter.id in self.ids)
            and letter.seq in self.seqs
            and self.type in (None, letter.type)
            and (self.key is None or bounded(self.key) == letter.key)
            and (self.error is None or self.error.casefold() in f"{letter.reason}: {letter.error}".casefold())
            and (self.group is None or (isinstance(letter, DeadLetter) and self.group == letter.group))
        )


ALL = Selection()


@dataclass(frozen=True)
class Entry:
    """One thing that happened to a message in an inbox. `str` gives it in words.

    Attributes:
        at: When it happened.
        attempt: The number of a failed attempt; otherwise 0.
        event: A failed attempt's reason, or replayed, released, retried or discarded.
        error: A failed attempt's error, in one line.
        traceback: Its traceback, if it has one.
    """

    at: datetime
    attempt: int
    event: str
    error: str | None
    traceback: str | None

    def __str__(self) -> str:
        if self.error is None:
            return "retried early" if self.event == "retried" else self.event
        if self.event == Reason.DEFERRED:
            return self.error
        if self.event in (Reason.CONTRACT, Reason.PROBE):  # these spend no attempt
            return f"{'probe failed' if self.event == Reason.PROBE else 'refused'}: {self.error}"
        outcome = "timed out" if self.event == Reason.TIMEOUT else self.event
        return f"attempt {self.attempt} {outcome}: {self.error}"


@dataclass(frozen=True)
class DeadLetterDetail(DeadLetter):
    """A dead letter with its content and its attempts.

    Attributes:
        body_base64: Its exact bytes, in a form that JSON can hold.
        body_text: The same as text, with escapes for what is no UTF-8.
        headers: Its AMQP headers.
        properties: Its other AMQP properties.
        history: Its failed attempts and repairs, oldest first. The outbox keeps none.
    """

    body_base64: str
    body_text: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    history: tuple[Entry, ...]

    @property
    def body(self) -> bytes:
        """Its exact bytes."""
        return base64.b64decode(self.body_base64)


@dataclass(frozen=True)
class Wording:
    """One exact text of an error.

    Attributes:
        error: The text.
        count: How many messages have it.
    """

    error: str
    count: int


@dataclass(frozen=True)
class DeadGroup:
    """Dead letters with one cause. Their errors may still be worded differently, as "HTTP 404" and "HTTP 503".

    Attributes:
        group: Selects these letters, as `Selection(group=...)`.
        count: How many there are.
        first: The one that arrived first.
        last_failed_at: When the latest of them died.
        fingerprint: The sum of their fingerprints, which tells later whether they are still the same ones.
        last_seq: The highest of their numbers.
        wordings: The three commonest, or as many as there are.
        other_wordings: How many more there are.
    """

    group: str
    count: int
    first: DeadLetter
    last_failed_at: datetime
    fingerprint: int
    last_seq: int
    wordings: tuple[Wording, ...]
    other_wordings: int


def select_dead(sql: Sql, service: Declaration, selection: Selection) -> Iterator[DeadLetter]:
    """The dead letters of a selection, read a page at a time."""
    for subscription, queue_table in _selected_queues(sql, service, selection).items():
        for row, traceback in letters.dead(sql, queue_table, selection.seqs):
            if selection.matches(letter := _dead_letter(service, subscription, row, traceback)):
                yield letter


def select_retrying(sql: Sql, service: Declaration, selection: Selection) -> Iterator[RetryingMessage]:
    """The retrying messages of a selection."""
    for subscription, queue_table in _selected_queues(sql, service, selection).items():
        for row in letters.retrying(sql, queue_table, selection.seqs):
            if selection.matches(message := _retrying_message(service, subscription, row)):
                yield message


def as_failed(
    sql: Sql, service: Declaration, subscription: str | None, queue_table: QueueTable, row: Pending
) -> DeadLetter | RetryingMessage | None:
    """A row of an outbox or an inbox as what an operator can repair. None if it has not failed."""
    if row.state != State.DEAD:
        return None if row.reason is None else _retrying_message(service, subscription, row)
    for dead_row, traceback in letters.dead(sql, queue_table, range(row.seq, row.seq + 1)):
        return _dead_letter(service, subscription, dead_row, traceback)
    return None


def _selected_queues(sql: Sql, service: Declaration, selection: Selection) -> dict[str | None, QueueTable]:
    queues = queue_tables(sql, service)
    wanted: list[str | None] = [None] if selection.outbox else []
    if selection.subscription is not None:
        wanted.append(subscription_name(sql, service, selection.subscription))
    return {name: queues[name] for name in wanted or queues}


def _dead_letter(
    service: Declaration, subscription: str | None, row: Pending, traceback: str | None
) -> DeadLetter:
    return DeadLetter(
        **vars(_failed_message(service, subscription, row)), raised_at=causes.raised_at(traceback)
    )


def _retrying_message(service: Declaration, subscription: str | None, row: Pending) -> RetryingMessage:
    return RetryingMessage(
        **vars(_failed_message(service, subscription, row)), due_at=maybe_moment(row.due_at)
    )


def _failed_message(service: Declaration, subscription: str | None, row: Pending) -> FailedMessage:
    return FailedMessage(
        row.id,
        service.name,
        subscription,
        row.seq,
        service.stored_name if row.source is None else row.source,
        row.type,
        *split_key(row.key),
        row.attempts,
        row.reason or "",
        row.error or "",
        moment(row.failed_at or row.entered_at),
    )


def dead_letters(
    service: Declaration, selection: Selection = ALL, *, limit: int | None = None, offset: int = 0
) -> list[DeadLetter]:
    """List dead letters: the outbox's, then each subscription's, in the order in which they arrived.

    Args:
        service: The service.
        selection: Which ones; by default all.
        limit: The most to return.
        offset: How many to skip first.
    """
    end = None if limit is None else offset + limit
    return run(service, lambda sql: list(islice(select_dead(sql, service, selection), offset, end)))


def retrying(
    service: Declaration, selection: Selection = ALL, *, limit: int | None = None, offset: int = 0
) -> list[RetryingMessage]:
    """List the messages that have failed and will be tried again, in the same order as `dead_letters`.

    Args:
        service: The service.
        selection: Which ones; by default all.
        limit: The most to return.
        offset: How many to skip first.
    """
    end = None if limit is None else offset + limit
    return run(service, lambda sql: list(islice(select_retrying(sql, service, selection), offset, end)))


def dead_letter_details(
    service: Declaration, selection: Selection = ALL, *, limit: int | None = None
) -> list[DeadLetterDetail]:
    """Read dead letters with their bytes, headers and attempts. One id may be dead in several subscriptions.

    Args:
        service: The service.
        selection: Which ones; by default all.
        limit: The most to return.
    """

    def read(sql: Sql) -> list[DeadLetterDetail]:
        places, found = queue_tables(sql, service), []
        for letter in islice(select_dead(sql, service, selection), limit):
            if (content := letters.content(sql, places[letter.subscription], letter.seq)) is None:
                continue  # replayed or discarded meanwhile
            body, stored = content
            outgoing = letter.subscription is None
            properties = {"headers": written_headers(stored)} if outgoing else from_json(stored)
            found.append(
                DeadLetterDetail(
                    **vars(letter),
                    body_base64=base64.b64encode(body).decode(),
                    body_text=body.decode("utf-8", "backslashreplace"),
                    headers=properties.pop("headers", {}),
                    properties=properties,
                    history=() if letter.subscription is None else history(sql, letter.seq),
                )
            )
        return found

    return run(service, read)


def history(sql: Sql, seq: int) -> tuple[Entry, ...]:
    """The latest entries in the journal of the inbox message with this number, oldest first."""
    return tuple(Entry(moment(at), *rest) for at, *rest in letters.journal(sql, seq))


def dead_groups(service: Declaration, selection: Selection = ALL) -> list[DeadGroup]:
    """Count dead letters by their cause, the commonest first.

    Args:
        service: The service.
        selection: Which letters to count; by default all.
    """

    def read(sql: Sql) -> list[DeadGroup]:
        # Only totals are kept, since there may be more letters than fit in memory.
        errors: defaultdict[str, Counter[str]] = defaultdict(Counter)
        fingerprints: Counter[str] = Counter()
        first: dict[str, DeadLetter] = {}
        last_seq: dict[str, int] = {}
        last_failed_at: dict[str, datetime] = {}
        for letter in select_dead(sql, service, selection):
            group = letter.group
            errors[group][letter.error] += 1
            fingerprints[group] += letter.fingerprint
            first.setdefault(group, letter)
            last_seq[group] = letter.seq
            last_failed_at[group] = max(letter.failed_at, last_failed_at.get(group, letter.failed_at))
        groups = [
            DeadGroup(
                group=group,
                count=counts.total(),
                first=first[group],
                last_failed_at=last_failed_at[group],
                fingerprint=fingerprints[group],
                last_seq=last_seq[group],
                wordings=tuple(Wording(*pair) for pair in counts.most_common(_WORDINGS_IN_A_GROUP)),
                other_wordings=max(0, len(counts) - _WORDINGS_IN_A_GROUP),
            )
            for group, counts in errors.items()
        ]
        return sorted(groups, key=lambda group: -group.count)

    return run(service, read)


def by_wording(messages: Iterable[Failed]) -> list[list[Failed]]:
    """The messages of each queue, type and exact error together, the commonest first."""
    alike: defaultdict[object, list[Failed]] = defaultdict(list)
    for message in messages:
        alike[message.service, message.subscription, message.type, message.error].append(message)
    return sorted(alike.values(), key=len, reverse=True)
