"""The messages that a processor sends to itself. They go straight to its queue, so nobody else hears them."""

from dostavka.contracts import Event, bounded, spec_of
from dostavka.contracts.keys import as_attribute
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError
from dostavka.store.processors import INTERNAL_KEY_SPACE
from dostavka.store.records import route_to


class Internal(Event, key="lane", key_space=INTERNAL_KEY_SPACE):
    """A message for one key of one stage. `lane` is what it is ordered by in the outbox; see `lane`."""

    lane: str
    stage: int
    key: str


class Forward(Internal, type="dostavka.processor.forward"):
    """A value on its way to its new key. `number` is that of the inbox message which led to it."""

    number: int
    settled: int
    """Every inbox message up to this number has sent on its values ahead of this one."""
    origin: str
    time: int | None
    kind: str
    value: str
    command_id: str | None = None
    """Of the command that the original message answers."""


class Wake(Internal, type="dostavka.processor.wake"):
    """The idle clock has reached this reading, so the key may have timers to fire or windows to close."""

    idle: int


TYPES = [spec_of(Forward).type, spec_of(Wake).type]


def lane(processor: str, stage: int, key: str) -> str:
    """An internal message's key. A service's processors share its outbox, where equal keys would wait for each other."""
    return bounded(as_attribute(f"{key} {processor} {stage}"))


def own_route(subscription: Subscription) -> str:
    """The route that leads to a subscription's queue and to no other."""
    if subscription.foreign_queue is not None:
        raise ConfigurationError(
            f"{subscription.name} reads another system's queue, so key_by has no queue to send through;"
            " publish an event, and change the key in a second processor"
        )
    return route_to("", subscription.queue_name)
