"""Intake: one thread and one database connection, which serve all of a process's subscriptions in turn.

`feed.py` has a message's way from its queue to the inbox. Nothing on this thread waits for the broker,
so a subscription that is full, failing or cut off holds up no other.
"""

import threading
import time
from collections.abc import Sequence

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.intake.connector import Connector
from dostavka.intake.feed import Feed, Stored
from dostavka.store.database import LibraryConnection


class Intake:
    def __init__(
        self,
        service: Declaration,
        subscriptions: Sequence[Subscription],
        connection: LibraryConnection,
        connector: Connector,
        outage: str | None = None,
        stored: Stored = lambda *_: None,
    ) -> None:
        """The caller has just declared the queues, or else `outage` says why it could not."""
        self.wake = threading.Event()
        """Set when the next step should not wait."""
        self._feeds = [
            Feed(service, one, connection, connector, self.wake, outage, stored) for one in subscriptions
        ]

    @property
    def problems(self) -> dict[str, str]:
        """What is wrong with each failing subscription, under "<service> intake of <subscription>"."""
        return {feed.backoff.name: problem for feed in self._feeds if (problem := feed.backoff.problem)}

    def step(self) -> float:
        """Store one batch for each subscription that has one. Return the seconds to wait."""
        now = time.monotonic()
        for feed in self._feeds:
            if feed.due_at <= now:
                feed.step()
        return min(feed.due_at for feed in self._feeds) - time.monotonic()

    def close(self) -> None:
        """Hand the queues back, with all that is not acknowledged."""
        # All start closing before any is waited for, so a silent broker costs one timeout in all.
        consumers = [feed.disconnect() for feed in self._feeds]
        for consumer in filter(None, consumers):
            consumer.close()
