"""Gives handlers an ordinary Session that cannot end the group's transaction."""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, RootTransaction
from sqlalchemy.orm import Session, SessionTransaction

from dostavka.errors import TransactionError
from dostavka.integrations.sqlalchemy.guard import Guard
from dostavka.integrations.sqlalchemy.seal import require_open
from dostavka.store.sql import Sql


class HandlerSession(Session):
    def begin(self, nested: bool = False) -> SessionTransaction:
        return super().begin(nested=True)

    def close(self) -> None:
        self.flush()  # a handler's `with ctx.session:` must not drop what it added
        super().close()

    def exec(self, statement: Any, **options: Any) -> Any:
        """As on SQLModel's session."""
        result = self.execute(statement, **options)
        return result.scalars() if type(statement).__name__ == "SelectOfScalar" else result


class SessionUnit:
    session_class = HandlerSession

    def __init__(self, connection: Connection, guard: Guard, sql: Sql) -> None:
        self.sql = sql
        self.wrote = False
        self.queued: deque[tuple[int, Callable[[Sql], object]]] = deque()
        """The writes that an async handler has asked for without awaiting them, numbered as `record` numbers."""
        self._connection = connection
        self._guard = guard
        self._root: RootTransaction | None = None
        self._session: Session | None = None

    @property
    def session(self) -> Any:
        return self.sync_session

    @property
    def sync_session(self) -> Session:
        if self._guard.unit is not self:
            raise TransactionError("this handler's transaction has ended; use its context only while it runs")
        if self._session is None:
            self._root = self._connection.begin()
            self._session = self.session_class(
                self._connection, join_transaction_mode="rollback_only", expire_on_commit=False
            )
        return self._session

    def call(self, handler: Callable[..., Any], *arguments: Any) -> None:
        self._guard.rolled_back = False
        self._invoke(handler, *arguments)
        if (session := self._session) is None:
            return
        if self._guard.rolled_back or not session.is_active:
            raise TransactionError(
                "the handler rolled its work back, or hid a failed flush, and then returned; let the error"
                " propagate, or put what may fail in `with ctx.session.begin_nested():`"
            )
        while nested := session.get_nested_transaction():
            nested.commit()
        # Flushed inside this message's fence, and forgotten, so that the next one's failure cannot touch it.
        session.flush()
        if session.identity_map or session.info:
            session.commit()
            session.expunge_all()
            session.info.clear()
        if self._root is not None and not self._root.is_active:
            self.reset()

    def _invoke(self, handler: Callable[..., Any], *arguments: Any) -> None:
        result = handler(*arguments)
        if result is not None and hasattr(result, "__await__") and not isinstance(result, str | list):
            getattr(result, "close", bool)()
            raise TransactionError(
                "the handler returned an awaitable that nothing awaits; declare it with async def"
            )

    def write(self, work: Callable[[Sql], object]) -> None:
        session = self.sync_session
        if not session._flushing:
            session.flush()
        session.connection()  # opens any savepoint that the handler has asked for
        require_open(self._guard.driver)
        self.wrote = True
        self.write_queued()
        work(self.sql)

    def write_queued(self, before: int | None = None) -> None:
        while self.queued and (before is None or self.queued[0][0] < before):
            require_open(self._guard.driver)
            self.queued.popleft()[1](self.sql)

    def reset(self) -> None:
        session, self._session, self._root = self._session, None, None
        if session is None:
            return
        unit, self._guard.unit = self._guard.unit, None  # the caller decides what the database undoes
        try:
            self._connection.rollback()
            Session.close(session)
        finally:
            self._guard.unit = unit


def queuing_unit(holder: Session | Connection) -> SessionUnit | None:
    """The unit of a handler's session or connection, if it has writes queued."""
    bind = holder.bind if isinstance(holder, Session) else holder
    guard = bind._dbapi_connection if isinstance(bind, Connection) else None
    unit = guard.unit if isinstance(guard, Guard) else None  # type: ignore[unreachable, unused-ignore]
    return unit if unit is not None and unit.queued else None


def is_async(handler: Callable[..., Any]) -> bool:
    """Also true of an async function behind a decorator, and of an object whose `__call__` is one."""
    return any(map(inspect.iscoroutinefunction, (handler, inspect.unwrap(handler), type(handler).__call__)))
