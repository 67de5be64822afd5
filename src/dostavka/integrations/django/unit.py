"""Shows handlers their group's transaction as an atomic block that they cannot end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from django.db import connections, transaction
from django.utils.connection import ConnectionProxy
from sqlalchemy import Connection
from sqlalchemy.orm import Session

from dostavka.errors import TransactionError
from dostavka.integrations.django.transactions import in_test_case, ledger_of
from dostavka.integrations.sqlalchemy.guard import Guard
from dostavka.integrations.sqlalchemy.seal import CONTROL, ENDED, require_open
from dostavka.integrations.sqlalchemy.unit import SessionUnit
from dostavka.store.database import FENCE, PASS_FENCE
from dostavka.store.sql import Sql


class _FencedSql(Sql):
    def __init__(self, sql: Sql, passed: Callable[[], None]) -> None:
        super().__init__(sql.cursor, sql.dialect, sql.driver, sql.tag, begun=True)
        self._passed = passed

    def script(self, *statements: str) -> None:
        super().script(*statements)
        if PASS_FENCE in statements:
            self._passed()


class HandlerConnection(ConnectionProxy):  # type: ignore[type-arg, unused-ignore]
    """`ctx.session`: the same as `django.db.connections[alias]`."""

    def __init__(self, alias: str, unit: SessionUnit) -> None:
        super().__init__(connections, alias)
        vars(self)["_unit"] = unit

    @property
    def sync_session(self) -> Session:
        """A SQLAlchemy session in the same transaction, through which processors write tables."""
        unit: SessionUnit = vars(self)["_unit"]
        return unit.sync_session


class DjangoUnit(SessionUnit):
    def __init__(self, connection: Connection, guard: Guard, sql: Sql, django: Any) -> None:
        super().__init__(connection, guard, _FencedSql(sql, self._passed))
        self.callbacks: list[Callable[[], object]] = []
        self._django = django
        self._ledger = ledger_of(django)
        self._blocks = [*django.atomic_blocks, transaction.Atomic(django.alias, True, False)]
        self._installed = False

    @property
    def session(self) -> Any:
        self._require_running()
        return HandlerConnection(self._django.alias, self)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Make this the thread's connection for the alias, in the state in which `atomic` would put it."""
        django, usual = self._django, connections[self._django.alias]
        state = self._fresh() | {"in_atomic_block": True, "autocommit": False, "commit_on_exit": True}
        state["atomic_blocks"] = list(self._blocks)
        state["execute_wrappers"] = [*usual.execute_wrappers, self._check]
        before = {name: getattr(django, name) for name in state}
        vars(django).update(state)
        connections[django.alias] = django
        self._ledger.mark(FENCE)
        self._installed = True
        try:
            yield
        finally:
            self._installed = False
            connections[django.alias] = usual
            vars(django).update(before)
            if not in_test_case(django):
                django.queries_log.clear()

    def _fresh(self) -> dict[str, Any]:
        return {"savepoint_ids": [], "run_on_commit": [], "needs_rollback": False, "rollback_exc": None}

    def _require_running(self) -> None:
        if self._guard.unit is not self:
            raise TransactionError("this handler's transaction has ended; use its context only while it runs")

    def _check(self, execute: Callable[..., Any], statement: Any, *rest: Any) -> Any:
        self._require_running()
        require_open(self._guard.driver)
        if CONTROL.match(str(statement)) or self._django.connection is not self._guard.driver:
            raise TransactionError(ENDED)
        return execute(statement, *rest)

    def call(self, handler: Callable[..., Any], *arguments: Any) -> None:
        super().call(handler, *arguments)
        # At the end of an atomic block Django would now roll back without a word.
        if self._django.needs_rollback:
            raise TransactionError(
                "the handler called set_rollback, or hid a database error, and then returned; let the error"
                " propagate, or put what may fail in `with transaction.atomic():`"
            ) from self._django.rollback_exc
        if self._django.atomic_blocks != self._blocks:
            raise TransactionError("the handler left an atomic block open; enter it in a `with` statement")

    def write(self, work: Callable[[Sql], object]) -> None:
        self._require_running()
        require_open(self._guard.driver)
        self._django.validate_no_broken_transaction()
        self.wrote = True
        with transaction.mark_for_rollback_on_error(self._django.alias):
            work(self.sql)

    def _passed(self) -> None:
        self.callbacks += [callback for _, callback, _ in self._django.run_on_commit]
        vars(self._django).update(self._fresh())
        self._ledger.mark(FENCE)

    def reset(self) -> None:
        super().reset()
        if self._installed:
            vars(self._django).update(self._fresh(), atomic_blocks=list(self._blocks), in_atomic_block=True)
            self._ledger.undo(FENCE)
