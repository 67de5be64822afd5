"""A processor's steps, in the form in which they run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from dostavka.contracts import Decoded, Message, Refusal
from dostavka.errors import ConfigurationError, Reject
from dostavka.processors.codec import ForwardCodec
from dostavka.processors.key_state import StatefulStep
from dostavka.processors.sinks import Sink
from dostavka.processors.state import Stateful
from dostavka.processors.times import time_in_microseconds

Step = Callable[[Any], Iterable[Any]]


@dataclass(frozen=True)
class Stage:
    """What happens under one key: stateless steps, at most one stateful step, and more stateless steps.

    Every stage but the first begins with a `key_by`, which gives it its `key` and `codec`.
    """

    key: Callable[[Any], object] | None = None
    codec: ForwardCodec | None = None
    before: tuple[Step, ...] = ()
    stateful: StatefulStep | None = None
    after: tuple[Step, ...] = ()

    @cached_property
    def timed(self) -> bool:
        """Whether the passing of time does anything in it."""
        return self.stateful is not None and self.stateful.timed


@dataclass(frozen=True)
class Plan:
    """A whole processor: what it reads, its stages, and where its results go."""

    name: str
    contracts: tuple[type[Message], ...]
    time: Callable[[Any], datetime] | None
    stages: tuple[Stage, ...] = (Stage(),)
    sinks: tuple[Sink[Any], ...] = ()

    @cached_property
    def timed(self) -> bool:
        """Whether any stage needs event time and the idle clock."""
        return any(stage.timed for stage in self.stages)

    @property
    def reorders(self) -> bool:
        """Whether time matters after a change of key, where values come in no one order."""
        return len(self.stages) > 1 and self.stages[1].timed

    @cached_property
    def ends_in_saga(self) -> bool:
        """Whether a result that is a command has a key to which its answer can return."""
        return isinstance(self.stages[-1].stateful, Stateful)

    def sinks_for(self, result: Any) -> list[Sink[Any]]:
        """The sinks that take a final result. If there are any sinks, one must."""
        taking = []
        for sink in self.sinks:
            if isinstance(result, sink.of):
                taking.append(sink)
        if self.sinks and not taking:
            raise ConfigurationError(
                f"no sink of {self.name} takes a {type(result).__name__}; add one, or filter it out"
            )
        return taking

    def time_of(self, decoded: Decoded, is_own_answer: bool = False) -> int | None:
        """A message's event time. It may have none only if no step needs one."""
        # A refusal has none of the fields that the user's function reads.
        is_own_refusal = is_own_answer and isinstance(decoded.message, Refusal)
        if self.time is not None and not is_own_refusal:
            return time_in_microseconds("what time= returns", self.time(decoded.message))
        if decoded.time is None and self.timed:
            raise Reject(
                f"this {decoded.type} states no time; have its sender set one, or give source() time="
            )
        return None if decoded.time is None else time_in_microseconds("a message's time", decoded.time)


def through(steps: tuple[Step, ...], value: Any) -> Iterable[Any]:
    """What comes out when one value goes through stateless steps."""
    values: Iterable[Any] = (value,)
    for step in steps:
        results: list[Any] = []
        for one in values:
            results += step(one)
        values = results
    return values
