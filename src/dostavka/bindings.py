"""How a subscription's bindings change without losing a message.

An old pod's `setup`, a service that was imported without its handlers, and a real removal all look
alike. So `setup` only marks a binding as *retiring*. Its messages keep arriving, and the next `setup`
that wants it takes the mark away. The binding goes once nothing has handled it for the retention period.
"""

import logging
from typing import Any, NamedTuple

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.store import fills, queues, registry
from dostavka.store.database import LibraryConnection
from dostavka.store.records import route_to, split_route
from dostavka.store.sql import Sql
from dostavka.transports.port import Binding

log = logging.getLogger("dostavka")

_LIVE = 10.0
"""A process that has been silent for longer no longer counts as handling anything."""


class Bound(NamedTuple):
    """A subscription, by its full name, and one of its routes."""

    subscription: str
    route: str

    @property
    def routing_key(self) -> str:
        return split_route(self.route)[1]


def binding_of(route: str) -> Binding:
    exchange, routing_key = split_route(route)
    return Binding(exchange or "", routing_key)


def wanted(service: Declaration) -> set[Bound]:
    return {Bound(one.queue_name, route) for one in service.handled for route in one.routes}


def recorded(sql: Sql, service: Declaration) -> set[Bound]:
    return {Bound(*row) for row in registry.bindings(sql, service.full_name)}


def retiring(sql: Sql, service: Declaration) -> set[Bound]:
    """Those that `setup` has marked, whether or not they have been removed since."""
    return {Bound(*row) for row in queues.retiring(sql, service.full_name)}


def to_add(sql: Sql, service: Declaration, subscription: Subscription) -> set[str]:
    """The routes that a starting process binds. One that `setup` has marked stays marked.

    It leaves out those that have moved to another subscription, or both would handle each message.
    """
    marked = retiring(sql, service)
    taken = {bound.route for bound in recorded(sql, service) - marked} if marked else set()
    moved = {bound.route for bound in marked if bound.subscription == subscription.queue_name} & taken
    return subscription.routes - moved


def unmark_wanted(sql: Sql, service: Declaration) -> None:
    """The record of a mark stays, even if its binding has expired since: see `abandoned`."""
    for bound in wanted(service) & retiring(sql, service):
        queues.unmark_retiring(sql, *bound)


def retire_unwanted(service: Declaration, connection: LibraryConnection) -> None:
    """Mark the bindings that the service's code has no handler for."""
    commands = {
        route_to(service.namespace if spec.exchange is None else spec.exchange, key)
        for subscription in service.handled
        for spec in subscription.reader.specs
        if spec.is_command
        for key in spec.binding_keys
    }
    for bound in connection.run(recorded, service) - wanted(service):
        connection.run(queues.mark_retiring, *bound)
        # A command must have one subscription. This one has moved to another, so none is lost.
        # During a rename both names must get every message, and their receipts are merged afterwards.
        if bound.route in commands and bound.subscription not in connection.run(fills.being_renamed):
            _remove(service, connection, bound)


def remove_expired(service: Declaration, connection: LibraryConnection) -> None:
    """Remove the retiring bindings that no process has handled for the retention period."""
    marked = connection.run(retiring, service)
    if not marked:
        return
    for bound in marked - connection.run(abandoned, service):
        connection.run(queues.note_handled, *bound)
    expired = connection.run(queues.retiring, service.full_name, service.retention.unrouted)
    for bound in (
        {Bound(*row) for row in expired}
        & connection.run(abandoned, service)
        & connection.run(recorded, service)
    ):
        _remove(service, connection, bound)


def abandoned(sql: Sql, service: Declaration) -> set[Bound]:
    """The bindings that a `setup` has marked, and that no live process handles.

    A mark that was taken away counts too. An old pod's `setup` does that after a handler has been dropped for
    good, and the type's messages would otherwise hold their keys for a worker that never comes.
    """
    found = {Bound(*row) for row in queues.ever_retiring(sql, service.full_name)}
    if not found:
        return found
    for silence, report in registry.processes(sql, service.full_name).values():
        if silence < _LIVE:
            found = {bound for bound in found if not _may_handle(report, bound)}
    return found


def _may_handle(report: dict[str, Any], bound: Bound) -> bool:
    if bound.subscription not in report.get("subscriptions", ()):
        return False
    # Release 0.1 does not report its routes.
    return "routes" not in report or bound.route in report["routes"][bound.subscription]


def _remove(service: Declaration, connection: LibraryConnection, bound: Bound) -> None:
    if service.broker is not None:
        service.broker.unbind(bound.subscription, [binding_of(bound.route)])
    # Last, so that a failure above leaves it for the next time.
    connection.run(queues.unbind_if_retiring, *bound)
    log.warning("%s no longer receives %s", bound.subscription, bound.routing_key)
