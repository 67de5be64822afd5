"""Gives async handlers an AsyncSession, and lets them publish without awaiting."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import SessionTransaction
from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from dostavka.errors import TransactionError
from dostavka.integrations.asyncio import awaiting
from dostavka.integrations.asyncio.loops import Visit
from dostavka.integrations.sqlalchemy.guard import Guard
from dostavka.integrations.sqlalchemy.unit import HandlerSession, SessionUnit, is_async
from dostavka.publishing import recording
from dostavka.store.sql import Sql


class EagerSession(HandlerSession):
    """Every savepoint and rollback reaches the connection, where the queued messages are settled."""

    def begin(self, nested: bool = False) -> SessionTransaction:
        transaction = super().begin(nested)
        self.connection()
        return transaction

    def rollback(self) -> None:
        if self.is_active:
            self.connection()
        super().rollback()


class AsyncHandlerSession(AsyncSession):
    async def exec(self, statement: Any, **options: Any) -> Any:
        """As on SQLModel's session."""
        options["execution_options"] = {"prebuffer_rows": True, **options.get("execution_options", {})}
        return await self.run_sync(HandlerSession.exec, statement, **options)  # type: ignore[arg-type]


class AsyncUnit(SessionUnit):
    session_class = EagerSession

    def __init__(self, connection: Connection, guard: Guard, sql: Sql, visit: Visit | None) -> None:
        super().__init__(connection, guard, sql)
        self._visit = visit
        self._awaiting = False
        self._proxy: AsyncSession | None = None

    @property
    def session(self) -> Any:
        session = self.sync_session
        if not self._awaiting:
            return session
        if self._proxy is None or self._proxy.sync_session is not session:
            self._proxy = AsyncHandlerSession(sync_session_class=lambda **_: session)  # type: ignore[arg-type]
        return self._proxy

    def _invoke(self, handler: Callable[..., Any], *arguments: Any) -> None:
        if not is_async(handler):
            call = partial(super()._invoke, handler, *arguments)
            return call() if self._visit is None else self._visit.block(call)
        session = self.sync_session  # opening it may run statements, which `ctx.session` could not await
        self._awaiting = True
        try:
            result = handler(*arguments)
            if inspect.isawaitable(result):
                await_only(result)
        finally:
            self._awaiting = False
        awaiting.check(session)
        if self.queued and not self._guard.rolled_back and session.is_active:
            session.flush()
            self.write_queued()
        return None

    def write(self, work: Callable[[Sql], object]) -> None:
        if in_greenlet():
            super().write(work)
        elif self.sync_session.is_active:
            self.wrote = True
            self.queued.append((next(recording._order), work))
        else:
            raise TransactionError(
                "a flush has failed, so nothing more can be written; let its error propagate"
            )

    def reset(self) -> None:
        self.queued.clear()
        super().reset()
