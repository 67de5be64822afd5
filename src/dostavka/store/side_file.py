"""Where a step's result commits on SQLite: a small database of its own, beside the application's.

SQLite has one write lock for a whole file. The step's own handler may hold it, and cannot commit half of
its work. A second file has a second lock. `steps.collect` moves its rows to the table soon afterwards, so
it is empty most of the time. With any other database there is no such file, and nothing is found in it.
"""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence

from dostavka.errors import DatabaseError
from dostavka.store.records import StepAddress, StepResult
from dostavka.store.sql import Sql

SUFFIX = "-steps"

# It has no subscription's name, so renaming one changes nothing here.
_CREATE = """CREATE TABLE IF NOT EXISTS results (
    id, source, seq, name, received_at, attempt, ordinal, result, at, PRIMARY KEY (id, source, seq, name)
)"""
_ONE_STEP = "id = ? AND source = ? AND seq = ? AND name = ?"

_CREATING = threading.Lock()


def find(sql: Sql, step: StepAddress) -> str | None:
    """The step's result, if it waits here."""
    return next((result.text for result, _ in _select(sql, _ONE_STEP, step)), None)


def results(sql: Sql) -> list[tuple[StepResult, float]]:
    """Every result that waits here, with the time at which it was stored."""
    return _select(sql, "1", ())


def add(sql: Sql, result: StepResult) -> None:
    """Commit a result, unless its step has one here."""
    database = sql.dialect.file(sql)
    assert database is not None
    received_at = _received_at(sql, result.step)
    row = *result.step, received_at, result.attempt, result.ordinal, result.text, sql.dialect.time()
    with _opened(database + SUFFIX, like=database) as connection:
        connection.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def remove(sql: Sql, steps: Sequence[StepAddress]) -> None:
    if steps and (path := _existing(sql)) is not None:
        with _opened(path) as connection:
            connection.executemany(f"DELETE FROM results WHERE {_ONE_STEP}", steps)


def _select(sql: Sql, condition: str, values: Sequence[object]) -> list[tuple[StepResult, float]]:
    if (path := _existing(sql)) is None:
        return []
    with _opened(path) as connection:
        rows = connection.execute(f"SELECT * FROM results WHERE {condition}", values).fetchall()
    found, strays = [], []
    for *address, received_at, attempt, ordinal, text, at in rows:
        step = StepAddress(*address)
        if received_at is not None and received_at == _received_at(sql, step):
            found.append((StepResult(step, attempt, ordinal, text), at))
        else:  # the database has been replaced since, or the message's subscription retired
            strays.append(step)
    remove(sql, strays)
    return found


def _received_at(sql: Sql, step: StepAddress) -> float | None:
    at: float | None = sql.value(
        "SELECT at FROM {receipts} WHERE id = :id AND source = :source AND seq = :seq", **step._asdict()
    )
    return at


def _existing(sql: Sql) -> str | None:
    database = sql.dialect.file(sql)
    return database + SUFFIX if database is not None and os.path.exists(database + SUFFIX) else None


@contextlib.contextmanager
def _opened(path: str, like: str | None = None) -> Iterator[sqlite3.Connection]:
    """Commits at the end. With `like`, a missing file is created with that other file's permissions."""
    try:
        # Closing a file drops all of a process's locks on it, so no thread may open it until that is done.
        with _CREATING, contextlib.suppress(FileExistsError):
            if like is not None:
                mode = os.stat(like).st_mode & 0o777
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, mode))
                os.chmod(path, mode)  # whatever the umask, as SQLite does for its log
        with contextlib.closing(sqlite3.connect(path, timeout=10)) as connection, connection:
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute("PRAGMA synchronous = EXTRA")  # or a power cut could undo the last commit
            connection.execute(_CREATE)
            yield connection
    except (sqlite3.Error, OSError) as error:
        raise DatabaseError(
            f"{path}, which holds steps' results for a moment, cannot be used: {error}"
        ) from error
