"""The database port on a SQLAlchemy engine."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DBAPIError, UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.pool import SingletonThreadPool, StaticPool

from dostavka.errors import ConfigurationError, SchemaError, TransactionError
from dostavka.integrations.sqlalchemy import pooler
from dostavka.integrations.sqlalchemy.engines import check_driver
from dostavka.integrations.sqlalchemy.guard import Guard
from dostavka.integrations.sqlalchemy.link import EngineLink, place
from dostavka.integrations.sqlalchemy.unit import queuing_unit
from dostavka.store import registry
from dostavka.store.database import Link
from dostavka.store.dialects import dialect_for
from dostavka.store.dialects.base import Dialect
from dostavka.store.migrations import MISSING
from dostavka.store.sql import Sql

T = TypeVar("T")

_COMMITTED = "dostavka.committed"
_CURSOR = "dostavka.cursor"
_ENGINES: "WeakSet[Engine]" = WeakSet()
_INHERITED: list[object] = []


class ConnectionSql(Sql):
    """Statements in the application's transaction, with the errors, events and logs that it expects."""

    def __init__(self, connection: Connection, dialect: Dialect) -> None:
        super().__init__(None, dialect, connection.dialect.driver, begun=True)
        self._connection = connection

    def _execute(self, text: str, arguments: tuple[Any, ...]) -> Any:
        connection = self._connection
        watched = connection._has_events or connection.engine._has_events or connection._echo
        pooled: Any = connection.connection
        direct = type(pooled.dbapi_connection).__module__ == "psycopg" and not isinstance(pooled, Guard)
        if watched or not direct or not connection.in_transaction():
            return connection.exec_driver_sql(text, arguments)
        # With nobody listening, a kept cursor saves as much as checking and encoding the message costs.
        cursor = pooled.info.get(_CURSOR)
        if cursor is None or cursor.connection is not pooled.dbapi_connection:
            cursor = pooled.info[_CURSOR] = pooled.cursor()
        try:
            return cursor.execute(text, arguments)
        except BaseException as error:
            connection._handle_dbapi_exception(error, text, arguments, None, None)

    def _execute_many(self, text: str, rows: list[tuple[Any, ...]]) -> None:
        self._connection.exec_driver_sql(text, rows)


class EngineDatabase:
    def __init__(self, engine: Engine, schema: str | None = None) -> None:
        check_driver(engine.dialect.name, engine.dialect.driver)
        self.engine = engine
        self.dialect = dialect_for(engine.dialect.name, schema)
        self._known: WeakSet[Engine] = WeakSet([engine])
        _instrument(engine)
        _ENGINES.add(engine)

    def __str__(self) -> str:
        return place(self.engine)

    def link(self, tag: str = "") -> Link:
        if tag:
            self._check_pool()
        return EngineLink(self.engine, self.dialect, tag)

    def _check_pool(self) -> None:
        if isinstance(self.engine.pool, StaticPool | SingletonThreadPool):
            raise ConfigurationError(
                "a running service needs connections of its own, which an in-memory database or a"
                " one-connection pool cannot give; use a file such as sqlite:///service.db"
            )

    def check_handler(self, handler: Callable[..., Any]) -> None:
        if inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__):
            raise ConfigurationError(
                f"{getattr(handler, '__name__', handler)} is async, and the service's engine is not; give the"
                " service an AsyncEngine, or a URL such as postgresql+asyncpg://"
            )

    def write(
        self, session: Any, work: Callable[[Sql], T], service: str, committed: Callable[[], None] | None
    ) -> Any:
        if not isinstance(session, Session | Connection):
            packages = {kind.__module__.partition(".")[0] for kind in type(session).__mro__}
            if "psycopg" in packages and hasattr(session, "lock"):
                from dostavka.integrations import psycopg

                return psycopg.write(session, self.engine.url, self.dialect, work, service, committed)
            if "sqlalchemy" in packages and inspect.iscoroutinefunction(getattr(session, "commit", None)):
                from dostavka.integrations.asyncio import awaiting

                def write_in_turn(twin: Session | Connection) -> Any:
                    if isinstance(twin, Connection) and (unit := queuing_unit(twin)):
                        unit.sync_session.flush()
                        unit.write_queued()
                    return self.write(twin, work, service, committed)

                return awaiting.write(session, write_in_turn)
        return self.write_on(self._connection_of(session), work, service, committed)

    def write_on(
        self,
        connection: Connection,
        work: Callable[[Sql], T],
        service: str,
        committed: Callable[[], None] | None,
    ) -> T:
        sql = ConnectionSql(connection, self.dialect)
        if connection.engine not in self._known:
            self._admit(connection, sql, service)
        pooled = connection.connection
        if isinstance(pooled, Guard):
            if pooled.unit is not None:
                pooled.unit.wrote = True
        elif _commits_alone(connection):
            raise TransactionError(
                "this connection is in autocommit mode, so the message would commit without its change;"
                " publish on one that has a transaction, without isolation_level='AUTOCOMMIT'"
            )
        elif committed is not None:
            pooled.info.setdefault(_COMMITTED, {})[service] = committed
        try:
            return work(sql)
        except DBAPIError as error:
            if self.dialect.is_missing_table(error):
                raise SchemaError(MISSING) from None
            raise

    def _connection_of(self, session: object) -> Connection:
        if isinstance(session, scoped_session):
            session = session()
        if isinstance(session, Connection):
            return session
        if not isinstance(session, Session):
            raise TransactionError(
                f"a message is written in an open transaction; pass its Session or Connection, not {type(session).__name__}"
            )
        # The entity's row is locked before the message takes its number, so numbers follow commit order.
        if not session._flushing:
            session.flush()
            if unit := queuing_unit(session):
                unit.write_queued()
        try:
            return session.connection()
        except UnboundExecutionError:
            binds = session.binds if hasattr(session, "binds") else vars(session)["_Session__binds"]  # 2.0
            for bind in binds.values():
                if self.is_on(bind.engine):
                    return session.connection(bind_arguments={"bind": bind})
            raise TransactionError(f"this session is not bound to the service's database, {self}") from None

    def is_on(self, engine: Engine) -> bool:
        """Whether an engine is known, by its URL or from before, to reach this database."""
        return (
            engine in self._known
            or engine.pool is self.engine.pool
            or _address(engine) == _address(self.engine)
        )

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


def _address(engine: Engine) -> tuple[object, ...]:
    url = engine.url
    if engine.dialect.name == "sqlite":
        in_memory = url.database in (None, "", ":memory:")
        return "sqlite", id(engine.pool) if in_memory else os.path.realpath(url.database or "")
    return (
        engine.dialect.name,
        url.database,
        url.host or url.query.get("host"),
        url.port or url.query.get("port"),
    )


def _commits_alone(connection: Connection) -> bool:
    if not connection.in_transaction():
        connection.begin()  # as the first statement would; a "begin" listener may open the transaction
    pooled: Any = connection.connection
    driver = pooled.dbapi_connection
    if connection.dialect.name == "sqlite":
        automatic = driver.isolation_level is None or getattr(driver, "autocommit", None) is True
        return automatic and not pooled.driver_connection.in_transaction
    if connection.dialect.driver == "pymysql":
        return (
            bool(driver.get_autocommit()) and not driver.server_status & 1
        )  # the bit of an open transaction
    return driver.autocommit is True


def _instrument(engine: Engine) -> None:
    dialect: Any = engine.dialect
    pooler.watch(engine)
    if dialect.name == "sqlite" and not event.contains(engine, "savepoint", _begin_before_savepoint):
        event.listen(engine, "savepoint", _begin_before_savepoint)
    if not dialect.__dict__.setdefault("_dostavka", False):
        dialect._dostavka = True
        commit = dialect.do_commit

        # SQLAlchemy's own "commit" event comes before the commit, when a woken relay would find nothing.
        def commit_and_wake(pooled: Any) -> None:
            commit(pooled)
            if isinstance(info := getattr(pooled, "info", None), dict) and _COMMITTED in info:
                for committed in info.pop(_COMMITTED).values():
                    committed()

        dialect.do_commit = commit_and_wake


def _begin_before_savepoint(connection: Connection, name: str | None) -> None:
    # Python's sqlite3 begins only before a write, and releasing a savepoint that came first would commit.
    pooled: Any = connection.connection
    if (
        not isinstance(pooled, Guard)
        and not pooled.driver_connection.in_transaction
        and not _commits_alone(connection)
    ):
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _after_fork() -> None:
    # Two processes on one socket garble each other's statements, and closing it here would end the parent's.
    for engine in _ENGINES:
        if not isinstance(engine.pool, StaticPool | SingletonThreadPool):
            _INHERITED.append(engine.pool)
            engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
