"""Stands between SQLAlchemy and the driver on a worker's connection."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from dostavka.errors import TransactionError
from dostavka.integrations.sqlalchemy.seal import CONTROL, ENDED, SPACE, require_open, seal
from dostavka.store.database import BACK_TO_FENCE

if TYPE_CHECKING:
    from dostavka.integrations.sqlalchemy.unit import SessionUnit

_SAVEPOINT = re.compile(SPACE + r"(?:(ROLLBACK)|SAVEPOINT|RELEASE)\b", re.IGNORECASE | re.DOTALL)


class Guard:
    """A commit waits for the group's; a rollback stops at the fence."""

    def __init__(self, connection: Connection) -> None:
        self.pooled: Any = connection.connection
        self.unit: SessionUnit | None = None
        self.rolled_back = False
        adapted = self.pooled.dbapi_connection
        self.driver = getattr(adapted, "driver_connection", adapted)
        self._unseal = seal(self.driver, lambda: self.unit is not None)
        self._reused = _reusing(adapted) if type(adapted).__module__ == "psycopg" else self.pooled.cursor
        self._executing = False
        self._connection = connection
        self._execute = connection._execute_context
        connection._dbapi_connection = self  # type: ignore[assignment]
        # Every statement passes here. An event listener would add a tenth to the cost of each.
        connection._execute_context = self._checked  # type: ignore[method-assign]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pooled, name)

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        if self._executing and not arguments and not options:
            return self._reused()
        return self.pooled.cursor(*arguments, **options)

    def commit(self) -> None:
        pass

    def rollback(self) -> None:
        if self.unit is not None:
            self.rolled_back = True
            self.unit.sql.script(BACK_TO_FENCE)

    def _checked(self, dialect: Any, constructor: Any, statement: Any, *rest: Any, **options: Any) -> Any:
        unit = self.unit
        if unit is None or self._connection._dbapi_connection is not self:  # type: ignore[comparison-overlap]
            raise TransactionError(
                "this handler's transaction has ended; use ctx.session only while the handler runs"
            )
        require_open(self.driver)
        text = str(statement)
        if control := CONTROL.match(text):
            if not control[1]:
                raise TransactionError(ENDED)
            return self._connection.exec_driver_sql("SELECT 1")  # it has begun already
        if unit.queued and (savepoint := _SAVEPOINT.match(text)):
            # What is queued came after the last savepoint began or ended, and shares that stretch's fate.
            if savepoint[1]:
                unit.queued.clear()
            unit.write_queued()
        self._executing = True
        try:
            return self._execute(dialect, constructor, statement, *rest, **options)
        finally:
            self._executing = False

    def remove(self) -> None:
        self._unseal()
        if self._connection._dbapi_connection is not None:
            self._connection._dbapi_connection = self.pooled


def _reusing(driver: Any) -> Callable[[], Any]:
    """Cursors that serve again once closed. A psycopg cursor keeps its adapters while its statement repeats."""
    spare: list[Any] = []

    class Cursor(driver.cursor_factory):  # type: ignore[misc]
        def close(self) -> None:
            # The result of a statement that gave rows may still ask its cursor for the row count.
            if spare or self.pgresult is None or self.pgresult.nfields:
                super().close()
            else:
                spare.append(self)

    def cursor() -> Any:
        found = spare.pop() if spare else None
        return Cursor(driver, row_factory=driver.row_factory) if found is None or found.closed else found

    return cursor
