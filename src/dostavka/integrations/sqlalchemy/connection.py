"""A handler's connection on a SQLAlchemy engine, and what keeps a handler from ending its transaction."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self, cast

from sqlalchemy import Connection, Engine, RollbackToSavepointClause, SavepointClause, TextClause
from sqlalchemy.pool import PoolProxiedConnection

from dostavka.errors import TransactionError
from dostavka.handling.connections import HandlerConnection
from dostavka.handling.transaction import ROLLED_BACK
from dostavka.integrations.sqlalchemy import compat
from dostavka.integrations.sqlalchemy.engines import cannot_connect, has_one_connection
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers import driver_for
from dostavka.store.drivers.base import MUST_NOT_END, SPACE, TRANSACTION_CONTROL, Driver, isolation_set_by

_SAVEPOINT = re.compile(SPACE + r"(?:(?P<undoes>ROLLBACK)|SAVEPOINT)\b", re.IGNORECASE | re.DOTALL)
_IDLE_LIMIT = "idle_in_transaction_session_timeout"


@functools.lru_cache(256)
def _concerns_transaction(text: str) -> bool:
    controls = TRANSACTION_CONTROL.match(text) or _SAVEPOINT.match(text) or isolation_set_by(text)
    return bool(controls) or _IDLE_LIMIT in text


def has_application_listeners(*events: Iterable[Any]) -> bool:
    for event in events:
        for listener in event or ():
            if not str(getattr(listener, "__module__", "")).startswith("dostavka."):
                return True
    return False


class EngineConnection(HandlerConnection):
    """It has a copy of the engine's pool to itself, so it takes no place in the application's."""

    def __init__(self, engine: Engine, dialect: Dialect, tag: str) -> None:
        super().__init__(dialect, tag)
        self.pooled: PoolProxiedConnection | None = None
        self._engine = engine
        self._is_shared = has_one_connection(engine)
        self._pool = engine.pool if self._is_shared else engine.pool.recreate()
        # Checking a connection out for every message takes time, so it is done only if anyone would notice.
        pool_events = self._pool.dispatch
        self._stays_checked_out = not self._is_shared and not has_application_listeners(
            pool_events.checkout, pool_events.checkin, pool_events.reset, engine.dispatch.engine_connect
        )

    def open(self) -> None:
        try:
            self.check_out()
        except Exception as error:
            raise cannot_connect(self._engine, error) from None

    def check_out(self) -> None:
        if self.pooled is not None:
            return
        self.pooled = pooled = self._pool.connect()
        if self.is_open and pooled.dbapi_connection is self.driver.connection:
            return
        self.isolation = self._isolation()
        driver = driver_for(pooled.dbapi_connection)
        self.adopt(driver, prepares=not self._is_shared)
        driver.connection.commit()
        if not self._stays_checked_out:
            self.can_begin_early = False

    def check_in(self) -> None:
        if self.pooled is not None and not self._stays_checked_out:
            pooled, self.pooled = self.pooled, None
            self.driver.return_control()
            pooled.close()

    def _isolation(self) -> str:
        engine = self._engine
        level = engine.get_execution_options().get("isolation_level") or compat.configured_isolation(engine)
        if level is None and not self.dialect.locks_gaps:
            level = engine.dialect.default_isolation_level
        return isolation_named(level)

    def _disconnect(self) -> None:
        pooled, self.pooled = self.pooled, None
        if pooled is not None and self._is_shared:
            pooled.close()
        elif pooled is not None:
            driver = driver_for(pooled.dbapi_connection)
            pooled.detach()
            driver.close()
        if not self._is_shared:
            self._pool.dispose()


def isolation_named(level: object) -> str:
    """A handler always has a transaction, even on an engine in autocommit."""
    name = str(level).upper().replace("_", " ")
    return name if name in ("READ UNCOMMITTED", "REPEATABLE READ", "SERIALIZABLE") else "READ COMMITTED"


class Owner(Protocol):
    """The handler's transaction, as its connection sees it."""

    refusal: str | None
    has_queued_writes: bool
    has_own_idle_limit: bool

    @property
    def postponed(self) -> tuple[object, ...]: ...
    def write_postponed(self) -> None: ...
    def lend_driver(self) -> None: ...
    def require_open(self) -> Driver | None: ...
    def on_driver_commit(self) -> None: ...
    def on_savepoint(self, undoes: bool) -> None: ...
    def restart_at(self, isolation: str) -> bool: ...


class ConnectionProxy:
    """Stands between SQLAlchemy and the driver, for one attempt. Everything else goes to the pool's own proxy."""

    def __init__(self, owner: Owner, pooled: Any) -> None:
        self.is_valid = True
        self.is_executing = False
        """Whether SQLAlchemy itself is running a statement, and so is the only one to see the cursor."""
        self._owner = owner
        self._pooled = pooled

    def __getattr__(self, name: str) -> Any:
        if not self.is_executing:
            self._owner.lend_driver()
        return getattr(self._pooled, name)

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        driver = self._owner.require_open()
        if self.is_executing and driver is not None and not arguments and not options:
            if self._owner.postponed:
                self._owner.write_postponed()
            return driver.statement_cursor()
        self._owner.lend_driver()
        return self._pooled.dbapi_connection.cursor(*arguments, **options)

    def commit(self) -> None:
        dbapi_connection = self._pooled.dbapi_connection
        try:
            self._owner.on_driver_commit()
        except Exception as error:
            compat.raise_as_dbapi_error(dbapi_connection, error)

    def rollback(self) -> None:
        """The real rollback follows when the attempt ends, which it now cannot do well."""
        self._owner.refusal = self._owner.refusal or ROLLED_BACK

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        self.is_valid = False
        self.rollback()

    def close(self, **_: object) -> None:
        """The connection belongs to the handlers' pool."""

    detach = _close_special = close


class GuardedConnection(Connection):
    """What `ctx.session.connection()` gives."""

    def __init__(self, engine: Engine, owner: Owner, pooled: Any) -> None:
        self.owner = owner
        self._proxy = ConnectionProxy(owner, pooled)
        super().__init__(
            engine, cast(PoolProxiedConnection, self._proxy), **compat.options_for_lent_connection(engine)
        )

    def commit(self) -> None:
        """The work commits later, with its receipt."""

    def rollback(self) -> None:
        self.owner.refusal = self.owner.refusal or ROLLED_BACK

    close = rollback

    def execution_options(self, **options: Any) -> Self:  # type: ignore[override, unused-ignore]
        if "isolation_level" in options and self.owner.restart_at(
            isolation_named(options["isolation_level"])
        ):
            del options["isolation_level"]
        super().execution_options(**options)
        return self

    def execute(self, statement: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(statement, TextClause):
            if _concerns_transaction(statement.text) and self._only_begins(statement.text):
                return super().exec_driver_sql("SELECT 1")
        elif self.owner.has_queued_writes and isinstance(
            statement, SavepointClause | RollbackToSavepointClause
        ):
            self.owner.on_savepoint(undoes=isinstance(statement, RollbackToSavepointClause))
        return self._executing(super().execute, statement, arguments, options)

    def scalar(self, statement: Any, *arguments: Any, **options: Any) -> Any:
        return self._executing(super().scalar, statement, arguments, options)

    def _executing(self, run: Callable[..., Any], statement: Any, arguments: Any, options: Any) -> Any:
        self._proxy.is_executing = True
        try:
            return run(statement, *arguments, **options)
        finally:
            self._proxy.is_executing = False

    def exec_driver_sql(self, statement: str, *arguments: Any, **options: Any) -> Any:
        return super().exec_driver_sql(
            "SELECT 1" if self._only_begins(statement) else statement, *arguments, **options
        )

    def _only_begins(self, text: str) -> bool:
        """Check a statement in SQL. True for a BEGIN, which has been sent already."""
        if control := TRANSACTION_CONTROL.match(text):
            if control["begins"]:
                return True
            raise TransactionError(MUST_NOT_END)
        if _IDLE_LIMIT in text:
            self.owner.has_own_idle_limit = True
        if level := isolation_set_by(text):
            self.owner.restart_at(level)
        if self.owner.has_queued_writes and (savepoint := _SAVEPOINT.match(text)):
            self.owner.on_savepoint(undoes=bool(savepoint["undoes"]))
        return False
