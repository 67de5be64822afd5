"""The database port on a Django alias. Its settings are read on each use, since tests swap them."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.db import DatabaseError, connections

from dostavka.declarations.signatures import is_async
from dostavka.errors import ConfigurationError, SchemaError, TransactionError
from dostavka.handling.connections import ConnectionPool, HandlerConnection
from dostavka.handling.runner import Runner
from dostavka.handling.transaction import HandlerTransaction
from dostavka.integrations.django.connecting import place
from dostavka.integrations.django.connection import DjangoConnection, TestCaseConnection
from dostavka.integrations.django.library_connection import DjangoLibraryConnection
from dostavka.integrations.django.transaction import DjangoTransaction, TestCaseTransaction
from dostavka.integrations.django.transactions import forbid_commit, in_atomic, in_test_case, ledger_of
from dostavka.store.database import LibraryConnection
from dostavka.store.dialects import dialect_for
from dostavka.store.sql import Sql

T = TypeVar("T")


class DjangoDatabase:
    def __init__(self, alias: str, schema: str | None = None) -> None:
        self.alias = alias
        self.dialect = dialect_for(connections[alias].vendor, schema)

    def __str__(self) -> str:
        return place(connections[self.alias])

    def connection(self, tag: str = "") -> LibraryConnection:
        if tag and getattr(connections[self.alias], "is_in_memory_db", bool)():
            raise ConfigurationError(
                "a running service needs connections of its own, which an in-memory database cannot give;"
                f" name a file in DATABASES[{self.alias!r}], and for tests in its ['TEST']['NAME']"
            )
        return DjangoLibraryConnection(self.alias, self.dialect, tag)

    def check_handler(self, handler: Callable[..., Any]) -> None:
        if is_async(handler):
            raise ConfigurationError(
                f"{getattr(handler, '__name__', handler)} is async, and Django has no async transactions;"
                " declare it with plain def, and call async code through async_to_sync"
            )

    def runner(self, has_async_handlers: bool) -> Runner:
        return Runner()

    def handler_connection(self, tag: str) -> HandlerConnection:
        if in_test_case(connections[self.alias]):
            return TestCaseConnection(self.alias, self.dialect)
        return DjangoConnection(self.alias, self.dialect, tag)

    def handler_transaction(self, pool: ConnectionPool, not_before: float) -> HandlerTransaction:
        kind = TestCaseTransaction if in_test_case(connections[self.alias]) else DjangoTransaction
        return kind(pool, not_before, self.alias)

    def write(
        self, session: Any, work: Callable[[Sql], T], service: str, committed: Callable[[], None] | None
    ) -> T:
        connection = self._connection_of(session)
        if committed is not None:
            _call_after_commit(connection, service, committed)
        try:
            with connection.cursor() as cursor:
                sql = Sql(cursor, self.dialect, "django", begun=True)
                if isinstance(handler := getattr(connection, "owner", None), HandlerTransaction):
                    return handler.write_now(sql, work)
                return work(sql)
        except Exception as error:
            forbid_commit(connection, error)
            if isinstance(error, DatabaseError) and self.dialect.is_missing_table(error):
                raise SchemaError(
                    "the dostavka_ tables are missing from the database; create them with"
                    f" `manage.py migrate --database {self.alias}`"
                ) from None
            raise

    def _connection_of(self, session: Any) -> Any:
        alias = getattr(session, "alias", session)
        if not isinstance(alias, str):
            raise TransactionError(
                "a message is written in an open transaction; pass django.db.connection or the alias"
                f" {self.alias!r}, not {type(session).__name__}"
            )
        if alias != self.alias:
            raise TransactionError(
                f"this transaction is on the alias {alias!r}, and the service's outbox is on {self.alias!r};"
                f" make the change and publish within {self._block}"
            )
        if not in_atomic(connection := connections[alias]):
            raise TransactionError(
                "no atomic block is open, so the message would commit without its change; make the change"
                f" and publish within {self._block}"
            )
        return connection

    @property
    def _block(self) -> str:
        return f"`with transaction.atomic(using={self.alias!r}):`"


def _call_after_commit(connection: Any, service: str, wake_relay: Callable[[], None]) -> None:
    if in_test_case(connection):
        return  # nothing will commit, and the test may be counting its own callbacks
    is_handlers = isinstance(getattr(connection, "owner", None), HandlerTransaction)
    if is_handlers or not connection.commit_on_exit:
        # Django runs no callback when the application commits by hand, and in a handler one would make
        # the commit wait for the disk.
        ledger_of(connection).wakers[service] = wake_relay
    elif wake_relay not in [callback for _, callback, _ in connection.run_on_commit]:
        connection.on_commit(wake_relay)
