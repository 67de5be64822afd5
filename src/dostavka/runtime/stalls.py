"""Watches for subscriptions that have work and finish none, so that health can tell without any I/O."""

import logging
import time
from collections.abc import Sequence

from dostavka.declarations.subscription import Subscription
from dostavka.store.database import LibraryConnection
from dostavka.store.reports import progress

log = logging.getLogger("dostavka")

_LONGEST_INTERVAL = 15.0
_SECOND_LOOK = 2.0


class StallWatch:
    """One thread steps it, and any may read `stalled`."""

    def __init__(self, subscriptions: Sequence[Subscription], connection: LibraryConnection) -> None:
        self.stalled: dict[str, float] = {}
        """For each stalled subscription, by name, the seconds for which it has finished nothing."""
        self._subscriptions = subscriptions
        self._connection = connection
        self._suspects: dict[str, float] = {}
        self._started_at = time.monotonic()

    def step(self) -> float:
        """Look at each subscription once. Return the seconds until the next look."""
        # A process that has just started has had no chance yet, however long the work has waited.
        uptime = time.monotonic() - self._started_at
        suspects = {}
        for subscription in self._subscriptions:
            if uptime >= subscription.stalled_after:
                seconds = self._connection.run(progress.without_progress, subscription.queue_name)
                if seconds is not None and seconds >= subscription.stalled_after:
                    suspects[subscription.name] = seconds

        # An old message that has just been replayed or resumed looks stalled for a moment, so it takes two looks.
        stalled = {name: seconds for name, seconds in suspects.items() if name in self._suspects}
        for name in stalled.keys() - self.stalled.keys():
            log.warning("%s is stalled: it has work, and has finished none for %.0f s", name, stalled[name])
        self._suspects, self.stalled = suspects, stalled

        shortest_limit = min(subscription.stalled_after for subscription in self._subscriptions)
        return min(shortest_limit / 4, _SECOND_LOOK if suspects else _LONGEST_INTERVAL)
