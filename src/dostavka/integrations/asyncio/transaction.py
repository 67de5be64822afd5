"""A handler's transaction on an AsyncEngine. An async handler gets an AsyncSession, and may publish without awaiting."""

import asyncio
import contextlib
import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from dostavka.declarations.subscription import Handler
from dostavka.errors import TransactionError
from dostavka.handling.transaction import ENDED, Commit, require_finished
from dostavka.integrations.asyncio.loops import running_loop
from dostavka.integrations.sqlalchemy.sessions import DefaultSession, HandlerSession
from dostavka.integrations.sqlalchemy.transaction import SQLAlchemyTransaction
from dostavka.publishing.drafts import Draft
from dostavka.publishing.recording import next_order
from dostavka.store.awaiting import await_
from dostavka.store.sql import Sql


class DefaultAsyncSession(AsyncSession):
    """For a service that was given no factory."""

    sync_session_class = DefaultSession

    async def exec(self, statement: Any, **options: Any) -> Any:
        """As on SQLModel's session."""
        options["execution_options"] = {"prebuffer_rows": True, **options.get("execution_options", {})}
        return await self.run_sync(DefaultSession.exec, statement, **options)  # type: ignore[arg-type]


class _Awaited:
    """An async context manager, for a plain `with` in the worker's greenlet."""

    def __init__(self, manager: Any, await_call: Callable[[Callable[[], object]], None]) -> None:
        self._manager = manager
        self._await_call = await_call

    def __enter__(self) -> None:
        self._await_call(partial(_without_result, self._manager.__aenter__))

    def __exit__(self, *outcome: object) -> None:
        self._await_call(partial(_without_result, self._manager.__aexit__, *outcome))


async def _without_result(method: Callable[..., Awaitable[object]], *arguments: object) -> None:
    await method(*arguments)


class AsyncTransaction(SQLAlchemyTransaction):
    _async_session: AsyncSession
    _is_committing = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._queued: deque[tuple[int, Callable[[Sql], object]]] = deque()
        """The writes that nobody awaited, numbered as `record` numbers its messages."""
        self._is_awaiting = False
        self._task = asyncio.current_task() if running_loop() else None

    @property
    def session(self) -> Any:
        session = self.sync_session
        return self._async_session if self._is_awaiting else session

    def _new_session(self) -> HandlerSession:
        self._async_session = self._factory(join_transaction_mode="control_fully")
        assert isinstance(self._async_session.sync_session, HandlerSession)
        return self._async_session.sync_session

    def connection_for(self, bind: Engine | Connection) -> Engine | Connection:
        if bind not in self._connections and not in_greenlet():
            return bind  # nothing can be awaited here, so the caller only wants to know the database
        return super().connection_for(bind)

    def call(self, handler: Handler, *arguments: Any) -> None:
        if not handler.is_async:
            super().call(handler, *arguments)
            return
        has_failed = True
        try:
            self._await_user_code(lambda: handler.function(*arguments))
            has_failed = False
        finally:
            if self.steps is not None and self.refusal != ENDED:
                await_(self._cancellable(self.steps.handler_ended(has_failed)))

    @property
    def can_await(self) -> bool:
        return self._is_awaiting and running_loop() is not None

    def as_plain_manager(self, manager: Any) -> contextlib.AbstractContextManager[object]:
        if hasattr(manager, "__aenter__"):
            return _Awaited(manager, self._await_user_code)
        return super().as_plain_manager(manager)

    def in_one_task(self, work: Callable[[], None]) -> None:
        if running_loop():
            work()
        else:  # from a thread, each await would be a task of its own
            await_(self._cancellable(greenlet_spawn(work)))

    def _call_hook(self, hook: Callable[[], object]) -> None:
        self._await_user_code(hook)

    def _await_user_code(self, function: Callable[[], object]) -> None:
        self._is_awaiting = True
        try:
            result = function()
            if inspect.isawaitable(result):
                result = await_(result if running_loop() else self._cancellable(result))
        finally:
            self._is_awaiting = False
        require_finished(result)

    async def _cancellable(self, awaitable: Awaitable[object]) -> object:
        self._task = asyncio.current_task()
        return await awaitable

    def send_commit(self, last_statements: list[str], begin_next: bool, waits: bool = True) -> None:
        self._is_committing = True
        try:
            super().send_commit(last_statements, begin_next, waits)
        finally:
            self._is_committing = False

    def abort(self) -> str | None:
        tag = super().abort()
        # A cancelled driver has the server stop waiting for its standby, which shows the commit too early.
        # A commit that hangs on anything else ends when the caller ends its connection.
        if (task := self._task) is not None and not self._is_committing:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)
        return tag

    # Messages that nobody awaited wait in a queue. It is written before anything that must come after them.

    def write(self, work: Callable[[Sql], object]) -> None:
        self.require_usable()
        if self.is_committed:
            raise TransactionError(ENDED)
        self._queued.append((next_order(), work))
        self.has_queued_writes = True
        if in_greenlet():
            self.flush()

    def write_messages(self, messages: Draft) -> None:
        self.write(messages.write)

    def flush(self) -> None:
        super().flush()
        self.write_queued()

    def write_queued(self, before: int | None = None) -> None:
        while self._queued and (before is None or self._queued[0][0] < before):
            self.write_now(self.sql, self._queued.popleft()[1])
        self.has_queued_writes = bool(self._queued)

    def on_new_savepoint(self) -> None:
        # Sent at once, so that its rollback reaches the connection too, where the queue is dropped.
        self._join(self.sync_session)

    def on_savepoint(self, undoes: bool) -> None:
        # What is queued came after the last savepoint began, and shares that stretch's fate.
        if undoes:
            self._queued.clear()
        self.write_queued()

    def commit(self, commit: Commit) -> None:
        if self._queued and self.refusal is None:
            self.flush()
        super().commit(commit)

    def _commit_session(self, session: Session) -> None:
        if self._has_own_commit:
            await_(self._async_session.commit())
        else:
            session.commit()

    def _is_commit_watched(self, session: Session) -> bool:
        return self._has_own_commit or super()._is_commit_watched(session)

    @property
    def _has_own_commit(self) -> bool:
        return type(self._async_session).commit is not AsyncSession.commit
