"""One round of the relay: what it sends together, and what becomes of it."""

from dataclasses import dataclass, field

from dostavka.store.records import Outgoing
from dostavka.transports.port import Outcome


@dataclass
class Round:
    has_more: bool
    """Whether the next round should follow at once."""
    confirmed: list[Outgoing] = field(default_factory=list)
    unrouted: list[Outgoing] = field(default_factory=list)
    failed: list[tuple[Outgoing, Outcome]] = field(default_factory=list)
    malformed: list[Outgoing] = field(default_factory=list)
    """Failed messages whose id, type or key has been made fit to store."""
    crowding: list[Outgoing] = field(default_factory=list)
    """The next message of each key whose backlog keeps other keys waiting."""


def waves(messages: list[Outgoing]) -> list[list[Outgoing]]:
    """Each key's first message, then each key's second, and so on. Those without a key all go first."""
    found: list[list[Outgoing]] = [[]]
    counts: dict[str, int] = {}
    for message in messages:
        place = 0
        if message.key is not None:
            place = counts.get(message.key, 0)
            counts[message.key] = place + 1
        if place == len(found):
            found.append([])
        found[place].append(message)
    return found
