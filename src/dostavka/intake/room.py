"""How many more messages an inbox takes before intake leaves the rest at the broker."""

from dostavka.store import crowding, fills, inbox
from dostavka.store.sql import Sql

_FEW_KEYS = 3
_CROWDED = 0.75
"""An inbox is crowded if a few keys have this share of its newest messages."""
_STRETCH = 5
"""A crowded inbox takes this many times its `backlog`."""
_SMALLEST_STRETCHED = 100


def room(sql: Sql, subscription: str, backlog: int) -> int:
    free = backlog - inbox.runnable(sql, subscription, backlog)
    # Counting reads the whole backlog, which is not worth it for a few free places.
    if free > backlog // 10:
        return free
    if fills.awaits_resend(sql, subscription):
        return backlog  # it makes no room by itself, and its history is further back in the queue
    # A key's messages run one at a time. If a few keys fill the inbox, most workers are idle, while
    # other keys' messages wait behind those at the broker. So intake goes on, to reach them.
    if backlog < _SMALLEST_STRETCHED:
        return 0  # too few to tell a busy key from chance
    if crowding.of_busiest_keys(sql, subscription, _FEW_KEYS, backlog) < _CROWDED * backlog:
        return 0
    free = _STRETCH * backlog - inbox.runnable(sql, subscription, _STRETCH * backlog)
    return min(free, backlog // 4) if free > backlog // 10 else 0
