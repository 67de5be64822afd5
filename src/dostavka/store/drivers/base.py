"""What the library needs of a connection that it has opened for itself."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from dostavka.store.dialects.base import Dialect
from dostavka.store.sql import Sql

SPACE = r"(?:\s|--[^\n]*\n|/\*.*?\*/)*+"
TRANSACTION_CONTROL = re.compile(
    SPACE + r"(?:(?P<begins>BEGIN|START\s+TRANSACTION)(?!\s+NOT\s+ATOMIC)"
    r"|COMMIT|END|ABORT|ROLLBACK(?!\s+(?:WORK\s+|TRANSACTION\s+)?TO\b))\b",
    re.IGNORECASE | re.DOTALL,
)
_SET_ISOLATION = re.compile(
    SPACE
    + r"SET\s+TRANSACTION\s+ISOLATION\s+LEVEL\s+(SERIALIZABLE|REPEATABLE\s+READ|READ\s+(?:UN)?COMMITTED)",
    re.IGNORECASE | re.DOTALL,
)
MUST_NOT_END = "a handler's transaction ends with its receipt; remove the COMMIT or ROLLBACK"


def isolation_set_by(statement: str) -> str | None:
    """The level that a SET TRANSACTION statement names. None for any other statement."""
    found = _SET_ISOLATION.match(statement)
    return None if found is None else " ".join(found[1].upper().split())


class Driver(ABC):
    errors: tuple[type[BaseException], ...] = ()
    """What its statements can raise, besides the DB-API module's `Error`."""

    def __init__(self, connection: Any, native: Any) -> None:
        self.connection = connection
        """With the DB-API's interface."""
        self.native = native

    @abstractmethod
    def sql(self, dialect: Dialect, tag: str = "") -> Sql: ...

    def prepare(self, dialect: Dialect, tag: str) -> Sql:
        """As `sql`, for a connection that the library keeps."""
        sql = self.sql(dialect, tag)
        sql.is_direct = self.is_direct(sql)
        dialect.connected(sql, self.native)
        return sql

    def is_direct(self, sql: Sql) -> bool:
        """Whether no transaction pooler is between this process and the server."""
        return True

    @property
    def in_transaction(self) -> bool | None:
        """None if the driver cannot tell."""
        return None

    @property
    def socket(self) -> int | None:
        return None

    def statement_cursor(self) -> Any:
        """A cursor for one statement, which its user closes and does not touch again."""
        return self.connection.cursor()

    def block_commits(self) -> None:  # noqa: B027
        """Keep a handler from ending its transaction through the driver, where the server cannot."""

    def allow_commits(self) -> None:  # noqa: B027
        pass

    def take_control(self) -> None:  # noqa: B027
        """From now on the library begins and ends transactions, in SQL."""

    def return_control(self) -> None:  # noqa: B027
        pass

    def interrupt(self) -> None:  # noqa: B027
        """From another thread, end the open transaction, if there is no server that could."""

    def close(self) -> None:
        self.connection.close()

    def listen(self, sql: Sql, heard: Callable[[str], None], seconds: float) -> bool:
        """As `LibraryConnection.listen`."""
        return False
