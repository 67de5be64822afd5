"""Stores a batch in the inbox, even if the database refuses one of its messages.

A message can be too large for a packet, hold characters outside the database's encoding, or be refused
by a trigger. The errors differ by server, and some look like an outage. So none is interpreted: a message
is set aside when it keeps failing while the database accepts a harmless one.
"""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace

from dostavka.contracts import bounded
from dostavka.errors import DatabaseError, summary
from dostavka.store import inbox
from dostavka.store.database import Link
from dostavka.store.records import Arrival
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

UNSTORABLE = "unstorable"
"""The reason of its dead letter."""
_TRIES = 3
_PART_BYTES = 1 << 20
# A driver raises ValueError itself for text that the connection's encoding lacks.
_REFUSALS = (DatabaseError, ValueError)
_HARMLESS = Arrival("probe", "dostavka", "", None, None, b"", b"{}")


class _RollBack(Exception):
    pass


def store(link: Link, subscription: str, arrivals: list[Arrival]) -> int:
    """Store them in order, and return how many were new. Raises if the database can store nothing."""
    for _ in range(_TRIES if len(arrivals) == 1 else 1):
        try:
            return link.run(inbox.receive, subscription, arrivals)
        except _REFUSALS as error:
            cause = summary(error)
        _require_working(link, subscription)
    if len(arrivals) == 1:
        _set_aside(link, subscription, arrivals[0], cause)
        return 0
    half = len(arrivals) // 2
    return store(link, subscription, arrivals[:half]) + store(link, subscription, arrivals[half:])


def _require_working(link: Link, subscription: str) -> None:
    def try_storing(sql: Sql) -> None:
        with sql.transaction():
            inbox.receive(sql, subscription, [_HARMLESS])
            raise _RollBack

    try:
        link.run(try_storing)
    except _RollBack:
        return


def _set_aside(link: Link, subscription: str, arrival: Arrival, cause: str) -> None:
    error = f"the database cannot store {arrival.type!a} {arrival.id!a} with the key {arrival.key!a}: {_ascii(cause)}"
    *preferred, last = _dead_letters(replace(arrival, reason=UNSTORABLE, error=error))
    for letters in preferred:
        try:
            link.run(inbox.receive, subscription, letters)
            break
        except _REFUSALS:
            continue
    else:
        for letter in last:
            link.run(inbox.receive, subscription, [letter])
    log.error("%s: a message is set aside: %s", subscription, error)


def _dead_letters(arrival: Arrival) -> Iterator[list[Arrival]]:
    """Ever plainer forms of a message, each of which keeps all its bytes."""
    # 1. Under its own names, spelt in ASCII.
    yield [
        replace(
            arrival,
            id=bounded(_ascii(arrival.id)),
            source=bounded(_ascii(arrival.source)),
            type=bounded(_ascii(arrival.type)),
            key=arrival.key and bounded(_ascii(arrival.key)),
            correlation_id=None,
        )
    ]
    # 2. Named by its content, so that a redelivery is the same dead letter.
    name = "sha256:" + hashlib.sha256(arrival.body + arrival.properties).hexdigest()[:32]
    nameless = replace(arrival, id=name, source="", type="", key=None, correlation_id=None)
    yield [nameless]
    # 3. In parts. The first has the properties.
    starts = range(0, max(len(arrival.body), 1), _PART_BYTES)
    yield [
        replace(
            nameless,
            id=f"{name}#{number}",
            body=arrival.body[start : start + _PART_BYTES],
            properties=arrival.properties if number == 1 else b"{}",
            error=f"{arrival.error} (part {number} of {len(starts)} of its body)",
        )
        for number, start in enumerate(starts, 1)
    ]


def _ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()
