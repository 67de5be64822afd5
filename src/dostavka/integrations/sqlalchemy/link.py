"""One connection of a SQLAlchemy engine, in autocommit, on which the library opens its own transactions."""

import contextlib
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine

from dostavka.errors import ConnectionLost, DatabaseError, SchemaError, summary
from dostavka.integrations.sqlalchemy.engines import beside_pool
from dostavka.integrations.sqlalchemy.guard import Guard
from dostavka.integrations.sqlalchemy.pooler import announced_pid
from dostavka.integrations.sqlalchemy.unit import SessionUnit
from dostavka.store.database import FENCE, Unit
from dostavka.store.dialects.base import Dialect
from dostavka.store.dialects.postgresql import CHANNEL, PostgreSQL
from dostavka.store.migrations import MISSING
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")


class EngineLink:
    def __init__(self, engine: Engine, dialect: Dialect, tag: str) -> None:
        self._engine = engine
        self._dialect = dialect
        self._tag = tag
        self._open: tuple[Connection, Sql] | None = None
        self._driver: Any = None
        self._guard: Guard | None = None
        self._isolation = "READ COMMITTED"
        self._listening = False
        self._depth = 0

    def _connect(self) -> tuple[Connection, Sql]:
        if self._open is not None:
            return self._open
        try:
            # One taken from the application's pool would wait for a place there, and leave it one larger.
            connection = Connection(self._engine, beside_pool(self._engine).connect() if self._tag else None)
        except Exception as error:
            cause = summary(getattr(error, "orig", None) or error)
            raise ConnectionLost(
                f"cannot connect to {place(self._engine)}: {cause}; check the URL and the server"
            ) from None
        try:
            level = connection.get_execution_options().get("isolation_level")
            level = level or self._engine.dialect._on_connect_isolation_level
            connection.rollback()
            if self._dialect.name != "mysql":
                level = level or connection.default_isolation_level
            elif not self._tag:  # the pool restores the level
                connection.execution_options(isolation_level="READ COMMITTED")
            self._isolation = (
                "READ COMMITTED" if level in (None, "AUTOCOMMIT") else str(level).replace("_", " ")
            )
            connection.execution_options(isolation_level="AUTOCOMMIT")
            self._driver = connection.connection.driver_connection
            sql = self._sql(connection)
            if self._tag:
                connection.detach()
                self._dialect.connected(sql, self._driver)
                if isinstance(self._dialect, PostgreSQL):
                    sql.announced_pid = announced_pid(self._driver)
        except Exception as error:
            connection.invalidate()
            connection.close()
            raise ConnectionLost(f"lost the connection to {place(self._engine)}: {summary(error)}") from None
        self._open = connection, sql
        return self._open

    def _sql(self, connection: Connection) -> Sql:
        return Sql(connection.connection.cursor(), self._dialect, self._engine.dialect.driver, self._tag)

    def _unit(self, connection: Connection, guard: Guard, sql: Sql) -> SessionUnit:
        return SessionUnit(connection, guard, sql)

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        sql = self._connect()[1]
        self._depth += 1
        try:
            return work(sql, *args, **kwargs)
        except BaseException as error:
            self._undo(sql, error)
            if not isinstance(error, self._engine.dialect.loaded_dbapi.Error):
                raise
            if self._dialect.is_missing_table(error):
                raise SchemaError(MISSING) from None
            raise DatabaseError(f"{place(self._engine)}: {summary(error)}") from error
        finally:
            self._depth -= 1
            if not self._tag and not self._depth:
                self._close()

    def handle(self, work: Callable[[Unit], T]) -> T:
        connection, sql = self._connect()
        guard = self._guard = self._guard or Guard(connection)
        unit = self._unit(connection, guard, sql)
        try:
            with sql.transaction(self._isolation, *self._dialect.seal, FENCE, last=self._dialect.unseal):
                guard.unit = unit
                try:
                    return work(unit)
                finally:
                    guard.unit = None
                    unit.reset()
        except BaseException as error:
            self._undo(sql, error)
            raise
        finally:
            if not self._tag:
                self._close()

    def _undo(self, sql: Sql, error: BaseException) -> None:
        """Roll back, which also shows whether the connection still works."""
        begun, sql.begun = sql.begun, False
        try:
            if self._open is None or self._open[0].invalidated:
                raise ConnectionError
            # SQLite refuses to roll back a transaction that never began or has ended.
            if begun and getattr(self._driver, "in_transaction", True):
                sql.script(*self._dialect.end("ROLLBACK"))
            else:
                sql.script("SELECT 1")
        except Exception:
            self._close(broken=True)
            if isinstance(error, Exception):
                raise ConnectionLost(
                    f"lost the connection to {place(self._engine)}: {summary(error)}"
                ) from error

    def listen(self, heard: Callable[[str], None], seconds: float) -> bool:
        dialect = self._dialect
        if not isinstance(dialect, PostgreSQL):
            return False

        def wait(sql: Sql) -> bool:
            if self._listening:
                self._hear(heard, seconds)
            elif not dialect.is_pooled(sql, announced_pid(self._driver)):
                self._subscribe(sql, heard)
                self._listening = True
            return self._listening

        return self.run(wait)

    def _subscribe(self, sql: Sql, heard: Callable[[str], None]) -> None:
        sql.script(f"LISTEN {CHANNEL}")

    def _hear(self, heard: Callable[[str], None], seconds: float) -> None:
        for notice in self._driver.notifies(timeout=seconds):
            heard(notice.payload)

    def abort(self) -> bool:
        if self._guard is not None:
            self._guard.unit = None
        if self._dialect.single_writer and (driver := self._driver) is not None:
            with contextlib.suppress(Exception):
                self._interrupt(driver)
        return False

    def _interrupt(self, driver: Any) -> None:
        # No server can end this connection, and it holds the whole file.
        driver.interrupt()
        driver.rollback()

    def close(self) -> None:
        self._close()

    def _close(self, broken: bool = False) -> None:
        opened, guard = self._open, self._guard
        self._open = self._guard = self._driver = None
        self._listening = False
        if opened is None:
            return
        if guard is not None:
            guard.remove()
        with contextlib.suppress(Exception):
            # Invalidating a detached connection leaves it open, with its locks.
            (opened[0].connection.dbapi_connection if broken else opened[1].cursor).close()  # type: ignore[union-attr]
        with contextlib.suppress(Exception):
            if broken:
                opened[0].invalidate()
            opened[0].close()


def place(engine: Engine) -> str:
    """The engine's URL without its password, which may also be in the query."""
    return engine.url.set(query={}).render_as_string(hide_password=True)
