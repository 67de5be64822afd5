"""How long intake lets deliveries gather before it stores the next batch.

A batch costs a transaction here and a read in the dispatcher, however small it is. So the first message
after a pause is stored at once, and those of a fast trickle are stored together.
"""

import time
from collections.abc import Sequence

from dostavka.transports.port import Incoming

_WORTH_STORING = 200
_SHORTEST = 0.004
_LONGEST = 0.04
_SHARE_OF_AGE = 0.05
"""Messages that are late already, such as one key's backlog, can wait a little longer than fresh ones."""


def time_to_gather(batch: Sequence[Incoming], prefetch: int) -> float:
    """The seconds from the start of this batch to the start of the next."""
    if len(batch) >= min(_WORTH_STORING, prefetch):
        return 0.0
    second = batch[-1].properties.get("timestamp")
    # With a small prefetch the broker would stop sending long before the wait is over.
    if second is None or prefetch < _WORTH_STORING:
        return _SHORTEST
    age: float = time.time() - (second + 1)  # at least, since AMQP counts in whole seconds
    return min(max(_SHARE_OF_AGE * age, _SHORTEST), _LONGEST)
