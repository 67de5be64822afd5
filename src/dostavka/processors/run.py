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
from dostavka.processors.key_state import Emit, KeyState, StatefulStep
from dostavka.processors.plan import Plan, through
from dostavka.processors.sinks import Sink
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
    """One pass over some messages. A subclass says where results go, and how a value reaches a new key."""

    def __init__(self, plan: Plan, sql: Sql, subscription: str, idle: int = 0) -> None:
        self.plan = plan
        self._sql = sql
        self._subscription = subscription
        self._idle = idle
        self.headers: dict[str, str] = {}
        """The propagated headers, which all of the run's messages share."""
        self._stored: list[dict[str, Stored]] = [{} for _ in plan.stages]
        self._key_states: list[dict[str, KeyState]] = [{} for _ in plan.stages]

    @abstractmethod
    def result(self, value: Any, sinks: list[Sink[Any]]) -> None:
        """Take a final result, with the sinks that want it."""

    @abstractmethod
    def forward(self, moved: Moved) -> None:
        """See that `arrive` is called with it, in the new key's turn."""

    @abstractmethod
    def sighted(self, step: StatefulStep, key_state: KeyState, time: int, /) -> None:
        """A value of this time has come from another key."""

    @abstractmethod
    def write(self, message: Message, command: bool, id: str | None) -> None:
        """Take a message that a user's function published or sent."""

    @abstractmethod
    def late(self, record: Any, sink: Any) -> None:
        """Take a late event, with its sink if there is one."""

    def load(self, stage: int, keys: Iterable[str]) -> None:
        """Read these keys' rows in one statement, ahead of their messages."""
        if self.plan.stages[stage].stateful is not None and (wanted := list(keys)):
            self._stored[stage] |= dict.fromkeys(wanted, NOTHING)
            self._stored[stage] |= processors.load(self._sql, self._subscription, stage, wanted)

    def save(self) -> None:
        """Write the keys that changed. All are encoded first, so one bad value writes none."""
        changes: list[dict[str, Stored]] = []
        for stage, key_states, before in zip(self.plan.stages, self._key_states, self._stored, strict=True):
            step = stage.stateful
            after = {key: step.dump(key_state) for key, key_state in key_states.items()} if step else {}
            changes.append({key: stored for key, stored in after.items() if stored != before[key]})
        for index, changed in enumerate(changes):
            if changed:
                processors.save(self._sql, self._subscription, index, changed)

    def feed(self, index: int, key: str | None, value: Any, time: int | None) -> None:
        """Run a value through the stage of this index."""
        stage = self.plan.stages[index]
        for one in through(stage.before, value):
            if stage.stateful is None:
                self._emit(index, key, one, time)
            elif key is None:
                raise Reject("this message has no key, which state and windows need; have its sender set one")
            else:
                step, key_state, emit = self.open(index, key)
                if index == 0 and step.timed and time is not None:
                    step.observe(key_state, time, self._idle)
                step.accept(key_state, one, time, emit, self)

    def arrive(self, moved: Moved) -> None:
        """Take a value under its new key. If time and order matter there, it waits for its turn."""
        index, key, origin, time, kind, text = moved
        if not self.plan.stages[index].timed or time is None:
            self._unpack(index, key, time, kind, text)
            return
        step, key_state, _ = self.open(index, key)
        self.sighted(step, key_state, time)
        if step.needs_order:
            key_state.waiting.append([time, origin, kind, text])
        else:
            self._unpack(index, key, time, kind, text)
        if key_state.newest is not None:
            self.reach(index, key, key_state.newest - step.grace)

    def wake(self, index: int, key: str, idle: int) -> None:
        """Let idle time pass. It goes by what is pending now, so a replaced or cancelled timer cannot fire."""
        step, key_state, _ = self.open(index, key)
        step.trust(key_state, 0, idle)
        if key_state.newest is not None and idle >= key_state.anchor:
            self.reach(index, key, key_state.newest + idle - key_state.anchor - step.grace)

    def reach(self, index: int, key: str, time: int) -> None:
        """No event before this time is expected any more."""
        step, key_state, emit = self.open(index, key)
        if ripe := [entry for entry in key_state.waiting if entry[0] < time]:
            key_state.waiting = [entry for entry in key_state.waiting if entry[0] >= time]
            # By time, then by original key: an order that no interleaving of keys can change.
            for at, _, kind, text in sorted(ripe, key=lambda entry: entry[:2]):
                self._unpack(index, key, at, kind, text)
        step.advance(key_state, time, emit, self)

    def _unpack(self, index: int, key: str, time: int | None, kind: str, text: str) -> None:
        codec = self.plan.stages[index].codec
        assert codec is not None
        self.feed(index, key, codec.unpack(kind, text), time)

    def open(self, index: int, key: str) -> tuple[StatefulStep, KeyState, Emit]:
        """A stage's stateful step, this key's state in it, and the function that takes its results."""
        step = self.plan.stages[index].stateful
        assert step is not None
        if (key_state := self._key_states[index].get(key)) is None:
            if key not in self._stored[index]:
                self.load(index, [key])
            key_state = self._key_states[index][key] = step.load(key, self._stored[index][key])
            key_state.headers |= self.headers
        return step, key_state, partial(self._emit, index, key)

    def _emit(self, index: int, origin: str | None, value: Any, time: int | None) -> None:
        """Run a result through the rest of its stage, and on to the next key or to the sinks."""
        stages, sinks = self.plan.stages, self.plan.sinks
        for one in through(stages[index].after, value):
            if index + 1 < len(stages):
                stage = stages[index + 1]
                assert stage.key is not None and stage.codec is not None
                if (key := stage.key(one)) is None or key == "":
                    raise Reject("key_by's function returned no key; filter such values out first")
                self.forward(Moved(index + 1, stored_key(key), origin or "", time, *stage.codec.pack(one)))
            elif (takers := [sink for sink in sinks if isinstance(one, sink.of)]) or not sinks:
                self.result(one, takers)
            else:
                raise ConfigurationError(
                    f"no sink of {self.plan.name} takes a {type(one).__name__}; add one, or filter it out"
                )
