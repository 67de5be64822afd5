"""Keyed state with timers."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from dostavka.contracts import Command, Event
from dostavka.errors import ConfigurationError
from dostavka.processors.codec import Codec
from dostavka.processors.slot import Effects, Emit, Keeper, Slot, other_step
from dostavka.processors.times import Duration, instant, moment, span

S = TypeVar("S")


class Keyed(Generic[S]):
    """One key, while one of its events or timers is handled. All that it does commits with the receipt."""

    __slots__ = ("_effects", "_firing", "_has_timers", "_slot", "_time")

    def __init__(
        self, slot: Slot, time: int | None, effects: Effects, has_timers: bool, firing: bool
    ) -> None:
        self._slot = slot
        self._time = time
        self._effects = effects
        self._has_timers = has_timers
        self._firing = firing

    @property
    def key(self) -> str:
        return self._slot.key

    @property
    def state(self) -> S | None:
        """Change it in place or assign to it. None means that the key has no state."""
        state: S | None = self._slot.state
        return state

    @state.setter
    def state(self, value: S | None) -> None:
        self._slot.state = value

    @property
    def time(self) -> datetime:
        """When the event happened, or when the timer was due."""
        if self._time is None:
            raise ConfigurationError("this message states no time; give source() a time= function")
        return moment(self._time)

    def set_timer(self, name: str, *, after: Duration | None = None, at: datetime | None = None) -> None:
        """Set the key's timer of that name, or replace it. `after` counts from `time`."""
        if not self._has_timers or self._time is None:
            raise ConfigurationError("nothing would handle this timer; give stateful() an on_timer= function")
        if not isinstance(name, str):
            raise ConfigurationError(f"a timer's name must be text, not {type(name).__name__}")
        if after is not None and at is None:
            due = self._time + span("after=", after)
        elif at is not None and after is None:
            due = instant("at=", at)
        else:
            raise ConfigurationError("give set_timer either after= or at=")
        if self._firing and due <= self._time:
            raise ConfigurationError("a timer that sets a timer must set it later, or they would never end")
        moment(due)  # one past the year 9999 fails now, and not when it is due
        self._slot.timers[name] = due

    def cancel_timer(self, name: str) -> bool:
        """False if it has fired, or was never set."""
        return self._slot.timers.pop(name, None) is not None

    def publish(self, event: Event, *, id: str | None = None) -> None:
        self._effects.write(event, False, id)

    def send(self, command: Command, *, id: str | None = None) -> None:
        self._effects.write(command, True, id)


Handle = Callable[[Any, Keyed[Any]], Iterable[Any] | None]


class Stateful(Keeper):
    sorts = True

    def __init__(
        self, codec: Codec[Any], on_event: Handle, on_timer: Handle | None, expire: int | None, grace: int
    ) -> None:
        self.codec = codec
        self.grace = grace
        self.fires = on_timer is not None
        self.timed = self.fires or expire is not None
        self._on_event = on_event
        self._on_timer = on_timer
        self._expire = expire

    def accept(self, slot: Slot, value: Any, time: int | None, emit: Emit, effects: Effects) -> None:
        if self.timed and time is not None:
            # With no grace: idle time might have fired these already, and both ways must give one order.
            self.advance(slot, time, emit, effects)
        self._call(self._on_event, value, Keyed(slot, time, effects, self.fires, False), emit)

    def advance(self, slot: Slot, time: int, emit: Emit, effects: Effects) -> None:
        while (due := self.next_due(slot)) is not None and due <= time:
            name = min((name for name, at in slot.timers.items() if at == due), default=None)
            if name is None or self._on_timer is None:
                slot.state = slot.expires = None
            else:
                del slot.timers[name]
                self._call(self._on_timer, name, Keyed(slot, due, effects, True, True), emit)

    def _call(self, function: Handle, argument: Any, keyed: Keyed[Any], emit: Emit) -> None:
        slot, time = keyed._slot, keyed._time
        if (results := function(argument, keyed)) is not None:
            for result in several(function, results):
                emit(result, time)
        if slot.state is None or self._expire is None or time is None:
            slot.expires = None
        elif slot.expires is None or not keyed._firing:
            slot.expires = max(time + self._expire, slot.expires or time)

    def next_due(self, slot: Slot) -> int | None:
        if slot.expires is None:
            return min(slot.timers.values(), default=None)
        return min([slot.expires, *slot.timers.values()])

    def _restore(self, slot: Slot, state: str | None) -> None:
        if slot.windows or (slot.timers and not self.fires):
            raise other_step("windows" if slot.windows else "timers")
        if self._expire is None:
            slot.expires = None
        slot.state = None if state is None else self.codec.load(state)

    def _store(self, slot: Slot) -> tuple[str | None, dict[str, Any]]:
        pending: dict[str, Any] = {"timers": slot.timers} if slot.timers else {}
        if slot.expires is not None:
            pending["expires"] = slot.expires
        return None if slot.state is None else self.codec.dump(slot.state), pending


def several(function: object, results: Iterable[Any]) -> Iterable[Any]:
    """Models, mappings and text can be iterated, and that would take one result apart."""
    if type(results) is not list and (
        isinstance(results, BaseModel | Mapping | str | bytes) or not isinstance(results, Iterable)
    ):
        raise ConfigurationError(
            f"{getattr(function, '__name__', function)} returned one {type(results).__name__};"
            " yield its results, or return a list of them"
        )
    return results
