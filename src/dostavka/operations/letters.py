"""Finding and reading dead letters, of the outbox and of every subscription."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

from pydantic_core import from_json

from dostavka.contracts import bounded
from dostavka.declarations.declaration import Declaration
from dostavka.operations.common import lines, moment, run, split_key, subscription_name
from dostavka.operations.contents import written_headers
from dostavka.store.records import Reason
from dostavka.store.reports import letters
from dostavka.store.sql import Sql

# What differs from message to message in one fault's error: quoted values, and words with a digit.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|(?<![\w-])(?=[\w-]*\d)[\w-]+""")


@dataclass(frozen=True)
class DeadLetter:
    id: str
    service: str
    subscription: str | None
    """None for a message in the outbox that the broker will not take."""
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
    def group(self) -> str:
        """Equal for letters of one place, type and reason whose errors differ only in their values."""
        kind, colon, rest = self.error.partition(":")
        pattern = (
            kind + _PARTICULARS.sub("*", rest)
            if colon and " " not in kind
            else _PARTICULARS.sub("*", self.error)
        )
        fault = (self.service, self.subscription, self.type, self.reason, pattern)
        return hashlib.sha256(ascii(fault).encode()).hexdigest()[:12]

    @property
    def fingerprint(self) -> int:
        """Names this death of this message: it changes if the message is replayed and dies again."""
        death = (self.service, self.subscription, self.seq, self.id, self.failed_at.timestamp(), self.error)
        return int.from_bytes(hashlib.sha256(ascii(death).encode()).digest()[:16])


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Dead letters that meet every condition given. With none given, all of them."""

    ids: tuple[str, ...] = ()
    subscription: str | None = None
    outbox: bool = False
    type: str | None = None
    key: str | None = None
    error: str | None = None
    """Text within the error or its reason, in any case."""
    group: str | None = None
    seq: int | None = None

    def __post_init__(self) -> None:
        ids = [self.ids] if isinstance(self.ids, str) else self.ids
        object.__setattr__(self, "ids", tuple(map(bounded, ids)))

    def matches(self, letter: DeadLetter) -> bool:
        return (
            (not self.ids or letter.id in self.ids)
            and self.seq in (None, letter.seq)
            and self.type in (None, letter.type)
            and (self.key is None or bounded(self.key) == letter.key)
            and (self.error is None or self.error.casefold() in f"{letter.reason}: {letter.error}".casefold())
            and (self.group is None or self.group == letter.group)
        )


ALL = Selection()


@dataclass(frozen=True)
class Entry:
    """A failed attempt, whose `event` is its reason, or a replay, release or discard."""

    at: datetime
    attempt: int
    event: str
    error: str | None
    traceback: str | None

    def __str__(self) -> str:
        if self.error is None:
            return self.event
        if self.event in (Reason.CONTRACT, Reason.PROBE):  # these spend no attempt
            return f"{'probe failed' if self.event == Reason.PROBE else 'refused'}: {self.error}"
        outcome = "timed out" if self.event == Reason.TIMEOUT else self.event
        return f"attempt {self.attempt} {outcome}: {self.error}"


@dataclass(frozen=True)
class DeadLetterDetail(DeadLetter):
    body_base64: str
    body_text: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    history: tuple[Entry, ...]

    @property
    def body(self) -> bytes:
        return base64.b64decode(self.body_base64)


@dataclass(frozen=True)
class DeadGroup:
    group: str
    """Selects these letters, as `Selection(group=...)`."""
    count: int
    first: DeadLetter
    last_failed_at: datetime
    fingerprint: int
    """The sum of its letters' fingerprints, which tells later whether they are still the same ones."""


def select(sql: Sql, service: Declaration, selection: Selection) -> Iterator[DeadLetter]:
    places = lines(sql, service)
    if selection.subscription is not None or selection.outbox:
        wanted: list[str | None] = [None] if selection.outbox else []
        if selection.subscription is not None:
            wanted.append(subscription_name(sql, service, selection.subscription))
        places = {name: places[name] for name in wanted}
    for name, line in places.items():
        for row in letters.dead(sql, line):
            letter = DeadLetter(
                row.id,
                service.name,
                name,
                row.seq,
                service.name if row.source is None else row.source,
                row.type,
                *split_key(row.key),
                row.attempts,
                row.reason or "",
                row.error or "",
                moment(row.failed_at or row.entered_at),
            )
            if selection.matches(letter):
                yield letter


def dead_letters(
    service: Declaration, selection: Selection = ALL, *, limit: int | None = None, offset: int = 0
) -> list[DeadLetter]:
    """The outbox's, then each subscription's, in the order in which they arrived."""
    end = None if limit is None else offset + limit
    return run(service, lambda sql: list(islice(select(sql, service, selection), offset, end)))


def dead_letter_details(
    service: Declaration, selection: Selection = ALL, *, limit: int | None = None
) -> list[DeadLetterDetail]:
    """Dead letters with their bytes, headers and attempts. One id may be dead in several subscriptions."""

    def read(sql: Sql) -> list[DeadLetterDetail]:
        places, found = lines(sql, service), []
        for letter in islice(select(sql, service, selection), limit):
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
    return tuple(Entry(moment(at), *rest) for at, *rest in letters.journal(sql, seq))


def dead_groups(service: Declaration, selection: Selection = ALL) -> list[DeadGroup]:
    """Dead letters by their fault, the commonest first."""

    def read(sql: Sql) -> list[DeadGroup]:
        sizes: Counter[str] = Counter()
        sums: Counter[str] = Counter()
        first: dict[str, DeadLetter] = {}
        last: dict[str, datetime] = {}
        for letter in select(sql, service, selection):
            group = letter.group
            sizes[group] += 1
            sums[group] += letter.fingerprint
            first.setdefault(group, letter)
            last[group] = max(letter.failed_at, last.get(group, letter.failed_at))
        return [
            DeadGroup(group, size, first[group], last[group], sums[group])
            for group, size in sizes.most_common()
        ]

    return run(service, read)
