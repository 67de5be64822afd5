"""Runs a processor's steps over some messages, for a subscription's batch and for a file's line alike.

A key is read when it is first needed, and stays open until `close_keys` gives its new row. Nothing is written
before that, so a run that fails leaves no trace.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from dostavka.contracts import Decoded, Message, stored_key
from dostavka.errors import Reject
from dostavka.processors.key_state import Emit, KeyState, StatefulStep, steps_changed_error
from dostavka.processors.plan import Plan, through
from dostavka.processors.sinks import Sink
from dostavka.processors.triggers import Calls, Trigger, idempotency_key
from dostavka.store.processors import Stored
from dostavka.transports.answers import ReturnKey


class Forwarded(NamedTuple):
    """A value on its way from the key `origin` to its key in a later stage."""

    stage: int
    key: str
    origin: str
    time: int | None
    kind: str
    value: str
    command_id: str | None


OpenKey = tuple[StatefulStep, KeyState, Emit]
"""A stage's stateful step, one key's state in it, and the function that takes the key's results."""


class Run(ABC):
    """One pass over some messages. A subclass says where results go, and how a value reaches a new key."""

    def __init__(self, plan: Plan, idle: int = 0) -> None:
        self.plan = plan
        self._idle = idle
        self.calls = Calls()
        self._return_to: ReturnKey | None = None
        """While an answer is on its way to the first `key_by`, the key that it gets there."""
        self.shared_headers: dict[str, str] = {}
        """The propagated headers, which all of the run's messages share."""
        self._stored: dict[tuple[int, str], Stored] = {}
        """The rows as they were read, by stage and key."""
        self._open_keys: dict[tuple[int, str], OpenKey] = {}

    @property
    @abstractmethod
    def name(self) -> str:
        """As in `Effects`, like `session`, `headers`, `write` and `late`."""

    @property
    @abstractmethod
    def session(self) -> Any: ...

    @property
    @abstractmethod
    def headers(self) -> Mapping[str, str]: ...

    @abstractmethod
    def write(
        self,
        message: Message,
        command: bool,
        id: str | None,
        headers: Mapping[str, str] | None,
        sender: tuple[int, str],
    ) -> str: ...

    @abstractmethod
    def late(self, record: Any, sink: Any) -> None: ...

    @property
    @abstractmethod
    def command_id(self) -> str | None:
        """The id of the command that the message at hand answers."""

    @abstractmethod
    def message_trigger(self) -> Trigger:
        """That of the first call for the message at hand."""

    @abstractmethod
    def result(self, value: Any, sinks: list[Sink[Any]], sender: tuple[int, str] | None = None) -> None:
        """Take a final result, with the sinks that want it, and the stage and key of the step that gave it."""

    @abstractmethod
    def forward(self, forwarded: Forwarded) -> None:
        """See that `arrive` is called with it, in the new key's turn."""

    @abstractmethod
    def note_forwarded_time(self, step: StatefulStep, key_state: KeyState, time: int, /) -> None:
        """A value of this time has come from another key."""

    @abstractmethod
    def load_row(self, stage: int, key: str) -> Stored:
        """What is stored for a key, which is `NOTHING` for a new one."""

    def trigger(self, call: int) -> Trigger:
        """That of the call with this number. Most steps never ask, so it is not made before."""
        first = self.calls.resumed or self.message_trigger()
        return first._replace(idempotency_key=idempotency_key(first.idempotency_key, call)) if call else first

    def close_keys(self) -> list[tuple[int, str, Stored]]:
        """The stage, key and new row of each key that has changed, in that order. `NOTHING` deletes a row."""
        changes = []
        for place, (step, key_state, _) in self._open_keys.items():
            if (stored := step.dump(key_state)) != self._stored[place]:
                changes.append((*place, stored))
        changes.sort()
        self.forget_keys()
        return changes

    def forget_keys(self) -> None:
        """Drop the open keys, with whatever has changed in them."""
        self._open_keys.clear()
        self._stored.clear()

    def take(self, key: str | None, decoded: Decoded, return_key: ReturnKey | None = None) -> int | None:
        """Run one of the source's messages, and return its event time.

        `return_key` is there if it answers one of this processor's own commands.
        """
        stages = self.plan.stages
        if return_key is None and key is None and decoded.reply_to and stages[0].stateful is not None:
            return None  # an answer to someone else's command, which belongs to none of our keys
        time = self.plan.time_of(decoded, is_own_answer=return_key is not None)
        if return_key is None or return_key.stage == 0:
            # An answer to the first stage has been filed in the inbox under the key that asked.
            self.feed(0, key, decoded.message, time)
        elif return_key.stage >= len(stages):
            raise steps_changed_error("a command from after a change of key")
        elif return_key.stage == 1 and stages[0].stateful is None:
            self._return_to = return_key
            self.feed(0, key, decoded.message, time)
            self._return_to = None
        elif key is None:
            # The steps in between have no key to take it under.
            self._move(return_key.stage, return_key.key, None, decoded.message, time)
        else:
            self.feed(0, key, decoded.message, time)
        return time

    def feed(self, index: int, key: str | None, value: Any, time: int | None) -> None:
        """Run a value through the stage of this index."""
        stage = self.plan.stages[index]
        for one in through(stage.before, value):
            if stage.stateful is None:
                self._emit(index, key, one, time)
            elif key is None:
                raise Reject("this message has no key, which state and windows need; have its sender set one")
            else:
                step, key_state, emit = self.open_key(index, key)
                if index == 0 and step.timed and time is not None:
                    step.observe(key_state, time, self._idle)
                step.accept(key_state, one, time, emit, self)

    def arrive(self, forwarded: Forwarded) -> None:
        """Take a value under its new key. If time and order matter there, it waits for its turn."""
        index, key, origin, time, kind, text, _ = forwarded
        if not self.plan.stages[index].timed or time is None:
            self._unpack(index, key, time, kind, text)
            return
        step, key_state, _ = self.open_key(index, key)
        self.note_forwarded_time(step, key_state, time)
        if step.needs_order:
            key_state.waiting.append([time, origin, kind, text, tuple(self.trigger(self.calls.next()))])
        else:
            self._unpack(index, key, time, kind, text)
        if key_state.newest is not None:
            self.advance_to(index, key, key_state.newest - step.grace)

    def wake(self, index: int, key: str, idle: int) -> None:
        """Let idle time pass. It goes by what is pending now, so a replaced or cancelled timer cannot fire."""
        step, key_state, _ = self.open_key(index, key)
        step.trust(key_state, 0, idle)
        if key_state.newest is not None and idle >= key_state.anchor:
            self.advance_to(index, key, key_state.newest + idle - key_state.anchor - step.grace)

    def advance_to(self, index: int, key: str, time: int) -> None:
        """No event before this time is expected any more."""
        step, key_state, emit = self.open_key(index, key)
        if key_state.waiting and (due_values := [entry for entry in key_state.waiting if entry[0] < time]):
            key_state.waiting = [entry for entry in key_state.waiting if entry[0] >= time]
            # By time, then by original key: an order that no interleaving of keys can change.
            for at, _, kind, text, *trigger in sorted(due_values, key=lambda entry: entry[:2]):
                # Release 0.1 stored no trigger.
                with self.calls.resuming(Trigger(*trigger[0]) if trigger else None):
                    self._unpack(index, key, at, kind, text)
        step.advance(key_state, time, emit, self)

    def _unpack(self, index: int, key: str, time: int | None, kind: str, text: str) -> None:
        codec = self.plan.stages[index].codec
        assert codec is not None
        self.feed(index, key, codec.unpack(kind, text), time)

    def open_key(self, index: int, key: str) -> OpenKey:
        """A key of the stage of this index. Its row is read the first time."""
        place = index, key
        if (opened := self._open_keys.get(place)) is None:
            step = self.plan.stages[index].stateful
            assert step is not None
            stored = self._stored[place] = self.load_row(index, key)
            key_state = step.load(key, index, stored)
            key_state.headers |= self.shared_headers
            opened = self._open_keys[place] = step, key_state, partial(self._emit, index, key)
        return opened

    def _emit(self, index: int, origin: str | None, value: Any, time: int | None) -> None:
        """Run a result through the rest of its stage, and on to the next key or to the sinks."""
        stages = self.plan.stages
        for one in through(stages[index].after, value):
            if index + 1 < len(stages):
                self._move(index + 1, self._next_key(index + 1, one), origin, one, time)
            else:
                sender = (index, origin) if origin and self.plan.ends_in_saga else None
                self.result(one, self.plan.sinks_for(one), sender)

    def _next_key(self, index: int, value: Any) -> str:
        if self._return_to is not None:
            return self._return_to.key
        key_of = self.plan.stages[index].key
        assert key_of is not None
        if (key := key_of(value)) is None or key == "":
            raise Reject("key_by's function returned no key; filter such values out first")
        return stored_key(key)

    def _move(self, index: int, key: str, origin: str | None, value: Any, time: int | None) -> None:
        codec, resumed = self.plan.stages[index].codec, self.calls.resumed
        assert codec is not None
        command_id = self.command_id if resumed is None else resumed.command_id
        self.forward(Forwarded(index, key, origin or "", time, *codec.pack(value), command_id))
