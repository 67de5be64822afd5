"""A handler's transaction on Django: a real `atomic` block, on a connection that stands in for the alias's own."""

import functools
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from django.db import connections, transaction
from sqlalchemy import Engine, create_engine
from sqlalchemy.orm import Session

from dostavka.errors import TransactionError
from dostavka.handling.connections import ConnectionPool, HandlerConnection
from dostavka.handling.transaction import ROLLED_BACK, Commit, HandlerTransaction
from dostavka.integrations.django import connecting
from dostavka.integrations.django.connection import DjangoConnection
from dostavka.integrations.django.transactions import ledger_of
from dostavka.integrations.sqlalchemy.connection import GuardedConnection
from dostavka.store.drivers.base import MUST_NOT_END, TRANSACTION_CONTROL, isolation_set_by
from dostavka.store.sql import Sql

_SURELY_ALIVE = 1.0


class _AtomicTransaction(HandlerTransaction):
    """What a running service and a TestCase have in common."""

    has_queued_writes = False
    _django: Any = None

    def __init__(self, pool: ConnectionPool, not_before: float, alias: str) -> None:
        super().__init__(pool, not_before)
        self._alias = alias
        self._block: Any = None
        self._depth = 0

    @property
    def session(self) -> Any:
        self.require_usable()
        return self._django

    @property
    def sync_session(self) -> Session:
        """A SQLAlchemy session in the same transaction, through which processors write tables."""
        driver = self._django.connection
        engine = _engine_that_never_connects(
            f"{self._django.vendor}+{connecting.driver_name(self._django)}://"
        )
        pooled = SimpleNamespace(dbapi_connection=driver, driver_connection=driver, info={})
        return Session(GuardedConnection(engine, self, pooled))  # type: ignore[arg-type]

    def includes(self, session: object) -> bool:
        alias = getattr(session, "alias", session)
        return alias == self._alias and connections[self._alias] is self._django

    def write(self, work: Callable[[Sql], object]) -> None:
        sql = self.sql
        self._django.validate_no_broken_transaction()
        with transaction.mark_for_rollback_on_error(self._alias):
            self.write_now(sql, work)

    def on_commit(self, callback: Callable[[], object]) -> None:
        self.require_running()
        self._django.on_commit(callback)

    def _enter_block(self) -> None:
        self._django.execute_wrappers = [*self._django.execute_wrappers, self._check_statement]
        self._block = transaction.atomic(self._alias)
        self._block.__enter__()
        self._depth = len(self._django.atomic_blocks)

    def _check_statement(self, execute: Callable[..., Any], statement: Any, *rest: Any) -> Any:
        if not self.is_committed and not self.has_ended:
            self.require_open()
            if TRANSACTION_CONTROL.match(str(statement)):
                raise TransactionError(MUST_NOT_END)
        return execute(statement, *rest)

    def _require_clean_block(self) -> None:
        self.require_usable()
        # At the end of an atomic block Django would now roll back without a word.
        if self._django.needs_rollback:
            raise TransactionError(ROLLED_BACK) from self._django.rollback_exc
        if len(self._django.atomic_blocks) != self._depth:
            raise TransactionError("the handler left an atomic block open; enter it in a `with` statement")

    def _take_hooks(self, start: int = 0) -> None:
        """The worker runs them, since Django would let one's error cancel the rest."""
        self._hooks += [callback for _, callback, _ in self._django.run_on_commit[start:]]
        del self._django.run_on_commit[start:]


class DjangoTransaction(_AtomicTransaction):
    """`atomic` needs its connection at once, so it is taken at the start. It begins only when it is first used."""

    _has_begun = False
    _is_in_autocommit = False
    _has_run_statements = False
    _commit: Callable[[], None] | None = None
    _usual: Any = None

    def __enter__(self) -> None:
        _tidy_connections()
        try:
            self._connect(self._check_alive)
        except BaseException:
            super().__exit__(None, None, None)
            raise
        self.first_used_at = None
        assert isinstance(self.connection, DjangoConnection)
        self._own = self.connection
        self._django = django = self._own.django
        self._usual = connections[self._alias]
        django.execute_wrappers = self._usual.execute_wrappers
        connections[self._alias] = django
        self._enter_block()
        django.owner = self

    def _check_alive(self, connection: HandlerConnection) -> None:
        """Within the block it could not be replaced."""
        has_sat_idle = connection.idle_since and time.monotonic() - connection.idle_since > _SURELY_ALIVE
        if has_sat_idle and not connection.rollback():
            raise ConnectionError

    @property
    def sql(self) -> Sql:
        self.require_running()
        self.on_use()
        self._has_run_statements = True
        return super().sql

    def _check_statement(self, execute: Callable[..., Any], statement: Any, *rest: Any) -> Any:
        """As at the top of any `atomic` block, the first statement can choose the isolation level."""
        is_first = not self._has_run_statements and not self.is_committed and not self.has_ended
        self._has_run_statements = True
        if is_first and (level := isolation_set_by(str(statement))):
            self.require_open()
            self._own.restart_at(level)
        return super()._check_statement(execute, statement, *rest)

    def on_use(self) -> None:
        self.require_usable()
        if self.has_ended:
            self._enter_autocommit()
        elif not self._has_begun:
            self._has_begun, self.first_used_at = True, time.monotonic() - self.waited
            try:
                self._own.begin(self._not_before)
            except BaseException:
                self.refusal = ROLLED_BACK
                raise

    def commit(self, commit: Commit) -> None:
        self._require_clean_block()
        self._take_hooks()
        self._commit = lambda: commit(bool(self._hooks))
        block, self._block = self._block, None
        block.__exit__(None, None, None)

    def on_block_commit(self) -> None:
        commit, self._commit = self._commit, None
        if commit is None:
            raise TransactionError(MUST_NOT_END)
        with self._django.wrap_database_errors:
            commit()
        self._django.owner = None
        ledger_of(self._django).commit()

    def _own_error(self, error: Exception) -> BaseException:
        try:
            with self._django.wrap_database_errors:
                raise error
        except Exception as wrapped:
            return wrapped

    def _committed(self) -> None:
        """The hooks need the connection too."""

    def run_hooks(self) -> None:
        if self._hooks:
            self._own.enter_autocommit()
            try:
                super().run_hooks()
            finally:
                self._own.leave_autocommit()

    def _end_for_middleware(self) -> None:
        """The connection stays, since middleware may have set something on it that it is about to reset."""
        self._django.owner = None
        if not self.has_sent_commit:
            self._forget_blocks()
            self._roll_back()
        self._django.owner = self  # so that `on_use` hears of a query

    def _enter_autocommit(self) -> None:
        """A middleware uses the database on its way out, as any code outside `atomic` may."""
        self._django.owner = None
        if self._own.begun_at is not None:
            self._own.rollback()  # the commit has begun the next message's transaction
        self._is_in_autocommit = True
        self._own.enter_autocommit()

    def _forget_blocks(self) -> None:
        """Not through `atomic`, which would send its own statements, or find blocks that the handler left open."""
        django = self._django
        vars(django).update(in_atomic_block=False, autocommit=True, needs_rollback=False, rollback_exc=None)
        vars(django).update(atomic_blocks=[], savepoint_ids=[], run_on_commit=[])
        ledger_of(django).undo()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        django = self._django
        if not self.has_sent_commit:
            self._forget_blocks()
        elif error is not None:
            self._own.is_outdated = True
        if self._is_in_autocommit:
            try:
                self._own.leave_autocommit()
            except Exception:  # the attempt's outcome is what counts
                self._own.is_outdated = True
        django.owner = None
        django.queries_log.clear()
        connections[self._alias] = self._usual
        super().__exit__(kind, error, trace)
        _tidy_connections()


class TestCaseTransaction(_AtomicTransaction):
    """Under the test harness in a TestCase, whose rows no other connection can see."""

    def __enter__(self) -> None:
        self._django = connections[self._alias]
        self._earlier_hooks = len(self._django.run_on_commit)
        self._wrappers = self._django.execute_wrappers
        self._connect(self._begin)
        self._enter_block()

    def commit(self, commit: Commit) -> None:
        self._require_clean_block()
        self._take_hooks(self._earlier_hooks)
        block, self._block = self._block, None
        block.__exit__(None, None, None)
        commit(True)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._django.execute_wrappers = self._wrappers
        while self._block is not None and len(self._django.atomic_blocks) >= self._depth:
            self._django.atomic_blocks[-1].__exit__(TransactionError, None, None)
        super().__exit__(kind, error, trace)


def _tidy_connections() -> None:
    """What Django does around a request, for the other connections that handlers and hooks use."""
    if len(connections.settings) == 1:
        return
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()


@functools.cache
def _engine_that_never_connects(url: str) -> Engine:
    return create_engine(url)
