"""Makes the database and the broker agree with what a service declares."""

import logging
from datetime import UTC, datetime

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.store import migrations, registry
from dostavka.store.database import Link
from dostavka.store.records import split_route
from dostavka.store.sql import Sql
from dostavka.transports.port import Binding, Broker, Queue

log = logging.getLogger("dostavka")


def setup(service: Declaration) -> int:
    """Create or upgrade the tables, declare the topology and drop stale bindings. Return the old version."""
    link = service.database.link()
    found = link.run(migrations.migrate)
    link.run(register, service, service.handled)
    if service.broker is not None:
        service.broker.declare()
        for subscription in service.handled:
            declare(service.broker, link, subscription)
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


def declare(broker: Broker, link: Link, subscription: Subscription) -> None:
    """Declare a subscription's queue, and report the gap if it had been deleted."""
    name, queue = subscription.queue_name, subscription.queue
    if queue.owned:
        # As recorded, or an older process would restore a binding that a newer `setup` has removed.
        routes = sorted(link.run(registry.routes, name))
        queue = Queue(queue.name, tuple(map(_binding, routes)))
    declared = link.run(registry.was_declared, name)
    if declared and queue.owned and broker.inspect(queue.name) is None:
        # Also recorded first, since declaring the queue destroys the evidence.
        log.error("%s", gap_advice(subscription.name, link.run(registry.set_gap, name)))
    broker.declare(queue)
    if not declared and queue.owned:
        link.run(registry.set_declared, name)


def _binding(route: str) -> Binding:
    exchange, routing_key = split_route(route)
    return Binding(exchange or "", routing_key)


def gap_advice(subscription: str, since: float) -> str:
    start = datetime.fromtimestamp(int(since), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return (
        f"the queue of {subscription} had been deleted, so it may have missed messages; fill the gap from each"
        f" producer with `dostavka resend PRODUCER_APP --to {subscription} --since {start}`"
    )
