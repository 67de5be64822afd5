"""A subscription's rare duties, which look at every dead letter and every hold.

There may be a million of each. So a sweep takes one small page at a time, and rests in between for many
times as long. The dispatcher's thread runs it, and no message waits for more than one page.
"""

import time

from dostavka.declarations.subscription import Subscription
from dostavka.handling.recovery import RefusedMessages
from dostavka.handling.retired import RetiredTypes
from dostavka.store import holds, inbox
from dostavka.store.sql import Sql

LETTERS_AT_ONCE = 2000
_DECODED_AT_ONCE = 20
_REST_AFTER_LETTERS = 20
# A hold is normally lifted by whoever settles its message. The sweep is for one who died in between.
_REST_AFTER_HOLDS = 100
_LONGEST_REST = 0.5


class Sweeps:
    def __init__(self, subscription: Subscription, retired: RetiredTypes, every: float) -> None:
        """`every` is the seconds from the end of one sweep to the start of the next."""
        self._name = subscription.queue_name
        self._retired = retired
        self._every = every
        self._refused = RefusedMessages(subscription)
        self._holds = holds.Sweep(holds.inbox_table(self._name))
        self._after: int | None = None
        """The number of the last dead letter that this sweep has seen."""
        self._must_repeat = False
        self._letters_at = self._holds_at = 0.0

    @property
    def due_at(self) -> float:
        return min(self._letters_at, self._holds_at)

    def hurry(self) -> None:
        """Sweep now, or again as soon as the sweep that is under way has ended."""
        self._must_repeat = self._after is not None
        self._letters_at = self._holds_at = 0.0

    def step(self, sql: Sql, partitions: list[int]) -> list[int]:
        """Return the partitions of other processes that have dead letters which this one can read."""
        elsewhere = []
        if time.monotonic() >= self._letters_at:
            elsewhere = self._sweep_letters(sql, partitions)
        if (started := time.monotonic()) >= self._holds_at:
            rest = 1 if self._holds.step(sql) else _REST_AFTER_HOLDS
            self._holds_at = _after_rest(started, rest) if self._holds.is_under_way else started + self._every
        return elsewhere

    def _sweep_letters(self, sql: Sql, partitions: list[int]) -> list[int]:
        started = time.monotonic()
        if self._after is None:
            self._retired.refresh(sql)
            self._refused.begin_sweep()
        letters, last = inbox.refused(sql, self._name, self._after or -1, LETTERS_AT_ONCE)

        # Each letter that is new to this process must be read and decoded, which takes far longer than listing it.
        new = [letter for letter in letters if self._refused.is_new(letter)]
        if len(new) > _DECODED_AT_ONCE:
            last = new[_DECODED_AT_ONCE - 1].seq
            letters = [letter for letter in letters if letter.seq <= last]
        self._retired.release_keys(sql, letters)
        elsewhere = self._refused.release_readable(sql, letters, partitions)

        self._after = last
        if last is not None:
            self._letters_at = _after_rest(started, 1 if new else _REST_AFTER_LETTERS)
        else:
            self._letters_at = started if self._must_repeat else started + self._every
            self._must_repeat = False
        return elsewhere


def _after_rest(started: float, times: int) -> float:
    now = time.monotonic()
    return now + min(times * (now - started), _LONGEST_REST)
