"""The library's own connection, in autocommit: what it is in every integration."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from dostavka import forks
from dostavka.errors import ConnectionLost, DatabaseError, SchemaError, summary
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers import driver_for
from dostavka.store.drivers.base import Driver
from dostavka.store.migrations import MISSING
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")


class DriverConnection(ABC):
    """With a tag it keeps its connection. Without one it gives it up after each call."""

    is_borrowed = False
    """Whether the connection goes back to the application, and so must be left as it was."""

    def __init__(self, dialect: Dialect, tag: str, place: str, error_class: type[Exception]) -> None:
        self.driver: Driver | None = None
        self._sql: Sql | None = None
        self._dialect = dialect
        self._tag = tag
        self._place = place
        self._error_class = error_class
        self._depth = 0
        self._switchovers = 0
        """The dialect's count when this connection was opened."""

    @abstractmethod
    def _connect(self) -> Any:
        """Return a DB-API connection in autocommit, or raise `ConnectionLost`."""

    @abstractmethod
    def _disconnect(self, broken: bool) -> None: ...

    def _open(self) -> Sql:
        if self._sql is not None and not self._depth and self._switchovers != self._dialect.switchovers:
            # One that only reads would never find out by itself. The error tells its user that the
            # next connection may be to another server.
            self._close(broken=True)
            raise ConnectionLost(
                f"left a connection to {self._place}, since another one had become read-only"
            )
        if self._sql is None:
            self._switchovers = self._dialect.switchovers
            self.driver = driver = driver_for(self._connect())
            try:
                self._sql = (driver.sql if self.is_borrowed else driver.prepare)(self._dialect, self._tag)
            except Exception as error:
                self._close(broken=True)
                raise self._lost(error) from None
            if self._tag and (socket := driver.socket) is not None:
                forks.keep_from_children(driver, socket)
        return self._sql

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        sql = self._open()
        errors = self._error_class, *(self.driver.errors if self.driver else ())
        self._depth += 1
        try:
            return work(sql, *args, **kwargs)
        except BaseException as error:
            self._undo(sql, error)
            if not isinstance(error, errors):
                raise
            if self._dialect.is_missing_table(error):
                raise SchemaError(MISSING) from None
            if self._dialect.is_stale_connection(error):
                self._dialect.switchovers += 1
                self._close(broken=True)
            elif self._tag and self._depth == 1 and not self._dialect.is_conflict(error):
                # The error may be this connection's own, as on a standby or with a setting that has been mended since.
                self._close(broken=True)
            raise DatabaseError(f"{self._place}: {summary(error)}") from error
        finally:
            self._depth -= 1
            if not self._tag and not self._depth:
                self._close()

    def _undo(self, sql: Sql, error: BaseException) -> None:
        """Roll back, which also shows whether the connection still works."""
        begun, sql.begun = sql.begun, False
        try:
            if self.driver is None:
                raise ConnectionError
            # SQLite refuses to roll back a transaction that never began or has ended.
            if begun and self.driver.in_transaction is not False:
                sql.script(*self._dialect.end("ROLLBACK"))
            else:
                sql.script("SELECT 1")
        except Exception:
            self._close(broken=True)
            if isinstance(error, Exception):
                raise self._lost(error) from error

    def _lost(self, error: Exception) -> ConnectionLost:
        return ConnectionLost(f"lost the connection to {self._place}: {summary(error)}")

    def listen(self, heard: Callable[[str], None], seconds: float) -> bool:
        return self.run(lambda sql: self.driver is not None and self.driver.listen(sql, heard, seconds))

    def close(self) -> None:
        self._close()

    def _close(self, broken: bool = False) -> None:
        driver, sql, self.driver, self._sql = self.driver, self._sql, None, None
        if sql is not None:
            with contextlib.suppress(Exception):
                sql.cursor.close()  # or an unfinished statement keeps SQLite's lock
        if driver is not None:
            with contextlib.suppress(Exception):
                self._disconnect(broken)
