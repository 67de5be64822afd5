"""What one pass over a file remembers: the ids that it has handled, and each key's state."""

import sqlite3

from dostavka.store.processors import NOTHING, Stored

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -8000;
CREATE TABLE seen (id TEXT, source TEXT, PRIMARY KEY (id, source)) WITHOUT ROWID;
CREATE TABLE states (key TEXT, stage INTEGER, state TEXT, pending TEXT, due INTEGER, PRIMARY KEY (key, stage));
BEGIN;
"""
RECENT_BYTES = 4 << 20
"""About how much memory the states that were saved last may take, before they move to the database."""
_BYTES_PER_KEY = 400
"""What Python needs for a key beside its texts."""


class Scratch:
    """A SQLite database that spills to a temporary file, which goes when it is closed.

    The states that were saved last stay in a dict, since a key's events tend to come close together. Its order,
    and then the rows' own, is that in which the keys got their state. That settles ties in `take_due`.
    Every line runs some of these statements, so they go straight to the driver.
    """

    def __init__(self) -> None:
        self._connection = sqlite3.connect("", isolation_level=None)
        self._cursor = self._connection.executescript(_SCHEMA)
        self._recent: dict[tuple[int, str], Stored] = {}
        self._recent_bytes = 0
        self._has_spilled = False

    def close(self) -> None:
        self._connection.close()

    def mark_seen(self, source: str, id: str) -> bool:
        """False if it had been seen already."""
        return self._cursor.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (id, source)).rowcount > 0

    def unmark_seen(self, source: str, id: str) -> None:
        self._cursor.execute("DELETE FROM seen WHERE id = ? AND source = ?", (id, source))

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
    return _BYTES_PER_KEY + len(stored.state or "") + len(stored.pending or "")
