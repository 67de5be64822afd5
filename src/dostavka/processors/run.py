"""Runs a processor's steps over some messages, for a subscription's batch and for a file's line alike.

Each key is read once and written once. Nothing is written before `save`, so a run that fails leaves
no trace.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from dostavka.contracts import Message, stored_key
from dostavka.errors import ConfigurationError, Reject
from dostavka.processors.plan import Plan, through
from dostavka.processors.sinks import Sink
from dostavka.processors.slot import Emit, Keeper, Slot
from dostavka.store import processors
from dostavka.store.processors import NOTHING, Stored
from dostavka.store.sql import Sql


class Moved(NamedTuple):
    """A value on its way from the key `origin` to its key in a later stage."""

    stage: int
    key: str
    origin: str
    time: int | None
    kind: str
    value: str


class Run(ABC):
    def __init__(self, plan: Plan, sql: Sql, subscription: str, idle: int = 0) -> None:
        self.plan = plan
        self._sql = sql
        self._subscription = subscription
        self._idle = idle
        self._stored: list[dict[str, Stored]] = [{} for _ in plan.stages]
        self._slots: list[dict[str, Slot]] = [{} for _ in plan.stages]

    @abstractmethod
    def result(self, value: Any, sinks: list[Sink[Any]]) -> None: ...

    @abstractmethod
    def forward(self, moved: Moved) -> None:
        """See that `arrive` is called with it, in the new key's turn."""

    @abstractmethod
    def sighted(self, keeper: Keeper, slot: Slot, time: int) -> None:
        """A value of this time has come from another key."""

    @abstractmethod
    def write(self, message: Message, command: bool, id: str | None) -> None: ...

    @abstractmethod
    def late(self, record: Any, sink: Any) -> None: ...

    def load(self, stage: int, keys: Iterable[str]) -> None:
        if self.plan.stages[stage].keeper is not None and (wanted := list(keys)):
            self._stored[stage] |= dict.fromkeys(wanted, NOTHING)
            self._stored[stage] |= processors.load(self._sql, self._subscription, stage, wanted)

    def save(self) -> None:
        changes: list[dict[str, Stored]] = []
        for stage, slots, before in zip(self.plan.stages, self._slots, self._stored, strict=True):
            after = {key: stage.keeper.dump(slot) for key, slot in slots.items()} if stage.keeper else {}
            changes.append({key: stored for key, stored in after.items() if stored != before[key]})
        for index, changed in enumerate(changes):
            if changed:
                processors.save(self._sql, self._subscription, index, changed)

    def feed(self, index: int, key: str | None, value: Any, time: int | None) -> None:
        stage = self.plan.stages[index]
        for one in through(stage.before, value):
            if stage.keeper is None:
                self._emit(index, key, one, time)
            elif key is None:
                raise Reject("this message has no key, which state and windows need; have its sender set one")
            else:
                keeper, slot, emit = self.open(index, key)
                if index == 0 and keeper.timed and time is not None:
                    keeper.observe(slot, time, self._idle)
                keeper.accept(slot, one, time, emit, self)

    def arrive(self, moved: Moved) -> None:
        index, key, origin, time, kind, text = moved
        if not self.plan.stages[index].timed or time is None:
            self._unpack(index, key, time, kind, text)
            return
        keeper, slot, _ = self.open(index, key)
        self.sighted(keeper, slot, time)
        if keeper.sorts:
            slot.waiting.append([time, origin, kind, text])
        else:
            self._unpack(index, key, time, kind, text)
        if slot.newest is not None:
            self.reach(index, key, slot.newest - keeper.grace)

    def wake(self, index: int, key: str, idle: int) -> None:
        """Let idle time pass. It goes by what is pending now, so a replaced or cancelled timer cannot fire."""
        keeper, slot, _ = self.open(index, key)
        keeper.trust(slot, 0, idle)
        if slot.newest is not None and idle >= slot.anchor:
            self.reach(index, key, slot.newest + idle - slot.anchor - keeper.grace)

    def reach(self, index: int, key: str, time: int) -> None:
        """No event before this time is expected any more."""
        keeper, slot, emit = self.open(index, key)
        if ripe := [entry for entry in slot.waiting if entry[0] < time]:
            slot.waiting = [entry for entry in slot.waiting if entry[0] >= time]
            # By time, then by original key: an order that no interleaving of keys can change.
            for at, _, kind, text in sorted(ripe, key=lambda entry: entry[:2]):
                self._unpack(index, key, at, kind, text)
        keeper.advance(slot, time, emit, self)

    def _unpack(self, index: int, key: str, time: int | None, kind: str, text: str) -> None:
        carrier = self.plan.stages[index].carrier
        assert carrier is not None
        self.feed(index, key, carrier.unpack(kind, text), time)

    def open(self, index: int, key: str) -> tuple[Keeper, Slot, Emit]:
        keeper = self.plan.stages[index].keeper
        assert keeper is not None
        if (slot := self._slots[index].get(key)) is None:
            if key not in self._stored[index]:
                self.load(index, [key])
            slot = self._slots[index][key] = keeper.load(key, self._stored[index][key])
        return keeper, slot, partial(self._emit, index, key)

    def _emit(self, index: int, origin: str | None, value: Any, time: int | None) -> None:
        stages, sinks = self.plan.stages, self.plan.sinks
        for one in through(stages[index].after, value):
            if index + 1 < len(stages):
                stage = stages[index + 1]
                assert stage.key is not None and stage.carrier is not None
                if (key := stage.key(one)) is None or key == "":
                    raise Reject("key_by's function returned no key; filter such values out first")
                self.forward(Moved(index + 1, stored_key(key), origin or "", time, *stage.carrier.pack(one)))
            elif (takers := [sink for sink in sinks if isinstance(one, sink.of)]) or not sinks:
                self.result(one, takers)
            else:
                raise ConfigurationError(
                    f"no sink of {self.plan.name} takes a {type(one).__name__}; add one, or filter it out"
                )
