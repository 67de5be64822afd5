"""The ids of what a handler publishes, which are the same if the handler runs again.

After a failover or a restore, a database may have forgotten a commit whose messages have long been sent. The
handler then runs a second time, and subscribers must be able to turn those messages away by their ids.

An id that is wrongly the same loses a message, which is worse than a repeat. So it stands for all of these:
the subscription, the message being handled, the whole content of the new message, and how many equal
messages came before that one in the transaction.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator
from datetime import datetime

from dostavka.contracts.keys import new_id, uuid7
from dostavka.store.records import SEPARATOR, Delivery

_UUID7 = re.compile("([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}")


class FollowUpIds:
    """One transaction's. Thread-safe."""

    __slots__ = ("_counters",)

    def __init__(self) -> None:
        self._counters: dict[bytes, Iterator[int]] = {}

    def next(self, subscription: str, handled: Delivery, time: datetime | None, content: bytes) -> str:
        """`time` is the one that the handled message states."""
        # A sender may use an id such as "daily-report" again once its receipt has expired. Only the time
        # tells those two messages apart. A UUIDv7 has its own, which unlike the stated one outlasts a rerun.
        if found := _UUID7.fullmatch(handled.id):
            milliseconds = int(found[1] + found[2], 16)
        elif time is not None:
            milliseconds = int(time.timestamp() * 1000)
        else:
            return new_id()
        cause = SEPARATOR.join([subscription, handled.source, handled.id, str(milliseconds), ""])
        digest = hashlib.sha256(cause.encode() + content).digest()
        if earlier := next(self._counters.setdefault(digest, itertools.count())):
            digest = hashlib.sha256(b"%b%d" % (digest, earlier)).digest()
        # With a time in front, new ids stay close together in their subscribers' indexes.
        return uuid7(max(0, milliseconds), digest)
