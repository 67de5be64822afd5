"""Makes the database and the broker agree with what a service declares."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.store import migrations, queues, registry
from dostavka.store.database import Link
from dostavka.store.records import split_route
from dostavka.store.sql import Sql
from dostavka.transports.port import Binding, Broker, Declared, Owner, Queue, TopologyLost

log = logging.getLogger("dostavka")


def setup(service: Declaration, take_over: bool = False) -> int:
    """Create or upgrade the tables, declare the topology and drop stale bindings. Return the old version."""
    link = service.database.link()
    found = link.run(migrations.migrate)
    link.run(register, service, service.handled)
    if service.broker is not None:
        declare(service.broker, link, service.handled, take_over)
    wanted = {(one.queue_name, route) for one in service.handled for route in one.routes}
    for queue, route in set(link.run(registry.bindings, service.full_name)) - wanted:
        if service.broker is not None:
            service.broker.unbind(queue, [_binding(route)])
        link.run(registry.unbind, queue, route)  # last, so that a failure above leaves it for the next setup
    return found


def register(sql: Sql, service: Declaration, subscriptions: list[Subscription]) -> None:
    registry.register_service(sql, service.full_name, service.describe())
    for subscription in subscriptions:
        registry.register_subscription(sql, subscription.queue_name, service.full_name, subscription.routes)


def declare(
    broker: Broker, link: Link, subscriptions: Sequence[Subscription], take_over: bool = False
) -> None:
    """Declare the subscriptions' queues, and report the gap of each one that had been deleted."""
    while True:
        recorded = link.run(lambda sql: [recorded_queue(sql, one) for one in subscriptions])
        try:
            broker.declare(*recorded, take_over=take_over)
            break
        except TopologyLost as lost:
            for subscription in subscriptions:
                link.run(record_gap, subscription, lost)
    link.run(record_declared, *subscriptions)


def recorded_queue(sql: Sql, subscription: Subscription) -> Queue:
    """The queue as the database has it, so an older process restores no binding that `setup` has removed."""
    if subscription.foreign_queue is not None:
        return subscription.queue
    name = subscription.queue_name
    bindings = tuple(_binding(route) for route in sorted(registry.routes(sql, name)))
    return Queue(
        name, bindings, declared=Declared(queues.declared(sql, name)), owner=Owner(*queues.owner(sql, name))
    )


def record_declared(sql: Sql, *subscriptions: Subscription) -> None:
    for subscription in subscriptions:
        if subscription.foreign_queue is None:
            queues.set_declared(sql, subscription.queue_name, Declared.WATCHED)


def record_gap(sql: Sql, subscription: Subscription, error: TopologyLost) -> None:
    """Record and log the subscription's gap, if it has one. Its queue may then be declared anew."""
    name = subscription.queue_name
    if name in error.queues:
        since = registry.set_gap(sql, name)
        queues.set_declared(sql, name, Declared.NOTHING)
        log.error("%s", gap_advice(subscription.name, since))


def _binding(route: str) -> Binding:
    exchange, routing_key = split_route(route)
    return Binding(exchange or "", routing_key)


def gap_advice(subscription: str, since: float) -> str:
    start = datetime.fromtimestamp(int(since), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return (
        f"the queue of {subscription} or its exchange had been deleted, so it may have missed messages;"
        f" fill the gap from each producer with `dostavka resend PRODUCER_APP --to {subscription} --since {start}`"
    )
