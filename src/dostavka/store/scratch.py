"""What one pass over a file remembers: the ids that it has handled, and each key's state.

The newest of both are in memory. When those take too much of it they spill, all together, to a temporary
SQLite database. Until then no look-up needs the database. Its statements go straight to the driver.
"""

import sqlite3
from operator import itemgetter

from dostavka.store.processors import NOTHING, Stored

RECENT_BYTES = 8 << 20
"""About how much memory the ids may take before they spill, and likewise the states."""
# What Python needs for each, beside its text.
_BYTES_PER_ID = 160
_BYTES_PER_STATE = 400

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -8000;
CREATE TABLE seen (id TEXT, source TEXT, PRIMARY KEY (id, source)) WITHOUT ROWID;
CREATE TABLE states (key TEXT, stage INTEGER, state TEXT, pending TEXT, due INTEGER, PRIMARY KEY (key, stage));
BEGIN;
"""


class Scratch:
    """The ids and the states. Closing it removes its temporary file."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("", isolation_level=None)
        cursor = self._connection.executescript(_SCHEMA)
        self.seen = SeenIds(cursor)
        self.states = States(cursor)

    def close(self) -> None:
        self._connection.close()


class SeenIds:
    """A set of messages, each named by its id and its source."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._cursor = cursor
        self._recent: set[tuple[str, str]] = set()
        self._recent_bytes = 0
        self._has_spilled = False

    def has(self, id: str, source: str) -> bool:
        if (id, source) in self._recent:
            return True
        query = "SELECT 1 FROM seen WHERE id = ? AND source = ?"
        return self._has_spilled and self._cursor.execute(query, (id, source)).fetchone() is not None

    def add(self, id: str, source: str) -> None:
        """Add one that it does not have."""
        self._recent.add((id, source))
        self._recent_bytes += _BYTES_PER_ID + len(id) + len(source)
        if self._recent_bytes > RECENT_BYTES:
            # In order, so that each page of the table is visited once.
            rows = sorted(self._recent, key=itemgetter(0))
            self._cursor.executemany("INSERT INTO seen VALUES (?, ?)", rows)
            self._recent, self._recent_bytes, self._has_spilled = set(), 0, True


class States:
    """Each key's row. They keep the order in which the keys got one, which settles ties in `take_due`."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._cursor = cursor
        self._recent: dict[tuple[int, str], Stored] = {}
        self._recent_bytes = 0
        self._has_spilled = False

    def load(self, stage: int, key: str) -> Stored:
        if (stored := self._recent.get((stage, key))) is not None:
            return stored
        if not self._has_spilled:
            return NOTHING
        query = "SELECT state, pending, due FROM states WHERE key = ? AND stage = ?"
        row = self._cursor.execute(query, (key, stage)).fetchone()
        return NOTHING if row is None else Stored(*row)

    def save(self, stage: int, key: str, stored: Stored) -> None:
        """Keep a key's row. `NOTHING` deletes it."""
        if (before := self._recent.get((stage, key))) is not None:
            self._recent_bytes -= _size(before)
        if stored == NOTHING:
            self._recent.pop((stage, key), None)
            if self._has_spilled:
                self._cursor.execute("DELETE FROM states WHERE key = ? AND stage = ?", (key, stage))
            return
        self._recent[stage, key] = stored
        self._recent_bytes += _size(stored)
        if self._recent_bytes > RECENT_BYTES:
            self._spill()

    def _spill(self) -> None:
        self._cursor.executemany(
            "INSERT INTO states VALUES (?, ?, ?, ?, ?) ON CONFLICT (key, stage)"
            " DO UPDATE SET state = excluded.state, pending = excluded.pending, due = excluded.due",
            ((key, stage, *stored) for (stage, key), stored in self._recent.items()),
        )
        self._recent, self._recent_bytes, self._has_spilled = {}, 0, True

    def take_due(self, stage: int, limit: int) -> list[str]:
        """The next keys that have something pending, for after the last line. Each is given once."""
        self._spill()
        # Made only now, so that the lines did not have to keep it up to date.
        self._cursor.execute("CREATE INDEX IF NOT EXISTS by_due ON states (stage, due) WHERE due IS NOT NULL")
        query = "SELECT key, stage FROM states WHERE stage = ? AND due IS NOT NULL ORDER BY due, rowid"
        rows = self._cursor.execute(query, (stage,)).fetchmany(limit)
        self._cursor.executemany("UPDATE states SET due = NULL WHERE key = ? AND stage = ?", rows)
        return [key for key, _ in rows]


def _size(stored: Stored) -> int:
    return _BYTES_PER_STATE + len(stored.state or "") + len(stored.pending or "")
