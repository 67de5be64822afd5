"""The database port on a SQLAlchemy engine."""

import inspect
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DBAPIError, UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from dostavka import forks
from dostavka.declarations.signatures import is_async
from dostavka.errors import ConfigurationError, SchemaError, TransactionError
from dostavka.handling.connections import ConnectionPool, HandlerConnection
from dostavka.handling.runner import Runner
from dostavka.handling.transaction import HandlerTransaction
from dostavka.integrations.sqlalchemy import compat, pooler, recorded, waking
from dostavka.integrations.sqlalchemy.connection import EngineConnection, GuardedConnection
from dostavka.integrations.sqlalchemy.engines import check_driver, has_one_connection, place
from dostavka.integrations.sqlalchemy.library_connection import EngineLibraryConnection
from dostavka.integrations.sqlalchemy.sessions import DefaultSession, for_handlers
from dostavka.integrations.sqlalchemy.transaction import SQLAlchemyTransaction, transaction_of
from dostavka.store import registry
from dostavka.store.database import LibraryConnection
from dostavka.store.dialects import DIALECTS, dialect_for
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers import driver_for
from dostavka.store.migrations import MISSING
from dostavka.store.sql import Sql

T = TypeVar("T")

_BLOCKING = Session, Connection
_CURSOR = "dostavka.cursor"
_PLAIN_CONNECTIONS = ("psycopg", "sqlalchemy.dialects.postgresql.asyncpg")
"""The modules of the DB-API connections whose cursors can be kept."""
_ENGINES: "WeakSet[Engine]" = WeakSet()
_INHERITED: list[object] = []


class ConnectionSql(Sql):
    """Statements in the application's transaction, with the errors, events and logs that it expects."""

    def __init__(self, connection: Connection, dialect: Dialect) -> None:
        super().__init__(None, dialect, connection.dialect.driver, begun=True)
        self._connection = connection

    def _execute(self, text: str, arguments: tuple[Any, ...]) -> Any:
        connection = self._connection
        if not _can_use_kept_cursor(connection):
            return connection.exec_driver_sql(text, arguments)
        # With nobody listening, a kept cursor saves as much as checking and encoding the message costs.
        pooled: Any = connection.connection
        made_by, cursor = pooled.info.get(_CURSOR, (None, None))
        if made_by is not pooled.dbapi_connection:
            cursor = pooled.cursor()
            pooled.info[_CURSOR] = pooled.dbapi_connection, cursor
        try:
            cursor.execute(text, arguments)
        except BaseException as error:
            compat.raise_as_own(connection, error, text, arguments)
        return cursor

    def _execute_many(self, text: str, rows: list[tuple[Any, ...]]) -> None:
        self._connection.exec_driver_sql(text, rows)


def _can_use_kept_cursor(connection: Connection) -> bool:
    """Tracers wrap the driver's connection in a class of their own, and must see each statement's cursor."""
    return (
        not isinstance(connection, GuardedConnection)
        and type(connection.connection.dbapi_connection).__module__ in _PLAIN_CONNECTIONS
        and not compat.is_watched(connection)
        and connection.in_transaction()
    )


class EngineDatabase:
    def __init__(self, engine: Engine, schema: str | None = None, factory: Any = None) -> None:
        check_driver(engine.dialect.name, engine.dialect.driver)
        self.engine = engine
        self.factory = factory or sessionmaker(engine, class_=DefaultSession, expire_on_commit=False)
        self.dialect = dialect_for(engine.dialect.name, schema)
        self._known: WeakSet[Engine] = WeakSet()
        _instrument(engine)
        _ENGINES.add(engine)

    def __str__(self) -> str:
        return place(self.engine)

    def connection(self, tag: str = "") -> LibraryConnection:
        if tag:
            self._check_pool()
        return EngineLibraryConnection(self.engine, self.dialect, tag, borrows=not tag)

    def runner(self, has_async_handlers: bool) -> Runner:
        return Runner()

    def handler_connection(self, tag: str) -> HandlerConnection:
        return EngineConnection(self.engine, self.dialect, tag)

    def handler_transaction(self, pool: ConnectionPool, not_before: float) -> HandlerTransaction:
        return SQLAlchemyTransaction(pool, not_before, self.engine, self._handler_sessions)

    @cached_property
    def _handler_sessions(self) -> Callable[..., Any]:
        factory: Callable[..., Any] = for_handlers(self.factory)
        return factory

    def _check_pool(self) -> None:
        if has_one_connection(self.engine):
            raise ConfigurationError(
                "a running service needs connections of its own, which an in-memory database or a"
                " one-connection pool cannot give; use a file such as sqlite:///service.db"
            )

    def check_handler(self, handler: Callable[..., Any]) -> None:
        if is_async(handler):
            raise ConfigurationError(
                f"{getattr(handler, '__name__', handler)} is async, and the service's engine is not; give the"
                " service an AsyncEngine, or a URL such as postgresql+asyncpg://"
            )

    def write(
        self, session: Any, work: Callable[[Sql], T], service: str, committed: Callable[[], None] | None
    ) -> Any:
        if isinstance(session, scoped_session):
            session = session()
        if isinstance(session, _BLOCKING):
            return self._flush_and_write(work, service, committed, session)
        kind: type = type(session)
        if write_later := _async_writer(kind):
            return write_later(session, partial(self._flush_and_write, work, service, committed))
        if _is_from(kind, "psycopg") and hasattr(session, "lock"):
            from dostavka.integrations import psycopg

            return psycopg.write(session, self.engine.url, self.dialect, work, service, committed)
        raise TransactionError(
            f"a message is written in an open transaction; pass its Session or Connection, not {kind.__name__}"
        )

    def _flush_and_write(
        self,
        work: Callable[[Sql], T],
        service: str,
        committed: Callable[[], None] | None,
        session: Session | Connection,
    ) -> T:
        # The entity's row is locked before the message takes its number, so numbers follow commit order.
        if isinstance(session, Session) and not compat.is_flushing(session):
            recorded.flush(session)
        if handler := transaction_of(session):
            handler.flush()
        return self.write_on(self._connection_of(session), session, work, service, committed)

    def write_on(
        self,
        connection: Connection,
        holder: Session | Connection,
        work: Callable[[Sql], T],
        service: str,
        committed: Callable[[], None] | None,
    ) -> T:
        """As `write`, with no flush. `holder` is what the application commits."""
        sql = ConnectionSql(connection, self.dialect)
        if not self._knows(connection.engine):
            self._admit(connection, sql, service)
        handler = transaction_of(connection)
        if handler is None and _commits_alone(connection, self.dialect):
            raise TransactionError(
                "this connection is in autocommit mode, so the message would commit without its change;"
                " publish on one that has a transaction, without isolation_level='AUTOCOMMIT'"
            )
        if committed is not None and handler is not None:
            handler.wake_relays[service] = committed
        elif committed is not None:
            waking.after_commit(holder, service, committed)
        try:
            return work(sql) if handler is None else handler.write_now(sql, work)
        except DBAPIError as error:
            if self.dialect.is_missing_table(error):
                raise SchemaError(MISSING) from None
            raise

    def _connection_of(self, session: Session | Connection) -> Connection:
        if isinstance(session, Connection):
            return session
        try:
            return session.connection()
        except UnboundExecutionError:
            for bind in compat.binds_of(session):
                if self.is_on(bind.engine):
                    return session.connection(bind_arguments={"bind": bind})
            raise TransactionError(f"this session is not bound to the service's database, {self}") from None

    def is_on(self, engine: Engine) -> bool:
        """Whether an engine is known, by its URL or from before, to reach this database."""
        return (
            self._knows(engine)
            or engine.pool is self.engine.pool
            or _address(engine) == _address(self.engine)
        )

    def _knows(self, engine: Engine) -> bool:
        return engine is self.engine or engine in self._known

    def _admit(self, connection: Connection, sql: Sql, service: str) -> None:
        # Another address may still be this database, as through a pooler. Then the service is registered there.
        engine = connection.engine
        alike = _address(engine)[:2] == _address(self.engine)[:2]
        if not (self.is_on(engine) or (alike and registry.has_service(sql, service))):
            raise TransactionError(
                f"this transaction is on {place(engine)}, and the service's outbox is in {self};"
                " publish in a transaction on the service's database"
            )
        check_driver(engine.dialect.name, engine.dialect.driver)
        _instrument(engine)
        self._known.add(engine)


def _is_from(kind: type, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in kind.__mro__)


@lru_cache(100)
def _async_writer(kind: type) -> Callable[..., Any] | None:
    """How to write in one of SQLAlchemy's async classes. They are not imported, since that needs greenlet."""
    if not (_is_from(kind, "sqlalchemy") and inspect.iscoroutinefunction(getattr(kind, "commit", None))):
        return None
    from dostavka.integrations.asyncio import awaiting

    return awaiting.write


def _address(engine: Engine) -> tuple[object, ...]:
    """The kind of database, its name, and where it is."""
    address = (
        dialect_for(engine.dialect.name).address(engine.url) if engine.dialect.name in DIALECTS else None
    )
    return engine.dialect.name, *(address or [id(engine.pool)])


def _commits_alone(connection: Connection, dialect: Dialect) -> bool:
    if not connection.in_transaction():
        connection.begin()  # as the first statement would; a "begin" listener may open the transaction
    return dialect.commits_alone(connection.connection.dbapi_connection)


def _instrument(engine: Engine) -> None:
    pooler.watch(engine)
    needs_begin = dialect_for(engine.dialect.name).begin_before_savepoint is not None
    if needs_begin and not event.contains(engine, "savepoint", _begin_before_savepoint):
        event.listen(engine, "savepoint", _begin_before_savepoint)


def _begin_before_savepoint(connection: Connection, name: str | None) -> None:
    dialect = dialect_for(connection.dialect.name)
    if (
        dialect.begin_before_savepoint is not None
        and not isinstance(connection, GuardedConnection)
        and not driver_for(connection.connection.dbapi_connection).in_transaction
        and not _commits_alone(connection, dialect)
    ):
        connection.exec_driver_sql(dialect.begin_before_savepoint)


def _after_fork() -> None:
    # Two processes on one socket garble each other's statements, and closing it here would end the parent's.
    for engine in _ENGINES:
        if not has_one_connection(engine):
            _INHERITED.append(engine.pool)
            engine.dispose(close=False)


forks.in_child(_after_fork)
