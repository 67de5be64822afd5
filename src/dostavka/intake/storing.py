"""Stores a batch in the inbox, even if the database refuses one of its messages.

A message can be too large for a packet, hold characters outside the database's encoding, or be refused
by a trigger. The errors differ by server, and some look like an outage. So none is interpreted: a message
is set aside when it keeps failing while the database accepts a harmless one.
"""

import hashlib
import logging
from dataclasses import replace

from dostavka.contracts import bounded
from dostavka.errors import DatabaseError, summary
from dostavka.store import inbox
from dostavka.store.database import LibraryConnection
from dostavka.store.records import Arrival, Reason
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_TRIES = 3
_PIECE_BYTES = 1 << 20
# A driver raises ValueError itself for text that the connection's encoding lacks.
_REFUSALS = (DatabaseError, ValueError)
_HARMLESS = Arrival("probe", "dostavka", "", None, None, b"", b"{}")


class _RollBack(Exception):
    pass


def store(connection: LibraryConnection, subscription: str, arrivals: list[Arrival]) -> int:
    """Store them in order, and return how many were new. Raises if the database can store nothing."""
    for _ in range(_TRIES if len(arrivals) == 1 else 1):
        try:
            return connection.run(inbox.receive, subscription, arrivals)
        except _REFUSALS as error:
            if connection.run(lambda sql: sql.dialect).is_conflict(error):
                raise  # a lock was in the way, which is no message's fault
            cause = summary(error)
        _require_working(connection, subscription)
    if len(arrivals) == 1:
        _set_aside(connection, subscription, arrivals[0], cause)
        return 0
    half = len(arrivals) // 2
    return store(connection, subscription, arrivals[:half]) + store(connection, subscription, arrivals[half:])


def _require_working(connection: LibraryConnection, subscription: str) -> None:
    def try_storing(sql: Sql) -> None:
        with sql.transaction():
            inbox.receive(sql, subscription, [_HARMLESS])
            raise _RollBack

    try:
        connection.run(try_storing)
    except _RollBack:
        return


def _set_aside(connection: LibraryConnection, subscription: str, arrival: Arrival, cause: str) -> None:
    """Store it as a dead letter, in the first of ever plainer forms that is accepted. Each keeps all its bytes."""
    error = f"the database cannot store {arrival.type!a} {arrival.id!a} with the key {arrival.key!a}: {_ascii(cause)}"
    log.error("%s: a message is set aside: %s", subscription, error)
    letter = replace(arrival, reason=Reason.UNSTORABLE, error=error, correlation_id=None)
    in_ascii = replace(
        letter,
        id=bounded(_ascii(letter.id)),
        source=bounded(_ascii(letter.source)),
        type=bounded(_ascii(letter.type)),
        key=letter.key and bounded(_ascii(letter.key)),
    )
    # Named by its content, so that a redelivery is the same dead letter.
    name = "sha256:" + hashlib.sha256(letter.body + letter.properties).hexdigest()[:32]
    nameless = replace(letter, id=name, source="", type="", key=None)

    for form in (in_ascii, nameless):
        try:
            connection.run(inbox.receive_piecewise, subscription, form, _PIECE_BYTES)
            return
        except _REFUSALS:
            _require_working(connection, subscription)
    for part in _parts(nameless):
        connection.run(inbox.receive, subscription, [part])


def _parts(letter: Arrival) -> list[Arrival]:
    """A dead letter for each piece of a body that is too large for a row. The first has the properties."""
    starts = range(0, max(len(letter.body), 1), _PIECE_BYTES)
    return [
        replace(
            letter,
            id=f"{letter.id}#{number}",
            body=letter.body[start : start + _PIECE_BYTES],
            properties=letter.properties if number == 1 else b"{}",
            error=f"{letter.error} (part {number} of {len(starts)} of its body)",
        )
        for number, start in enumerate(starts, 1)
    ]


def _ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()
