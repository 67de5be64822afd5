"""SQLite in WAL mode: many processes on one host, one writer at a time."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import sqlalchemy

from dostavka.store.dialects.base import START, Dialect, causes
from dostavka.store.records import PARTITIONS
from dostavka.store.statements import Statements

# SQLite has no hash function. Keys differ most at their ends.
_HASH = " + ".join(
    f"{weight} * coalesce(unicode(substr(coalesce(message_key, id), -{place})), 0)"
    for place, weight in enumerate((13, 7, 31), 1)
)


class SQLite(Dialect):
    name = "sqlite"
    drivers = {"pysqlite": ("sqlite3", "all"), "aiosqlite": ("aiosqlite", "asyncio")}
    types = {
        # Without AUTOINCREMENT a deleted row's number is used again.
        "identity": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "name": "TEXT",
        "route": "TEXT",
        "text": "TEXT",
        "bytes": "BLOB",
        "small": "INTEGER",
        "int": "INTEGER",
        "big": "INTEGER",
        "time": "REAL",
    }
    clock = "((julianday('now') - 2440587.5) * 86400.0)"
    fragments = Dialect.fragments | {
        "lock": "",  # BEGIN IMMEDIATE has locked everything
        "skip_locked": "",
        "partition": f"(({_HASH}) & {PARTITIONS - 1})",
        "body": "CAST(body AS BLOB)",  # plain SQL may have stored text
    }
    single_writer = True
    # Python's sqlite3 begins only before a write, and releasing a savepoint that came first would commit.
    begin_before_savepoint = "BEGIN IMMEDIATE"
    # A transaction that reads before it writes would fail at once whenever a worker had written since.
    django_options = {"transaction_mode": "IMMEDIATE"}

    def connect_options(self, driver: str) -> dict[str, Any]:
        return {"timeout": 30}

    def address(self, url: sqlalchemy.URL) -> tuple[object, ...] | None:
        if not url.database or url.database == ":memory:":
            return None
        return (os.path.realpath(url.database),)

    def commits_alone(self, connection: Any) -> bool:
        automatic = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
        native = getattr(connection, "driver_connection", connection)  # aiosqlite's comes in an adapter
        return automatic and not native.in_transaction

    def upsert_statement(self, table: sqlalchemy.Table, columns: Sequence[str]) -> sqlalchemy.Executable:
        from sqlalchemy.dialects.sqlite import insert

        statement = insert(table)
        changes = {name: statement.excluded[name] for name in columns}
        return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)

    def has_table(self, sql: Statements, name: str) -> bool:
        return bool(sql.rows("SELECT 1 FROM sqlite_master WHERE name = :name", name=self.table(name)))

    @contextmanager
    def migrating(self, sql: Statements) -> Iterator[None]:
        self._use_wal(sql)
        with sql.transaction():
            yield

    def connected(self, sql: Statements, driver_connection: Any) -> None:
        sql.rows("PRAGMA busy_timeout = 10000")
        # One row that is not UTF-8 must not fail every claim that reads it.
        driver_connection.text_factory = partial(str, encoding="utf-8", errors="surrogateescape")
        self._use_wal(sql)  # the tables may have come from the application's own migration

    def _use_wal(self, sql: Statements) -> None:
        deadline = time.monotonic() + 30
        while True:
            try:
                sql.rows("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # The switch ignores the busy timeout when two processes make it at once.
                if not self.is_conflict(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def is_write_locked(self, sql: Statements) -> bool:
        # SQLite tells only those who try to take the lock.
        patience = int(sql.value("PRAGMA busy_timeout"))
        sql.rows("PRAGMA busy_timeout = 0")
        try:
            sql.script("BEGIN IMMEDIATE", *self.end("ROLLBACK"))
        except Exception as error:
            return self.is_conflict(error)  # a reader that may not write gets another error
        finally:
            sql.rows(f"PRAGMA busy_timeout = {patience:d}")
        return False

    def file(self, sql: Statements) -> str | None:
        return sql.value("SELECT file FROM pragma_database_list WHERE name = 'main'") or None

    def begin(self, sql: Statements) -> list[str]:
        # A transaction that reads before it writes cannot wait for the write lock, so take it first.
        return ["BEGIN IMMEDIATE"]

    def begin_handler(self, sql: Statements, isolation: str) -> list[str]:
        return [*self.begin(sql), f"SAVEPOINT {START}"]

    def commit_handler(self) -> list[str]:
        return [f"RELEASE SAVEPOINT {START}", *self.end("COMMIT")]

    def rollback_handler(self) -> list[str]:
        return self.end("ROLLBACK")

    def end(self, how: str) -> list[str]:
        # The driver caches statements by their text, and a handler's own COMMIT must meet the authorizer.
        return [f"{how} TRANSACTION dostavka"]

    def concatenated(self, left: str, right: str) -> str:
        return f"CAST({left} || {right} AS BLOB)"

    def contains(self, column: str, part: str) -> str:
        return f"instr(CAST({column} AS BLOB), CAST({part} AS BLOB)) > 0"

    def is_conflict(self, error: BaseException) -> bool:
        return any(
            getattr(cause, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY for cause in causes(error)
        )

    def is_missing_table(self, error: BaseException) -> bool:
        return "no such table: dostavka_" in str(error)
