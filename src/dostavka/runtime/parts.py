"""Builds a service's engine parts, for the runtime's threads or for a test that steps them by hand."""

from functools import partial

from dostavka.declarations.declaration import Declaration
from dostavka.relay.relay import Relay
from dostavka.store.database import LibraryConnection
from dostavka.transports.database import DatabasePublisher


def relay(service: Declaration, process: str, connection: LibraryConnection) -> Relay:
    if service.broker is not None:
        return Relay(service, process, connection, service.broker.publisher)
    stored = partial(service.wakeups.signal, service.database)
    announce = partial(service.wakeups.announce, service.database)
    publisher = partial(DatabasePublisher, connection, service.namespace, stored, announce)
    return Relay(service, process, connection, publisher)
