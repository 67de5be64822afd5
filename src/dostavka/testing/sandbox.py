"""Isolates a service for a test, and restores it afterwards.

Every row of the library's tables carries its service's or subscription's name. Under a namespace of its
own a test therefore sees no row that was there before, no running process sees the test's, and afterwards
exactly those can be deleted.
"""

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from dostavka.errors import ConfigurationError, ConnectionLost, SchemaError, TransactionError
from dostavka.integrations.sqlalchemy.compat import only_connection
from dostavka.runtime.runtime import Only, Runtime
from dostavka.service import Service
from dostavka.store import migrations, registry, sandbox
from dostavka.store.sql import Sql
from dostavka.testing.recorder import Recorder

TOKEN_SEPARATOR = "~"
"""Between a namespace and a test's token. No declared namespace can have it."""

_ABSENT = object()


def isolate(stack: ExitStack, service: Service, token: str, now: float, recorder: Recorder) -> None:
    """Give a service a namespace of its own, a stopped clock and no broker. Closing `stack` undoes all of it."""
    if TOKEN_SEPARATOR in service.namespace:
        raise ConfigurationError(f"{service.name} is in a harness already; close that one first")
    if service.wakeups.attached:
        raise ConfigurationError(
            f"{service.name} is running; stop it, or open the harness before the application's lifespan"
        )
    require_no_transaction(service)
    service.database.connection().run(_tables)

    dialect: Any = copy.copy(service.database.dialect)
    # Every statement reads the time through this expression. Multiplying by 0 stops it, and keeps its SQL type.
    dialect.clock = f"(0 * {dialect.clock} + {now!r})"
    dialect.notifies = False
    dialect.advance(-dialect.offset)
    override(stack, service.database, dialect=dialect)
    override(stack, service, broker=None, observer=recorder)
    service.hooks.publish.append(recorder.note_contract)
    stack.callback(service.hooks.publish.remove, recorder.note_contract)
    stack.callback(_rename, service, service.namespace)
    _rename(service, f"{service.namespace}{TOKEN_SEPARATOR}{token}")

    # An application's own start-up must not set threads to race the test.
    @asynccontextmanager
    async def running(only: Only = None) -> AsyncIterator[Runtime]:
        with ExitStack() as overrides:
            use_running_loop(overrides, service)
            yield Runtime(service, only)

    override(stack, service, running=running, start=lambda only=None: Runtime(service, only))
    stack.callback(_erase, service)
    service.database.connection().run(_register, service)


def use_running_loop(stack: ExitStack, service: Service) -> None:
    """Have async handlers run on the running event loop."""
    if hasattr(service.database, "loop"):
        override(stack, service.database, loop=asyncio.get_running_loop())


def override(stack: ExitStack, owner: object, **values: object) -> None:
    """Set an object's attributes until `stack` closes."""
    for name, value in values.items():
        before = vars(owner).get(name, _ABSENT)
        if before is _ABSENT:
            stack.callback(delattr, owner, name)
        else:
            stack.callback(setattr, owner, name, before)
        setattr(owner, name, value)


def require_no_transaction(service: Service) -> None:
    """On a database's only connection, the library's statements would commit what the test has left open."""
    pool = getattr(getattr(service.database, "engine", None), "pool", None)
    if getattr(only_connection(pool), "in_transaction", False):
        raise TransactionError(
            f"a transaction is open on the only connection of {service.name}'s in-memory database;"
            " commit it or roll it back before you call the harness"
        )


def _rename(service: Service, namespace: str) -> None:
    service.namespace = namespace
    for one in service.subscriptions.values():
        one.namespace, one.queue_name = namespace, f"{namespace}.{one.stored_name}"


def _tables(sql: Sql) -> None:
    if not migrations.version(sql):
        migrations.migrate(sql)
    migrations.check(sql)  # a test upgrades nobody's tables


def _register(sql: Sql, service: Service) -> None:
    registry.register_service(sql, service.full_name, service.describe())
    for one in service.handled:
        # A binding to an exchange that is not the test's would draw a running relay's messages.
        routes = [route for route in one.routes if route.startswith(service.namespace)]
        registry.register_subscription(sql, one.queue_name, service.full_name, routes)


def _erase(service: Service) -> None:
    # The database may have gone before the harness. Rows left behind have a name that nothing uses again.
    with suppress(ConnectionLost, SchemaError, TransactionError):
        require_no_transaction(service)
        names = [one.queue_name for one in service.handled]
        service.database.connection().run(sandbox.erase, service.full_name, names)
