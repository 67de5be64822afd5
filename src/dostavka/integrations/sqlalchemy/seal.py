"""Keeps a handler from ending its transaction through the driver, below SQLAlchemy.

On PostgreSQL the server does that, through the dialect's `seal`.
"""

import contextlib
import re
import sqlite3
from collections.abc import Callable
from typing import Any

from sqlalchemy.util import await_only

from dostavka.errors import TransactionError
from dostavka.store.dialects.mysql import COMMITS

SPACE = r"(?:\s|--[^\n]*\n|/\*.*?\*/)*+"
CONTROL = re.compile(
    SPACE + r"(?:(BEGIN|START\s+TRANSACTION)(?!\s+NOT\s+ATOMIC)"
    r"|COMMIT|END|ABORT|ROLLBACK(?!\s+(?:WORK\s+|TRANSACTION\s+)?TO\b))\b",
    re.IGNORECASE | re.DOTALL,
)
ENDED = "a handler's transaction ends with its receipt; remove the COMMIT or ROLLBACK"


def seal(driver: Any, handling: Callable[[], bool]) -> Callable[[], None]:
    """Refuse commits while `handling()`. Returns a function that lifts the seal."""
    if isinstance(sqlite := getattr(driver, "_conn", driver), sqlite3.Connection):
        return _seal_sqlite(sqlite, driver, handling)
    return _seal_pymysql(driver, handling) if hasattr(driver, "get_autocommit") else lambda: None


def require_open(driver: Any) -> None:
    """After a rollback that went round the seal, each statement would commit alone."""
    if hasattr(driver, "pgconn"):
        is_open = driver.pgconn.transaction_status != 0
    elif hasattr(driver, "is_in_transaction"):
        is_open = driver.is_in_transaction()
    else:
        is_open = getattr(driver, "in_transaction", True)
    if not is_open:
        raise TransactionError(ENDED)


def _seal_sqlite(sqlite: sqlite3.Connection, driver: Any, handling: Callable[[], bool]) -> Callable[[], None]:
    def authorize(action: int, what: str | None, *_: object) -> int:
        denied = action == sqlite3.SQLITE_TRANSACTION and what != "BEGIN" and handling()
        return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK

    def lift() -> None:
        with contextlib.suppress(sqlite3.Error):  # it may be closed
            sqlite.set_authorizer(None)

    if driver is sqlite:
        sqlite.set_authorizer(authorize)
    else:  # on aiosqlite's thread, the only one that an in-memory database allows
        await_only(driver._execute(sqlite.set_authorizer, authorize))
    return lift


def _seal_pymysql(driver: Any, handling: Callable[[], bool]) -> Callable[[], None]:
    send = driver._execute_command  # cursors, commit(), begin() and autocommit() all end here

    def checked(command: int, statement: str | bytes) -> Any:
        if handling():
            start = statement[:4096].decode(errors="replace") if isinstance(statement, bytes) else statement
            if CONTROL.match(start):
                raise TransactionError(ENDED)
            if COMMITS.match(start):
                raise TransactionError(
                    "on MySQL this statement would commit the handler's work without its receipt;"
                    " run it on a connection of its own"
                )
        return send(command, statement)

    def lift() -> None:
        del driver._execute_command

    driver._execute_command = checked
    return lift
