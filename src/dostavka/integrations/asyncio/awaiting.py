"""Writing in an AsyncSession or AsyncConnection. A write that nobody awaits fails the commit."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import greenlet_spawn

from dostavka.errors import TransactionError
from dostavka.integrations.sqlalchemy.connection import GuardedConnection

T = TypeVar("T")

_OWED = "_dostavka_owed"
_NEVER_AWAITED = (
    "publish, send or cancel was called in this transaction and never awaited, so nothing is"
    " committed; write `await service.publish(session, event)`"
)

_Ledger = dict[object, SessionTransaction | None]
"""The writes that have not been awaited yet. In a session's ledger, each has the transaction that it is for."""


def write(
    given: AsyncSession | AsyncConnection | async_scoped_session[Any], work: Callable[[Any], T]
) -> Coroutine[Any, Any, T]:
    """Return a coroutine that calls `work` with the blocking twin of what is given."""
    given = given() if isinstance(given, async_scoped_session) else given
    target = given.sync_session if isinstance(given, AsyncSession) else given.sync_connection
    if target is None:
        raise TransactionError("this AsyncConnection is not started; use it in `async with`")
    ledgers = [_ledger(target)]
    if isinstance(target, Session) and isinstance(bind := target.bind, Connection):
        ledgers += [] if isinstance(bind, GuardedConnection) else [_ledger(bind)]  # it may commit on its own
    debt, transaction = object(), _session_transaction(target)
    for ledger in ledgers:
        ledger[debt] = transaction

    async def publish() -> T:
        try:
            if debt not in ledgers[0] or _session_transaction(target) is not transaction:
                raise TransactionError(
                    "this message's transaction has ended; await the call where it is made"
                )
            return await greenlet_spawn(work, target)
        finally:
            for ledger in ledgers:
                ledger.pop(debt, None)

    return publish()


def _session_transaction(target: Session | Connection) -> SessionTransaction | None:
    return target.get_transaction() if isinstance(target, Session) else None


def _ledger(target: Session | Connection) -> _Ledger:
    """Also begins the transaction, whose commit then checks the ledger."""
    known = _OWED in target.__dict__
    ledger: _Ledger = target.__dict__.setdefault(_OWED, {})
    if isinstance(target, Session):
        # A session often serves one transaction, and each listener costs as much as encoding a message.
        # So none clears the ledger: a write counts only in the transaction that it is for.
        if not known:
            event.listen(target, "before_commit", _check_session)
        if not target.in_transaction():
            target.begin()
    else:
        if not known:
            event.listen(target, "commit", _check_connection)
            event.listen(target, "rollback", _forget)
        # Without a transaction, commit() would return at once. A "begin" listener may need awaiting.
        if not target.in_transaction() and not target.dispatch.begin:
            target.begin()
    return ledger


def _check_session(session: Session) -> None:
    ledger: _Ledger = session.__dict__[_OWED]
    if session.get_transaction() in ledger.values():
        raise TransactionError(_NEVER_AWAITED)
    ledger.clear()


def _check_connection(connection: Connection) -> None:
    if connection.__dict__[_OWED]:
        _forget(connection)
        connection.connection.rollback()  # SQLAlchemy takes a failed commit to have ended the transaction
        raise TransactionError(_NEVER_AWAITED)


def _forget(connection: Connection) -> None:
    connection.__dict__[_OWED].clear()
