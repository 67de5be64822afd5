"""What one stage remembers of one key, and how that key's time moves.

A key's time is that of its newest event, plus the idle time since. No other key affects it, so results
do not depend on how keys are batched or interleaved.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from dostavka.contracts import Message
from dostavka.processors.codec import StateError
from dostavka.store.processors import NOTHING, Stored
from dostavka.store.records import SEPARATOR

Emit = Callable[[Any, int | None], None]
"""Takes a result and its event time."""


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
    """Values from other keys that wait to be put in order: inbox number, time, type and JSON."""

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

    def wake(self, slot: Slot, idle: int, emit: Emit, effects: Effects) -> None:
        """Let idle time pass. It goes by what is pending now, so a replaced or cancelled timer cannot fire."""
        if slot.newest is not None and idle >= slot.anchor and not slot.waiting:
            self.advance(slot, slot.newest + idle - slot.anchor - self.grace, emit, effects)

    def load(self, key: str, stored: Stored) -> Slot:
        slot = Slot(key, **from_json(stored.pending)) if stored.pending else Slot(key)
        if stored is not NOTHING:
            self._restore(slot, stored.state)
        return slot

    def dump(self, slot: Slot) -> Stored:
        state, pending = self._store(slot)
        due = self.next_due(slot)
        if pending and slot.newest is not None:
            pending |= {"newest": slot.newest, "anchor": slot.anchor}
        if slot.waiting:
            text = to_json(pending | {"waiting": slot.waiting}).decode()
            numbers = [entry[0] for entry in slot.waiting]
            return Stored(state, text, None, min(numbers), max(numbers))
        if due is not None and slot.newest is not None:
            due = slot.anchor + max(0, due + self.grace - slot.newest)
        return Stored(state, to_json(pending).decode() if pending else None, due)


def other_step(found: str) -> StateError:
    return StateError(
        f"this key has {found} stored, which the processor no longer has a step for; restore the step,"
        " or give the changed processor a new name"
    )
