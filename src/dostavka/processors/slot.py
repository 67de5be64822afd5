"""What one stage remembers of one key, and how that key's time moves.

A key's time is that of its newest event, plus the idle time since. No other key affects it, so results
do not depend on how keys are batched or interleaved.

After a change of key, values come from many keys, which relays and workers interleave as they please. In a
backlog that can be hours of event time. So a value's time moves its new key only once what it may have
overtaken has come too: after some idle time, or after many more messages.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from dostavka.contracts import Message
from dostavka.processors.codec import StateError
from dostavka.store.processors import NOTHING, SECOND, Stored
from dostavka.store.records import SEPARATOR

Emit = Callable[[Any, int | None], None]
"""Takes a result and its event time."""

REACH = 10_000
"""How many inbox numbers a message may be ahead of its turn: many times what a relay sends at once."""
_MARK_NUMBERS = 500
_TIDY = 60 * SECOND


class Effects(Protocol):
    """What a step can do besides emitting results."""

    def write(self, message: Message, command: bool, id: str | None) -> None: ...

    def late(self, record: Any, sink: Any) -> None: ...


@dataclass(slots=True)
class Slot:
    stored_key: str
    state: Any = None
    newest: int | None = None
    anchor: int = 0
    """The idle clock's reading when the newest event was handled."""
    timers: dict[str, int] = field(default_factory=dict)
    expires: int | None = None
    windows: list[list[Any]] = field(default_factory=list)
    """The start, end and value of each open window."""
    closed: int | None = None
    """The latest end of a closed window."""
    waiting: list[list[Any]] = field(default_factory=list)
    """Values from other keys that wait for their turn: time, original key, type and JSON."""
    marks: list[list[int]] = field(default_factory=list)
    """Times seen in values from other keys and not yet trusted: inbox number, idle clock and time."""

    @property
    def key(self) -> str:
        return self.stored_key.partition(SEPARATOR)[0]


class Keeper(ABC):
    """A step that remembers something for each key."""

    grace: int
    timed: bool
    """Whether the passing of time does anything."""
    fires: bool
    """Whether the passing of time can emit results."""
    sorts: bool
    """Whether the order of values matters to it, so that those from other keys are taken by their time."""

    @abstractmethod
    def accept(self, slot: Slot, value: Any, time: int | None, emit: Emit, effects: Effects) -> None: ...

    @abstractmethod
    def advance(self, slot: Slot, time: int, emit: Emit, effects: Effects) -> None:
        """Do, in order, all that is due at or before this event time."""

    @abstractmethod
    def next_due(self, slot: Slot) -> int | None: ...

    @abstractmethod
    def _restore(self, slot: Slot, state: str | None) -> None:
        """Turn the JSON in a slot that has just been read into typed values."""

    @abstractmethod
    def _store(self, slot: Slot) -> tuple[str | None, dict[str, Any]]:
        """The state, and the slot's other fields that are worth keeping."""

    def observe(self, slot: Slot, time: int, idle: int) -> None:
        if slot.newest is None or time >= slot.newest:
            slot.newest, slot.anchor = time, idle

    @property
    def _patience(self) -> int:
        return min(max(self.grace, 2 * SECOND), 10 * SECOND)

    def mark(self, slot: Slot, number: int, idle: int, time: int) -> None:
        """Note the time of a value from another key. Of marks that are close together, the last will do."""
        if slot.marks:
            last_number, last_idle, last_time = slot.marks[-1]
            if time < last_time:
                return
            if (last_number // _MARK_NUMBERS, last_idle // SECOND) == (
                number // _MARK_NUMBERS,
                idle // SECOND,
            ):
                slot.marks.pop()
        slot.marks.append([number, idle, time])

    def trust(self, slot: Slot, settled: int, idle: int | None = None) -> None:
        """Observe the marks whose wait is over, by the messages that have passed or by the idle clock."""
        while slot.marks:
            number, since, time = slot.marks[0]
            if number + REACH > settled and (idle is None or since + self._patience > idle):
                break
            self.observe(slot, time, since)
            del slot.marks[0]

    def load(self, key: str, stored: Stored) -> Slot:
        slot = Slot(key, **from_json(stored.pending)) if stored.pending else Slot(key)
        if stored is not NOTHING:
            self._restore(slot, stored.state)
        return slot

    def dump(self, slot: Slot) -> Stored:
        state, pending = self._store(slot)
        if slot.waiting:
            pending["waiting"] = slot.waiting
        if pending and slot.marks:
            pending["marks"] = slot.marks
        if pending and slot.newest is not None:
            pending |= {"newest": slot.newest, "anchor": slot.anchor}
        return Stored(state, to_json(pending).decode() if pending else None, self._wake_at(slot))

    def _wake_at(self, slot: Slot) -> int | None:
        """The first reading of the idle clock at which the key's time could reach what is pending."""
        due = self.next_due(slot)
        if slot.waiting:
            first = min(entry[0] for entry in slot.waiting) + 1
            due = first if due is None else min(due, first)
        if due is None:
            return None
        due += self.grace
        readings = [since + max(self._patience, min(due - time, _TIDY)) for _, since, time in slot.marks]
        if slot.newest is not None:
            readings.append(slot.anchor + max(0, due - slot.newest))
        return min(readings, default=None)


def other_step(found: str) -> StateError:
    return StateError(
        f"this key has {found} stored, which the processor no longer has a step for; restore the step,"
        " or give the changed processor a new name"
    )
