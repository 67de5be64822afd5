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


def write(
    given: AsyncSession | AsyncConnection | async_scoped_session[Any], work: Callable[[Any], T]
) -> Coroutine[Any, Any, T]:
    """Return a coroutine that calls `work` with the blocking twin of what is given."""
    given = given() if isinstance(given, async_scoped_session) else given
    target = given.sync_session if isinstance(given, AsyncSession) else given.sync_connection
    if target is None:
        raise TransactionError("this AsyncConnection is not started; use it in `async with`")
    ledgers, debt = [_ledger(target)], object()
    if isinstance(target, Session) and isinstance(bind := target.bind, Connection):
        ledgers += [] if isinstance(bind, GuardedConnection) else [_ledger(bind)]  # it may commit on its own
    for ledger in ledgers:
        ledger.add(debt)

    async def publish() -> T:
        if debt not in ledgers[0]:
            raise TransactionError("this message's transaction has ended; await the call where it is made")
        try:
            return await greenlet_spawn(work, target)
        finally:
            for ledger in ledgers:
                ledger.discard(debt)

    return publish()


def _check(target: Session | Connection) -> None:
    if target.__dict__.get(_OWED):
        raise TransactionError(
            "publish, send or cancel was called in this transaction and never awaited, so nothing is"
            " committed; write `await service.publish(session, event)`"
        )


def _ledger(target: Session | Connection) -> set[object]:
    """The writes that the open transaction still waits for."""
    known = _OWED in target.__dict__
    ledger: set[object] = target.__dict__.setdefault(_OWED, set())
    if isinstance(target, Session):
        if not known:
            event.listen(target, "before_commit", _check)
            event.listen(target, "after_transaction_end", _session_ended)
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


def _check_connection(connection: Connection) -> None:
    try:
        _check(connection)
    except TransactionError:
        _forget(connection)
        connection.connection.rollback()  # SQLAlchemy takes a failed commit to have ended the transaction
        raise


def _session_ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        _forget(session)


def _forget(target: Session | Connection) -> None:
    target.__dict__[_OWED].clear()
