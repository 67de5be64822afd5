"""A handler's transaction on SQLAlchemy: a new session, whose real commit carries the receipt."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from dostavka.errors import origin
from dostavka.handling.connections import ConnectionPool, HandlerConnection
from dostavka.handling.transaction import ROLLED_BACK, Commit, HandlerTransaction
from dostavka.integrations.sqlalchemy import compat, recorded
from dostavka.integrations.sqlalchemy.connection import (
    EngineConnection,
    GuardedConnection,
    has_application_listeners,
)
from dostavka.integrations.sqlalchemy.sessions import HandlerSession
from dostavka.publishing.drafts import Draft
from dostavka.store.drivers.base import Driver
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_MOST_POSTPONED = 4
"""The server plans each postponed INSERT anew, so more are quicker with a round trip of their own."""


class SQLAlchemyTransaction(HandlerTransaction):
    def __init__(
        self, pool: ConnectionPool, not_before: float, engine: Engine, factory: Callable[..., Any]
    ) -> None:
        super().__init__(pool, not_before)
        self.is_finishing = False
        self.has_queued_writes = False
        self._engine = engine
        self._factory = factory
        self._session: Session | None = None
        self._connections: dict[Engine, GuardedConnection] = {}
        self._commit: Callable[[], None] | None = None
        self._is_starting = False
        self._has_run_statements = False

    # The session.

    @property
    def session(self) -> Any:
        return self.sync_session

    @property
    def sync_session(self) -> Session:
        if self._session is None:
            self.require_usable()
            session = self._new_session()
            session.dostavka_owner = self
            self._session = session
            session.begin()
        return self._session

    def includes(self, session: object) -> bool:
        holder = (
            session() if isinstance(session, scoped_session) else getattr(session, "sync_session", session)
        )
        return isinstance(holder, Session | Connection) and transaction_of(holder) is self

    def _new_session(self) -> HandlerSession:
        session: HandlerSession = self._factory(join_transaction_mode="control_fully")
        return session

    def connection_for(self, bind: Engine | Connection) -> Engine | Connection:
        """The service's own engine stands for this transaction. Any other database is left as it is."""
        if not isinstance(bind, Engine) or bind.pool is not self._engine.pool:
            return bind
        if self.is_committed and self.refusal is None:
            return bind  # a commit hook loads what the commit has expired, as it could in a web request
        self.require_usable()
        if bind not in self._connections:
            if self.connection is None:
                self._connect(partial(self._begin_for, bind))
            else:
                self._connections[bind] = self._guarded(bind, self.connection)
            # Begun here, so that another session on this connection joins the transaction and does not own it.
            self._connections[bind].begin()
        return self._connections[bind]

    def _begin(self, connection: HandlerConnection) -> None:
        self._begin_for(self._engine, connection)
        self._connections[self._engine].begin()

    def _begin_for(self, engine: Engine, connection: HandlerConnection) -> None:
        # This comes first, since SQLAlchemy sets an engine's options outside a transaction.
        self._is_starting = True
        try:
            guarded = self._guarded(engine, connection)
        finally:
            self._is_starting = False
        connection.driver.take_control()
        connection.begin(self._not_before)
        self._connections[engine] = guarded

    def _guarded(self, engine: Engine, connection: HandlerConnection) -> GuardedConnection:
        assert isinstance(connection, EngineConnection)
        return GuardedConnection(engine, self, connection.pooled)

    # What the session and its connection report.

    def require_open(self) -> Driver | None:
        if self._is_starting:
            return None
        self._has_run_statements = True
        return super().require_open()

    def restart_at(self, isolation: str) -> bool:
        """As in a web request, a handler can choose its isolation level before its first statement."""
        if self.connection is None or self._has_run_statements or self.has_written_messages:
            return False
        return self.connection.restart_at(isolation)

    def on_rollback(self) -> None:
        if not self.is_committed:
            self.refusal = self.refusal or ROLLED_BACK

    def on_new_savepoint(self) -> None:
        pass

    def on_savepoint(self, undoes: bool) -> None:
        pass

    def on_driver_commit(self) -> None:
        """Only the worker's own call of `Session.commit` finds something to do."""
        commit, self._commit = self._commit, None
        if commit is not None:
            commit()

    # Messages and hooks.

    def write(self, work: Callable[[Sql], object]) -> None:
        self.flush()
        self.write_now(self.sql, work)

    def write_messages(self, messages: Draft) -> None:
        self.flush()
        sql = self.sql
        count = len(messages.rows) + sum(len(earlier.rows) for earlier in self.postponed)
        # After an error within a savepoint, writing them would keep it from being rolled back.
        is_in_savepoint = self._session is not None and self._session.in_nested_transaction()
        must_write_now = self.has_lent_driver or is_in_savepoint or not sql.takes_bound_statements
        if must_write_now or not 0 < count <= _MOST_POSTPONED:
            self.write_now(sql, messages.write)
        else:
            self.postponed += (messages,)
            self.has_written_messages = True

    def flush(self) -> None:
        """An entity's row is locked before a message takes its number, so numbers follow commit order."""
        if (session := self._session) is None:
            return
        if not compat.is_flushing(session):
            recorded.flush(session)
        if session.in_nested_transaction():
            self._join(session)  # a savepoint reaches the database only once the session has a connection

    def write_queued(self, before: int | None = None) -> None:
        """Write the messages that an async handler has published without awaiting."""

    def _join(self, session: Session) -> None:
        session.connection(bind_arguments={"bind": next(iter(self._connections), self._engine)})

    def on_commit(self, callback: Callable[[], object]) -> None:
        savepoint = self._session.get_nested_transaction() if self._session else None
        if savepoint is None:
            super().on_commit(callback)
            return
        super().on_commit(hook := partial(callback))  # an object of its own, to find in the list

        def drop_with_savepoint(session: Session, undone: SessionTransaction) -> None:
            around: SessionTransaction | None = savepoint
            while around is not None and around is not undone:
                around = around.parent
            if around is not None and hook in self._hooks:
                self._hooks.remove(hook)

        event.listen(self._session, "after_soft_rollback", drop_with_savepoint)

    # The end.

    def commit(self, commit: Commit) -> None:
        self.require_usable()
        if (session := self._session) is None:
            commit(bool(self._hooks))
            return
        if not session.is_active:
            self.on_rollback()
            self.require_usable()
        if not self._has_run_statements and self._is_commit_watched(session):
            self._join(session)  # or the listeners would hear of a commit before there has been one
        # Asked as late as possible, since the last flush's listeners may add hooks and listeners.
        self._commit = lambda: commit(bool(self._hooks) or self._is_commit_watched(session))
        self.is_finishing = True
        try:
            self._commit_session(session)
        except Exception as error:
            if not self.is_committed:
                raise
            self.note_hook_error(error)  # an `after_commit` listener raised it
        self.on_driver_commit()  # in case the session has not used the service's database

    def _is_commit_watched(self, session: Session) -> bool:
        own_commit: Any = super(HandlerSession, session).commit  # type: ignore[misc]
        events = session.dispatch
        return own_commit.__func__ is not Session.commit or has_application_listeners(
            events.after_commit, events.after_rollback, events.after_transaction_end
        )

    def _own_error(self, error: Exception) -> BaseException:
        return DBAPIError.instance(None, None, error, self._engine.dialect.loaded_dbapi.Error)

    def _commit_session(self, session: Session) -> None:
        session.commit()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # They refer back to this object. Without those cycles all are freed at once, and their memory reused.
        session, self._session, self._connections, self._commit = self._session, None, {}, None
        self.is_finishing, self.postponed = True, ()
        try:
            if session is not None:
                if not self.has_sent_commit:
                    session.rollback()
                session.close()
        except Exception as failed:
            log.debug(
                "closing a handler's session: %s", origin(failed)
            )  # the attempt's outcome is what counts
        finally:
            super().__exit__(kind, error, trace)


def transaction_of(holder: Session | Connection) -> SQLAlchemyTransaction | None:
    """The handler's transaction that a session or connection belongs to, if any."""
    if isinstance(holder, HandlerSession):
        owner: object = holder.dostavka_owner
    else:
        connection = holder.bind if isinstance(holder, Session) else holder
        owner = connection.owner if isinstance(connection, GuardedConnection) else None
    return owner if isinstance(owner, SQLAlchemyTransaction) and not owner.is_committed else None
