"""PyMySQL and mysqlclient."""

import re
from typing import Any

from dostavka.errors import TransactionError
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers import compat
from dostavka.store.drivers.base import MUST_NOT_END, TRANSACTION_CONTROL, Driver
from dostavka.store.sql import Sql

_COMMITS_SILENTLY = re.compile(
    r"(?:\s|--[^\n]*\n|#[^\n]*\n|/\*.*?\*/)*+(?:(?:CREATE|DROP)\b(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY|\s+PREPARE)"
    r"|(?:ALTER|RENAME|TRUNCATE|LOCK|GRANT|REVOKE|FLUSH|OPTIMIZE|REPAIR|(?:ANALYZE|CHECK)\s+TABLE)\b"
    r"|SET\s+(?:SESSION\s+|@@(?:SESSION\.)?)?autocommit\b)",
    re.IGNORECASE | re.DOTALL,
)
_MULTI_STATEMENTS_OFF = 1


class MySQLDriver(Driver):
    _blocks_commits: bool | None = None
    """None until the connection's methods are wrapped."""

    def sql(self, dialect: Dialect, tag: str = "") -> Sql:
        return Sql(self.connection.cursor(), dialect, "pymysql", tag)

    @property
    def socket(self) -> int | None:
        return compat.mysql_socket(self.native)

    def block_commits(self) -> None:
        if self._blocks_commits is None:
            if hasattr(self.native, "set_server_option"):  # mysqlclient would run "...; COMMIT"
                self.native.set_server_option(_MULTI_STATEMENTS_OFF)
            for name in ("query", "begin", "commit", "rollback", "autocommit"):
                self._check_calls_of(name)
        self._blocks_commits = True

    def allow_commits(self) -> None:
        if self._blocks_commits:
            self._blocks_commits = False

    def _check_calls_of(self, name: str) -> None:
        """The server cannot refuse a commit, so this one connection, which is the library's own, does."""
        method = getattr(self.native, name)

        def checked(*arguments: Any, **options: Any) -> Any:
            if self._blocks_commits:
                _refuse_commit(arguments[0] if name == "query" else "COMMIT")
            return method(*arguments, **options)

        setattr(self.native, name, checked)


def _refuse_commit(statement: str | bytes) -> None:
    start = statement if isinstance(statement, str) else statement[:4096].decode(errors="replace")
    if TRANSACTION_CONTROL.match(start):
        raise TransactionError(MUST_NOT_END)
    if _COMMITS_SILENTLY.match(start):
        raise TransactionError(
            "on MySQL this statement would commit the handler's work without its receipt;"
            " run it on a connection of its own"
        )
