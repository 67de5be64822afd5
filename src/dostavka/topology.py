"""Makes the database and the broker agree with what a service declares."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from dostavka import bindings, naming
from dostavka.bindings import Bound
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.gaps import rewinds
from dostavka.gaps.reports import gap_advice
from dostavka.store import fills, migrations, queues, registry
from dostavka.store.database import LibraryConnection
from dostavka.store.gaps import Cause
from dostavka.store.sql import Sql
from dostavka.transports.port import Broker, Declared, Owner, Queue, TopologyLost

log = logging.getLogger("dostavka")


@dataclass(frozen=True)
class Changes:
    """What a `setup` has done."""

    version_before: int
    added: list[Bound]
    retiring: list[Bound]
    """All that are retiring now, since this `setup` or an earlier one."""
    removed: list[Bound]


def setup(service: Declaration, take_over: bool = False) -> Changes:
    """Create or upgrade the tables, declare the topology, and retire the bindings that are not wanted."""
    connection = service.database.connection()
    version_before = connection.run(migrations.migrate)
    before = connection.run(bindings.recorded, service)
    connection.run(naming.check_service, service)
    active_before = before - connection.run(bindings.retiring, service)

    # What is wanted is bound before anything is removed, so no message falls between.
    connection.run(bindings.unmark_wanted, service)
    connection.run(register, service, service.handled)
    if service.broker is not None:
        declare(service.broker, connection, service.handled, take_over)
        if before:  # a new database has nothing to have forgotten
            rewinds.check_once(service, service.broker, connection)
    bindings.retire_unwanted(service, connection)
    bindings.remove_expired(service, connection)

    wanted = bindings.wanted(service)
    after = connection.run(bindings.recorded, service)
    return Changes(
        version_before, sorted(wanted - active_before), sorted(after - wanted), sorted(before - after)
    )


def retiring_advice(bound: Bound) -> str:
    return (
        f"{bound.subscription} has no handler for {bound.routing_key} in this code, so that binding is retiring:"
        " its messages are kept until no process has handled it for the retention period"
    )


def register(sql: Sql, service: Declaration, subscriptions: list[Subscription]) -> None:
    naming.register_service(sql, service)
    for subscription in subscriptions:
        naming.register_subscription(sql, service, subscription, bindings.to_add(sql, service, subscription))


def declare(
    broker: Broker,
    connection: LibraryConnection,
    subscriptions: Sequence[Subscription],
    take_over: bool = False,
) -> None:
    """Declare the subscriptions' queues, and report the gap of each one that had been deleted."""
    while True:
        recorded = connection.run(lambda sql: [recorded_queue(sql, one) for one in subscriptions])
        try:
            broker.declare(*recorded, take_over=take_over)
            break
        except TopologyLost as lost:
            for subscription in subscriptions:
                connection.run(record_gap, subscription, lost)
    connection.run(record_declared, *subscriptions)


def recorded_queue(sql: Sql, subscription: Subscription) -> Queue:
    """The queue as the database has it, so an older process restores no binding that `setup` has removed."""
    if subscription.foreign_queue is not None:
        return subscription.queue
    return queue_of(sql, subscription.queue_name)


def queue_of(sql: Sql, name: str) -> Queue:
    bound = tuple(bindings.binding_of(route) for route in sorted(registry.routes(sql, name)))
    return Queue(
        name, bound, declared=Declared(queues.declared(sql, name)), owner=Owner(*queues.owner(sql, name))
    )


def record_declared(sql: Sql, *subscriptions: Subscription) -> None:
    for subscription in subscriptions:
        if subscription.foreign_queue is None:
            queues.set_declared(sql, subscription.queue_name, Declared.WATCHED)


def record_gap(sql: Sql, subscription: Subscription, error: TopologyLost) -> None:
    """Record and log the subscription's gap, if it has one. Its queue may then be declared anew."""
    name = subscription.queue_name
    if name in error.queues:
        if subscription.waits_for_history:
            fills.begin(sql, name, fills.Purpose.GAP)
        since = registry.set_gap(sql, name)
        queues.set_declared(sql, name, Declared.NOTHING)
        log.error("%s", gap_advice(subscription.stored_name, since, Cause.DELETED))
