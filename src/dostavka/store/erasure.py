"""Finding one person's rows in every table, and deleting or clearing them.

A new table or text column that can hold anything from a message belongs here. A test compares these
descriptions with the real schema.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dostavka.store.holds import absent
from dostavka.store.records import SEPARATOR, Arrival, State, split_key
from dostavka.store.sql import Sql

ERASED = "(erased)"
"""Stands in place of an error's text. NULL would turn a failed attempt into one of the journal's other events."""

_PAGE = 500
_IDS_IN_A_SCAN = 5000
_ANY_STATE = f"state IN ({', '.join(f'{state:d}' for state in State)})"

FoundRow = dict[str, Any]
"""A row's `primary_key` and `labels`, by column."""


@dataclass(frozen=True)
class PersonalTable:
    """A table whose rows can tell something about a person.

    Attributes:
        name: The table, without its prefix.
        owner: The column that names the service or the subscription.
        primary_key: The other columns that single out a row.
        labels: Short columns that a search returns for every row that it finds.
        texts: The text columns that come from a message or a handler.
        blobs: The same, for columns of bytes.
        any_state: For a queue table, whose index has the state before the number.
    """

    name: str
    owner: str
    primary_key: tuple[str, ...]
    labels: tuple[str, ...]
    texts: tuple[str, ...]
    blobs: tuple[str, ...] = ()
    any_state: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        """What a search returns."""
        return tuple(dict.fromkeys((self.owner, *self.primary_key, *self.labels)))

    @property
    def one_row(self) -> str:
        """The condition for a `FoundRow`, which may have changed its state since it was found."""
        conditions = [f"{column} = :{column}" for column in (self.owner, *self.primary_key)]
        return " AND ".join(conditions + [_ANY_STATE] * self.any_state)


_IDENTITY = ("id", "source", "message_key")
_WRITTEN = (*_IDENTITY, "correlation_id", "causation_id", "route", "headers")
_LINEAGE = (*_IDENTITY, "causation_id")

SCHEDULED = PersonalTable("scheduled", "service", ("due_at", "seq"), _LINEAGE, _WRITTEN, ("body",))
OUTBOX = PersonalTable(
    "outbox", "service", ("seq",), _LINEAGE, (*_WRITTEN, "error"), ("body",), any_state=True
)
SENT = PersonalTable("sent", "service", ("at", "seq"), _LINEAGE, _WRITTEN, ("body",))
ANSWERS = PersonalTable(
    "answers",
    "service",
    ("at", "seq"),
    ("message_key",),
    ("command_id", "message_key"),
    ("body", "properties"),
)
INBOX = PersonalTable(
    "inbox",
    "subscription",
    ("seq",),
    _IDENTITY,
    (*_IDENTITY, "error"),
    ("body", "properties"),
    any_state=True,
)
RECEIPTS = PersonalTable("receipts", "subscription", ("at", "seq"), _IDENTITY, (*_IDENTITY, "correlation_id"))
JOURNAL = PersonalTable("journal", "subscription", ("at", "entry"), ("seq",), ("error", "detail"))
REVISIONS = PersonalTable("revisions", "subscription", ("message_key",), (), ("message_key",))
STATES = PersonalTable(
    "states", "subscription", ("message_key", "stage"), (), ("message_key", "state", "pending")
)
LATE = PersonalTable("late", "subscription", ("entry",), (), ("record",))
STEPS = PersonalTable("steps", "subscription", ("received_at", "seq", "name"), (), ("name", "result"))
SCHEDULES = PersonalTable("schedules", "service", ("name",), (), ("error",))

TABLES = (
    SCHEDULED,
    OUTBOX,
    SENT,
    ANSWERS,
    INBOX,
    RECEIPTS,
    JOURNAL,
    REVISIONS,
    STATES,
    LATE,
    STEPS,
    SCHEDULES,
)


def is_distinctive(key: str) -> bool:
    """Whether text that contains a key is surely about that key. "42" may as well be a quantity."""
    return len(key) >= (10 if key.isdigit() else 6)


def search(
    sql: Sql,
    table: PersonalTable,
    owner: str,
    keys: Sequence[str],
    texts: Sequence[str],
    within_key: str = "",
) -> list[FoundRow]:
    """The rows that have one of these stored keys, in any key space, or contain one of these texts.

    With `within_key`, the texts are looked for only in rows whose stored key contains that.
    No index helps with this, so it reads all of the owner's rows once.
    """
    values: dict[str, Any] = {"owner": owner, "within": within_key}
    containing = []
    for number, text in enumerate(texts):
        # A statement's values are named in letters only.
        name = "text_" + "x" * number
        values |= {name: text, f"{name}_bytes": text.encode()}
        containing += [sql.dialect.contains(column, f":{name}") for column in table.texts]
        containing += [sql.dialect.contains(column, f":{name}_bytes") for column in table.blobs]
    conditions = []
    if containing and within_key:
        conditions.append(f"{sql.dialect.contains('message_key', ':within')} AND ({' OR '.join(containing)})")
    elif containing:
        conditions += containing
    if keys:
        conditions += ["message_key IN :keys", "message_key > :low AND message_key < :high"]
        values |= {"keys": list(keys), "low": keys[0] + SEPARATOR, "high": keys[0] + chr(ord(SEPARATOR) + 1)}
    if not conditions:
        return []
    return _select(sql, table, " OR ".join(f"({condition})" for condition in conditions), **values)


def _select(sql: Sql, table: PersonalTable, condition: str, **values: Any) -> list[FoundRow]:
    rows = sql.rows(
        f"SELECT {', '.join(table.columns)} FROM {{{table.name}}} t WHERE {table.owner} = :owner AND ({condition})",
        **values,
    )
    return [dict(zip(table.columns, row, strict=True)) for row in rows]


def contents(sql: Sql, table: PersonalTable, row: FoundRow) -> dict[str, str]:
    """A row's `texts` and `blobs` that are not empty, as text. Nothing if the row has gone."""
    columns = table.texts + table.blobs
    found = sql.row(f"SELECT {', '.join(columns)} FROM {{{table.name}}} WHERE {table.one_row}", **row)
    return {
        column: value if isinstance(value, str) else bytes(value).decode(errors="replace")
        for column, value in zip(columns, found or (), strict=False)
        if value
    }


def naming(sql: Sql, table: PersonalTable, owner: str, column: str, ids: Collection[str]) -> list[FoundRow]:
    """The rows that have one of these message ids in a column."""
    listed = sorted(ids)
    return [
        row
        for start in range(0, len(listed), _IDS_IN_A_SCAN)
        for row in _select(
            sql, table, f"{column} IN :ids", owner=owner, ids=listed[start : start + _IDS_IN_A_SCAN]
        )
    ]


def receipts_of(sql: Sql, subscription: str, ids: list[str]) -> list[FoundRow]:
    """The receipts with these message ids, from any source."""
    found = []
    with sql.transaction(None, *sql.dialect.by_index):
        for start in range(0, len(ids), _PAGE):
            # The subscription is left out of the query, so that no plan reads all of its receipts.
            statement = f"SELECT {', '.join(RECEIPTS.columns)} FROM {{receipts}} WHERE id IN :ids"
            found += sql.rows(statement, ids=ids[start : start + _PAGE])
    rows = [dict(zip(RECEIPTS.columns, row, strict=True)) for row in found]
    return [row for row in rows if row["subscription"] == subscription]


_HAS_ERROR = f"(error <> '{ERASED}' OR detail IS NOT NULL)"


def errors_of(sql: Sql, subscription: str, seqs: list[int]) -> list[FoundRow]:
    """The journal's entries for these messages that still have an error or a traceback."""
    condition = f"seq IN :seqs AND {_HAS_ERROR}"
    return [
        row
        for start in range(0, len(seqs), _PAGE)
        for row in _select(sql, JOURNAL, condition, owner=subscription, seqs=seqs[start : start + _PAGE])
    ]


def steps_of(sql: Sql, subscription: str, seqs: list[int]) -> list[FoundRow]:
    """The stored steps of these messages."""
    return [
        row
        for start in range(0, len(seqs), _PAGE)
        for row in _select(sql, STEPS, "seq IN :seqs", owner=subscription, seqs=seqs[start : start + _PAGE])
    ]


def is_unhandled(sql: Sql, subscription: str, seq: int) -> bool:
    return sql.exists(f"{{inbox}} WHERE {INBOX.one_row}", subscription=subscription, seq=seq)


def orphaned_errors(sql: Sql, subscription: str, receipts_kept: float) -> list[FoundRow]:
    """The errors of messages whose receipts have expired, so that nothing tells whose they were.

    A dead letter that is replayed after a month loses its receipt at once, and its latest errors a month later.
    """
    first_kept = sql.value(
        "SELECT seq FROM {receipts} WHERE subscription = :owner AND at >= {now} - :seconds"
        f" ORDER BY at, seq {sql.dialect.first(1)}",
        owner=subscription,
        seconds=receipts_kept,
    )
    is_settled = absent("{inbox}", "m.subscription = t.subscription AND m.seq = t.seq")
    condition = f"seq < :first AND {_HAS_ERROR} AND {is_settled}"
    return _select(sql, JOURNAL, condition, owner=subscription, first=first_kept or 2**62)


def delete(sql: Sql, table: PersonalTable, row: FoundRow) -> int:
    """Return 0 if the row has gone since it was found."""
    return sql.run(f"DELETE FROM {{{table.name}}} WHERE {table.one_row}", **row)


def overwrite(sql: Sql, table: PersonalTable, row: FoundRow, changes: Mapping[str, str | None]) -> int:
    """Give some of a row's columns new values. Return 0 if the row has gone since it was found."""
    assignments = ", ".join(f"{column} = :new_{column}" for column in changes)
    values = {f"new_{column}": value for column, value in changes.items()}
    return sql.run(f"UPDATE {{{table.name}}} SET {assignments} WHERE {table.one_row}", **row, **values)


def id_reveals_key(message_id: str, stored_key: str | None) -> bool:
    """Whether an id is made from its own message's key, as in "welcome:ann@example.com"."""
    if stored_key is None:
        return False
    key, _ = split_key(stored_key)
    return key in message_id and is_distinctive(key)


def erased_id(message_id: str) -> str:
    """What a receipt keeps of such an id once its key is forgotten."""
    return "erased:" + hashlib.sha256(message_id.encode()).hexdigest()


def lock_receipts(sql: Sql, subscription: str) -> None:
    """Within a transaction. Keeps a repeat from arriving between the look for its erased id and its insert."""
    sql.rows("SELECT 1 FROM {subscriptions} WHERE name = :name {lock}", name=subscription)


def without_erased_repeats(sql: Sql, subscription: str, arrivals: Sequence[Arrival]) -> list[Arrival]:
    """Leave out the messages that have a receipt under their erased id. Store the rest in the same transaction."""
    lock_receipts(sql, subscription)
    found = receipts_of(sql, subscription, [erased_id(arrival.id) for arrival in arrivals])
    known = {(row["id"], row["source"]) for row in found}
    return [arrival for arrival in arrivals if (erased_id(arrival.id), arrival.source) not in known]


def other_services(sql: Sql, named: list[str]) -> list[str]:
    """The full names of the services in this database, apart from these."""
    return sql.column("SELECT name FROM {services} WHERE name NOT IN :named ORDER BY name", named=named)
