"""Reads back what a service has written, in the order of writing and in bounded memory.

The history is indexed by the time of sending, which is another order: an event that was unrouted was sent
after later ones. So the messages' numbers are first listed in a temporary file, which sorts them.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from dostavka.store import outbox, owned
from dostavka.store.database import LibraryConnection
from dostavka.store.records import FIRST_FILL, RESENT, Outgoing, State, route_to
from dostavka.store.sql import Row, Sql

AT_ONCE = 1000
BYTES_AT_ONCE = 16 << 20

Written = dict[str, Any]
"""A message's `seq`, `created_at` and `outbox.WRITTEN` columns."""

_NAMES = ["seq", "created_at", *outbox.WRITTEN.split(", ")]
_COLUMNS = ", ".join("{body}" if name == "body" else name for name in _NAMES)
_ANY_STATE = f"state IN ({', '.join(f'{state:d}' for state in State)})"


class _Entry(NamedTuple):
    seq: int
    size: int
    sent_at: float | None
    page: int | None
    """Messages of one page lie close together in the history's index."""
    unsent_id: str | None
    """Set if it was still in the outbox."""


class History:
    """A list of one service's messages. Add to it with `list_unsent` and `list_sent`, read it, then close it."""

    def __init__(
        self, connection: LibraryConnection, service: str, wanted: Callable[[int, float, str], bool]
    ) -> None:
        """`wanted` is given each message's number, time of writing and route."""
        self._connection = connection
        self._service = service
        self._wanted = wanted
        self._list = sqlite3.connect("", isolation_level=None)  # it spills to a file that goes when it closes
        self._list.execute("PRAGMA journal_mode = OFF")
        self._list.execute("CREATE TABLE list (seq INTEGER PRIMARY KEY, size, sent_at, page, unsent_id)")
        self._list.execute("BEGIN")

    def close(self) -> None:
        self._list.close()

    def __len__(self) -> int:
        return int(self._list.execute("SELECT count(*) FROM list").fetchone()[0])

    def list_unsent(self) -> None:
        """Add what is in the outbox. Call it before `list_sent`, so that a message which moves is not missed."""
        self._connection.run(self._list_unsent)

    def _list_unsent(self, sql: Sql) -> None:
        columns = (
            "seq, state, message_key, id, length(body) AS size, created_at, coalesce(route, type) AS route"
        )
        held_keys = set()
        for page in owned.in_order(sql, "{outbox}", "service = :service", columns, service=self._service):
            entries = []
            for seq, state, key, message_id, size, created_at, route in page:
                if state == State.DEAD:
                    held_keys.add(key)
                elif (key is None or key not in held_keys) and self._wanted(seq, created_at, route):
                    entries.append(_Entry(seq, size, None, None, message_id))
            self._add(entries)

    def list_sent(self, since: float) -> None:
        """Add what has been sent since then."""
        self._connection.run(self._list_sent, since)

    def _list_sent(self, sql: Sql, since: float) -> None:
        for number, page in enumerate(_pages(sql, self._service, since)):
            self._add(
                [
                    _Entry(seq, size, sent_at, number, None)
                    for sent_at, seq, size, created_at, route in page
                    if self._wanted(seq, created_at, route)
                ]
            )

    def _add(self, entries: list[_Entry]) -> None:
        self._list.executemany("INSERT OR REPLACE INTO list VALUES (?, ?, ?, ?, ?)", entries)

    def batches(self) -> Iterator[list[Written]]:
        """The listed messages in the order of writing, but for those that have expired since."""
        entries: list[_Entry] = []
        size = 0
        for entry in map(_Entry._make, self._list.execute("SELECT * FROM list ORDER BY seq")):
            entries.append(entry)
            size += entry.size
            if len(entries) == AT_ONCE or size >= BYTES_AT_ONCE:
                yield self._connection.run(_read, self._service, entries)
                entries, size = [], 0
        if entries:
            yield self._connection.run(_read, self._service, entries)


def _pages(sql: Sql, service: str, since: float) -> Iterator[list[Row]]:
    def read(condition: str, at: float, seq: int = 0) -> list[Row]:
        return sql.rows(
            "SELECT at, seq, length(body), created_at, coalesce(route, type) FROM {sent}"
            f" WHERE service = :service AND {condition} ORDER BY at, seq {sql.dialect.first(AT_ONCE)}",
            service=service,
            at=at,
            seq=seq,
        )

    page = read("at >= :at", since)
    while page:
        yield page
        at, seq = page[-1][:2]
        # Two reads, because MySQL does not use an index for `(at, seq) > (:at, :seq)`.
        page = read("at = :at AND seq > :seq", at, seq) or read("at > :at", at)


def _read(sql: Sql, service: str, entries: list[_Entry]) -> list[Written]:
    by_page = defaultdict(list)
    for entry in entries:
        by_page[entry.page].append(entry)
    rows = []
    for page, near in by_page.items():
        rows += _read_unsent(sql, service, near) if page is None else _read_sent(sql, service, near)
    return [dict(zip(_NAMES, row, strict=True)) for row in sorted(rows, key=lambda row: row[0])]


def _read_sent(sql: Sql, service: str, entries: list[_Entry]) -> list[Row]:
    these, values = sql.dialect.among([entry.seq for entry in entries])
    times = [entry.sent_at or 0.0 for entry in entries]
    return sql.rows(
        f"SELECT {_COLUMNS} FROM {{sent}} WHERE service = :service AND at BETWEEN :first AND :last AND {these}",
        service=service,
        first=min(times),
        last=max(times),
        **values,
    )


def _read_unsent(sql: Sql, service: str, entries: list[_Entry]) -> list[Row]:
    these, values = sql.dialect.among([entry.seq for entry in entries])
    rows = sql.rows(
        f"SELECT {_COLUMNS} FROM {{outbox}} WHERE service = :service AND {_ANY_STATE} AND {these}",
        service=service,
        **values,
    )
    found = {row[0] for row in rows}
    if sent_since := {entry.seq: entry.unsent_id for entry in entries if entry.seq not in found}:
        statement = f"SELECT {_COLUMNS} FROM {{sent}} WHERE id IN :ids"
        rows += [row for row in sql.rows(statement, ids=list(sent_since.values())) if row[0] in sent_since]
    return rows


def has_message(sql: Sql, service: str, message_id: str) -> bool:
    """Whether the history still has a message with this id."""
    return sql.exists("{sent} WHERE id = :id AND service = :service", id=message_id, service=service)


def resent_headers(message: Written, first_fill: bool) -> str:
    """A message's headers as JSON, with those that mark a copy as history."""
    headers = from_json(message["headers"] or "{}")
    headers[RESENT] = f"{message['created_at']!r} {message['route'] or message['type']}"
    if first_fill:
        headers[FIRST_FILL] = "1"
    return to_json(headers).decode()


def resend(sql: Sql, messages: list[Written], queue: str, first_fill: bool) -> None:
    """Put copies of messages in their service's outbox, addressed to one queue."""
    # `command` is cleared so that a copy which finds no queue expires like an event.
    copies = [
        {name: message[name] for name in outbox.WRITTEN.split(", ")}
        | {"route": route_to("", queue), "headers": resent_headers(message, first_fill), "command": 0}
        for message in messages
    ]
    with sql.transaction():
        outbox.add(sql, copies)


def as_outgoing(message: Written, source: str) -> Outgoing:
    """A message as the relay of the service named `source` reads it."""
    return Outgoing(
        seq=message["seq"],
        key=message["message_key"],
        hold=None,
        attempts=0,
        size=len(message["body"]),
        body=message["body"],
        id=message["id"],
        source=message["source"] or source,
        type=message["type"],
        route=message["route"] or message["type"],
        content_type=message["content_type"] or outbox.CLOUDEVENTS,
        correlation_id=message["correlation_id"],
        headers_json=message["headers"],
    )
