"""The library's own connection on a Django alias."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from django.db import connections, transaction

from dostavka.integrations.connections import DriverConnection
from dostavka.integrations.django import connecting
from dostavka.integrations.django.transactions import in_test_case
from dostavka.store.dialects.base import Dialect
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")


class DjangoLibraryConnection(DriverConnection):
    _connection: Any

    def __init__(self, alias: str, dialect: Dialect, tag: str) -> None:
        usual: Any = connections[alias]
        connecting.driver_name(usual)  # refuses one that is not supported
        super().__init__(dialect, tag, connecting.place(usual), usual.Database.Error)
        self._alias = alias

    def _connect(self) -> Any:
        self._connection = connecting.own_connection(self._alias).connection
        return self._connection

    def _disconnect(self, broken: bool) -> None:
        self._connection.close()

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.is_borrowed or not in_test_case(connections[self._alias]):
            return super().run(work, *args, **kwargs)
        with transaction.atomic(self._alias):
            return _TestCaseLibraryConnection(self._alias, self._dialect, "").run(work, *args, **kwargs)


class _TestCaseLibraryConnection(DjangoLibraryConnection):
    """One call inside a TestCase's transaction, whose rows no other connection can see."""

    is_borrowed = True

    def _connect(self) -> Any:
        return connections[self._alias].connection

    def _open(self) -> Sql:
        sql = super()._open()
        sql.begun = True
        return sql

    def _undo(self, sql: Sql, error: BaseException) -> None:
        """The caller's atomic block does that."""

    def _disconnect(self, broken: bool) -> None:
        """The connection is the test's."""
