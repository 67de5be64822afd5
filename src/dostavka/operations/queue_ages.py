"""How long messages have waited at the broker.

AMQP tells only a queue's length. Taking its first message to read the time would count as a delivery, and
under a delivery limit a monitor would in the end delete it. But a queue is first in, first out. So what
it holds came after the last message that its subscription received, and is the newest that was sent to it.
"""

from collections.abc import Iterable
from contextlib import suppress

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import DostavkaError
from dostavka.operations.common import run
from dostavka.store.reports import progress
from dostavka.transports.routing import Address

_MOST_READ = 100_000


def first_queued(
    subscription: Subscription, queued: int, since: float, producers: Iterable[Declaration]
) -> float | None:
    """When the oldest of a queue's messages was written, by its producers' histories from `since` on.

    None if those do not account for so many messages. If another producer sends to the queue as well,
    the true time is later.
    """
    routes = subscription.routes
    sent = []
    for producer in producers:
        with suppress(DostavkaError):  # its own status reports that
            for second, route, count, written_at in run(
                producer, progress.latest_sent, producer.full_name, since, _MOST_READ
            ):
                if Address.of(route, producer.namespace).reaches(subscription.queue_name, routes):
                    sent.append((float(second), int(count), float(written_at)))
    times = []
    for _, count, written_at in sorted(sent, reverse=True):
        times.append(written_at)
        queued -= count
        if queued <= 0:
            return min(times)
    return None
