"""A connection of the library's own, which becomes the alias's connection while handlers run."""

import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from django.db import connections, transaction
from sqlalchemy import Connection

from dostavka.errors import ConnectionLost, summary
from dostavka.handling.failures import origin
from dostavka.integrations.django import connecting
from dostavka.integrations.django.transactions import in_test_case, ledger_of
from dostavka.integrations.django.unit import DjangoUnit
from dostavka.integrations.sqlalchemy.guard import Guard
from dostavka.integrations.sqlalchemy.link import EngineLink
from dostavka.integrations.sqlalchemy.unit import SessionUnit
from dostavka.store.database import FENCE, Unit
from dostavka.store.dialects.base import Dialect
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("dostavka")


class _Link(EngineLink):
    _django: Any

    def __init__(self, alias: str, dialect: Dialect, tag: str) -> None:
        super().__init__(connecting.engine_on(connections[alias]), dialect, tag)
        self._alias = alias

    def _unit(self, connection: Connection, guard: Guard, sql: Sql) -> SessionUnit:
        return DjangoUnit(connection, guard, sql, self._django)

    def _attach(self, django: Any) -> Connection:
        self._django, self._engine = django, connecting.engine_on(django)
        connection = self._engine.connect()
        self._driver, self._isolation = django.connection, connecting.isolation_of(django)
        return connection

    def _handle(self, work: Callable[[Unit], T]) -> tuple[T, list[Callable[[], object]]]:
        """Also gives the `on_commit` callbacks of the handlers that succeeded."""

        def installed(unit: Any) -> tuple[T, list[Callable[[], object]]]:
            with unit.installed():
                return work(unit), unit.callbacks

        return super().handle(installed)


class DjangoLink(_Link):
    def _connect(self) -> tuple[Connection, Sql]:
        if self._open is None:
            django = connecting.own_connection(self._alias)
            try:
                connection = self._attach(django)
                if self._engine.dialect.driver == "mysqldb":
                    connecting.gate_mysqlclient(self._driver)
                sql = self._sql(connection)
                self._dialect.connected(sql, self._driver)
            except Exception as error:
                if django.connection is not None:
                    django.connection.close()
                raise ConnectionLost(
                    f"cannot connect to {connecting.place(django)}: {summary(error)};"
                    f" check DATABASES[{self._alias!r}] and the server"
                ) from None
            self._open = connection, sql
        return self._open

    def _sql(self, connection: Connection) -> Sql:
        if self._dialect.name != "postgresql":
            return super()._sql(connection)
        # Django's own cursor would spell every body out in the statement's text.
        return Sql(self._django.Database.Cursor(self._driver), self._dialect, "psycopg", self._tag)

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not in_test_case(connections[self._alias]):
            return super().run(work, *args, **kwargs)
        with transaction.atomic(self._alias):
            return _TestCaseLink(self._alias, self._dialect, "").run(work, *args, **kwargs)

    def handle(self, work: Callable[[Unit], T]) -> T:
        _tidy_connections()
        if in_test_case(connections[self._alias]):
            with transaction.atomic(self._alias):
                result, callbacks = _TestCaseLink(self._alias, self._dialect, "")._handle(work)
        else:
            self._connect()
            ledger = ledger_of(self._django)
            try:
                result, callbacks = self._handle(work)
            except BaseException:
                ledger.undo()
                raise
            ledger.commit()
        for callback in callbacks:
            # The receipts have committed, so an error here must not pass for the group's.
            try:
                callback()
            except (Exception, SystemExit) as error:
                log.error("an on_commit callback failed: %s; its message stays handled", origin(error))
        _tidy_connections()
        return result


class _TestCaseLink(_Link):
    """One call inside a TestCase's transaction, whose rows no other connection can see."""

    def _connect(self) -> tuple[Connection, Sql]:
        if self._open is None:
            connection = self._attach(connections[self._alias])
            dialect: Any = self._engine.dialect
            dialect.do_close = dialect.do_terminate = dialect.do_rollback = lambda _: None
            self._open = connection, self._sql(connection)
            self._open[1].begun = True
        return self._open

    def _handle(self, work: Callable[[Unit], T]) -> tuple[T, list[Callable[[], object]]]:
        self._connect()[1].script(FENCE)
        return super()._handle(work)

    def _undo(self, sql: Sql, error: BaseException) -> None:
        """The caller's atomic block does that."""


def _tidy_connections() -> None:
    """What Django does around a request, for the other connections that handlers and callbacks use."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()
