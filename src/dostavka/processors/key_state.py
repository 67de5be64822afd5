"""What one stage remembers of one key, and how that key's time moves.

Two clocks matter here. Event time is what the messages state. The idle clock (see `clock`) counts the time
in which the processor had nothing waiting. A key's time is that of its newest event, plus the idle time
since. No other key affects it, so results do not depend on how keys are batched or interleaved.

After `key_by`, one key's values come from many original keys, which relays and workers interleave as they
please. In a backlog, a value can overtake others that are hours older. If its time counted at once, those
would all be late. So its time is only marked, and is trusted once the others must have come too: after
some idle time, or after many more messages.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from dostavka.processors.codec import StateError
from dostavka.processors.triggers import Effects
from dostavka.store.processors import NOTHING, SECOND, Stored
from dostavka.store.records import split_key

Emit = Callable[[Any, int | None], None]
"""Takes a result and its event time."""

REACH = 10_000
"""How many inbox numbers a message may be ahead of its turn: many times what a relay sends at once."""
_MARK_NUMBERS = 500
"""A key keeps one mark for this many inbox numbers, so that a busy key's marks stay few."""
_LONGEST_SLEEP = 60 * SECOND
"""A key with marks is woken after this much idle time, to trust them and so shrink its row."""


@dataclass(slots=True)
class KeyState:
    """All that a stage remembers of one key. Times are microseconds since 1970.

    The fields after `state` are stored as JSON under these names, so renaming one needs a migration.
    """

    stored_key: str
    """The key with its key space, as the inbox holds it."""
    stage: int
    state: Any = None
    """The user's own value."""
    newest: int | None = None
    """The time of the key's newest event."""
    anchor: int = 0
    """The idle clock's reading when the newest event was handled."""
    timers: dict[str, int] = field(default_factory=dict)
    """When each timer is due, by its name."""
    triggers: dict[str, Sequence[Any]] = field(default_factory=dict)
    """The `Trigger` of each timer, by its name."""
    expires: int | None = None
    """When `state` is deleted."""
    windows: list[list[Any]] = field(default_factory=list)
    """The start, end and value of each open window."""
    closed: int | None = None
    """The latest end of a closed window."""
    waiting: list[list[Any]] = field(default_factory=list)
    """Values from other keys that wait for their turn: time, original key, type, JSON and `Trigger`."""
    marks: list[list[int]] = field(default_factory=list)
    """Times seen in values from other keys and not yet trusted: inbox number, idle clock and time."""
    headers: dict[str, str] = field(default_factory=dict)
    """The propagated headers of its latest messages, under which its timers fire and its windows close."""

    @property
    def key(self) -> str:
        """The key as the user wrote it, without its key space."""
        return split_key(self.stored_key)[0]


class StatefulStep(ABC):
    """A step that remembers something for each key: `Stateful` or `Windowing`."""

    grace: int
    """How long it waits for events that may be on their way."""
    timed: bool
    """Whether the passing of time does anything."""
    emits_on_time: bool
    """Whether the passing of time can emit results."""
    needs_order: bool
    """Whether the order of values matters to it, so that those from other keys are taken by their time."""

    @abstractmethod
    def accept(self, key_state: KeyState, value: Any, time: int | None, emit: Emit, effects: Effects) -> None:
        """Take one value of the key, with its event time."""

    @abstractmethod
    def advance(self, key_state: KeyState, time: int, emit: Emit, effects: Effects) -> None:
        """Do, in order, all that is due at or before this event time."""

    @abstractmethod
    def next_due(self, key_state: KeyState) -> int | None:
        """The event time at which `advance` next has something to do."""

    @abstractmethod
    def _restore(self, key_state: KeyState, state: str | None) -> None:
        """Turn the JSON in a key's state that has just been read into typed values."""

    @abstractmethod
    def _store(self, key_state: KeyState) -> tuple[str | None, dict[str, Any]]:
        """The user's value as JSON, and the other fields that are worth keeping."""

    def observe(self, key_state: KeyState, time: int, idle: int) -> None:
        """Move the key's time up to an event's. An older event leaves it where it is."""
        if key_state.newest is None or time >= key_state.newest:
            key_state.newest, key_state.anchor = time, idle

    @property
    def _trust_after(self) -> int:
        """The idle time after which nothing that a value overtook can still be on its way."""
        return min(max(self.grace, 2 * SECOND), 10 * SECOND)

    def mark(self, key_state: KeyState, number: int, idle: int, time: int) -> None:
        """Note the time of a value from another key. Of marks that are close together, the last will do."""
        if key_state.marks:
            last_number, last_idle, last_time = key_state.marks[-1]
            if time < last_time:
                return
            close_in_inbox = last_number // _MARK_NUMBERS == number // _MARK_NUMBERS
            same_second = last_idle // SECOND == idle // SECOND
            if close_in_inbox and same_second:
                key_state.marks.pop()
        key_state.marks.append([number, idle, time])

    def trust(self, key_state: KeyState, settled: int, idle: int | None = None) -> None:
        """Observe the marks whose wait is over, by the messages that have passed or by the idle clock."""
        while key_state.marks:
            number, since, time = key_state.marks[0]
            enough_messages = number + REACH <= settled
            enough_idle_time = idle is not None and since + self._trust_after <= idle
            if not (enough_messages or enough_idle_time):
                break
            self.observe(key_state, time, since)
            del key_state.marks[0]

    def load(self, key: str, stage: int, stored: Stored) -> KeyState:
        """A key's state from its row, which is `NOTHING` for a new key."""
        if stored is NOTHING:
            return KeyState(key, stage)
        pending = from_json(stored.pending, cache_strings="keys") if stored.pending else {}
        key_state = KeyState(key, stage, **pending)
        self._restore(key_state, stored.state)
        return key_state

    def dump(self, key_state: KeyState) -> Stored:
        """A key's row. Its times are kept only while something is pending that needs them."""
        state, pending = self._store(key_state)
        if key_state.waiting:
            pending["waiting"] = key_state.waiting
        if not pending:
            return NOTHING if state is None else Stored(state)
        if key_state.marks:
            pending["marks"] = key_state.marks
        if key_state.headers:
            pending["headers"] = key_state.headers
        if key_state.newest is not None:
            pending["newest"] = key_state.newest
            pending["anchor"] = key_state.anchor
        return Stored(state, to_json(pending).decode(), self._wake_at(key_state))

    def _wake_at(self, key_state: KeyState) -> int | None:
        """The first reading of the idle clock at which the key's time could reach what is pending."""
        due = self.next_due(key_state)
        if key_state.waiting:
            first = min(time for time, *_ in key_state.waiting) + 1
            due = first if due is None else min(due, first)
        if due is None:
            return None
        due += self.grace
        # The key's time can get there from any of its marks, once that is trusted, or from its newest event.
        readings = []
        for _, since, time in key_state.marks:
            readings.append(since + max(self._trust_after, min(due - time, _LONGEST_SLEEP)))
        if key_state.newest is not None:
            readings.append(key_state.anchor + max(0, due - key_state.newest))
        return min(readings) if readings else None


def stored_headers(stored: Stored) -> dict[str, str]:
    """`KeyState.headers`, without the rest of the key's state."""
    headers: dict[str, str] = from_json(stored.pending or "{}").get("headers", {})
    return headers


def steps_changed_error(found: str) -> StateError:
    """The error for a processor whose steps were changed under its stored state."""
    return StateError(
        f"this key has {found} stored, which the processor no longer has a step for; restore the step,"
        " or give the changed processor a new name"
    )
