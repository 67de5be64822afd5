"""Builds a service's engine parts, for the runtime's threads or for a test that steps them by hand."""

from functools import partial

from dostavka.delivery import topology
from dostavka.delivery.declaration import Declaration
from dostavka.delivery.intake import Intake
from dostavka.delivery.relay import Relay
from dostavka.delivery.subscription import Subscription
from dostavka.store.database import Link
from dostavka.transports.database import DatabasePublisher
from dostavka.transports.port import Broker, Consumer


def relay(service: Declaration, process: str, link: Link) -> Relay:
    if service.broker is not None:
        return Relay(service, process, link, service.broker.publisher)
    stored = partial(service.wakeups.signal, service.database)
    return Relay(service, process, link, partial(DatabasePublisher, link, service.namespace, stored))


def intake(service: Declaration, broker: Broker, subscription: Subscription, link: Link) -> Intake:
    def connect() -> Consumer:
        topology.declare(broker, link, subscription)
        return broker.consumer(subscription.queue)

    return Intake(service, subscription, link, connect)
