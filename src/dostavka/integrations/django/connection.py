"""A handler's connection on Django: a subclass of the alias's own backend, whose commit carries the receipt."""

import functools
from typing import Any, Protocol

from django.db import connections

from dostavka.handling.connections import HandlerConnection
from dostavka.integrations.django import connecting
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers import driver_for


class Owner(Protocol):
    """The handler's transaction, as its connection sees it."""

    def on_use(self) -> None: ...
    def on_block_commit(self) -> None: ...


class _HandlerBackend:
    """Except in commit hooks, the driver stays out of autocommit, and the library begins and ends transactions."""

    owner: Owner | None = None
    """Set from the start of a handler's atomic block until its commit."""
    is_lent = False
    """Whether `atomic` only notes the mode, and leaves the driver as it is."""

    @property
    def connection(self) -> Any:
        """Every use of the database asks for the driver's connection, so this is where the transaction begins."""
        if self.owner is not None:
            self.owner.on_use()
        return self._dostavka_driver

    @connection.setter
    def connection(self, driver: Any) -> None:
        self._dostavka_driver = driver

    def set_autocommit(self: Any, autocommit: bool, *arguments: Any, **options: Any) -> None:
        if self.is_lent:
            self.validate_no_atomic_block()
            self.autocommit = autocommit
        else:
            super().set_autocommit(autocommit, *arguments, **options)  # type: ignore[misc]

    def commit(self: Any) -> None:
        if self.owner is None:
            super().commit()  # type: ignore[misc]
        else:
            self.validate_no_atomic_block()
            self.owner.on_block_commit()

    def rollback(self: Any) -> None:
        if self.owner is None:
            super().rollback()  # type: ignore[misc]
        else:
            self.validate_no_atomic_block()  # the real rollback follows when the attempt ends

    def close(self) -> None:
        """A handler's `close_old_connections()` must not end its transaction."""


@functools.cache
def _backend_for_handlers(backend: type) -> type:
    return type(backend.__name__, (_HandlerBackend, backend), {})


class DjangoConnection(HandlerConnection):
    django: Any

    def __init__(self, alias: str, dialect: Dialect, tag: str) -> None:
        super().__init__(dialect, tag)
        self._alias = alias

    def open(self) -> None:
        usual_backend: Any = type(connections[self._alias])
        backend = _backend_for_handlers(usual_backend)
        self.django = django = connecting.own_connection(self._alias, backend)
        try:
            level = getattr(django, "isolation_level", None) or "read committed"
            self.isolation = str(getattr(level, "name", level)).upper().replace("_", " ")
            self.adopt(driver_for(django.connection))
            self.leave_autocommit()
        except Exception as error:
            raise connecting.cannot_connect(self._alias, error) from None

    def leave_autocommit(self) -> None:
        self.django.set_autocommit(False)
        self.django.is_lent = True
        self.django.autocommit = True  # or `atomic` would take the transaction for somebody else's

    def enter_autocommit(self) -> None:
        """For commit hooks, which may use the database as any code outside `atomic` does."""
        self.django.is_lent = False
        self.django.set_autocommit(True)

    def _disconnect(self) -> None:
        self.driver.connection.close()


class TestCaseConnection(HandlerConnection):
    """The connection of a running TestCase. A savepoint stands for the transaction, which must never commit."""

    def __init__(self, alias: str, dialect: Dialect) -> None:
        super().__init__(dialect, "")
        self.django: Any = connections[alias]

    def open(self) -> None:
        self.driver = driver_for(self.django.connection)
        self.sql = self.driver.sql(self.dialect)
        self.sql.begun = self.is_open = True

    def begin(self, not_before: float, isolation: str | None = None) -> None:
        self.sql.script("SAVEPOINT dostavka_attempt")
        self.begun_at = not_before

    def commit(self, last_statements: list[str], begin_next: bool, waits: bool = True) -> None:
        self.sql.script(*last_statements, "RELEASE SAVEPOINT dostavka_attempt")
        self.begun_at = None

    def rollback(self, begin_next: bool = False) -> bool:
        if self.begun_at is not None:
            self.sql.script("ROLLBACK TO SAVEPOINT dostavka_attempt")
            self.commit([], begin_next=False)
        return True

    def _disconnect(self) -> None:
        """The connection is the test's."""
