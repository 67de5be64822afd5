"""The chain that declares a processor. Every call returns a new stream, so a beginning can be shared."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any, Generic, TypeVar

from dostavka.contracts import Message, spec_of
from dostavka.errors import ConfigurationError
from dostavka.processors.codec import Carrier, Codec
from dostavka.processors.plan import Plan, Stage, Step
from dostavka.processors.processor import Processor
from dostavka.processors.sinks import Sink, plain
from dostavka.processors.slot import Keeper
from dostavka.processors.state import Keyed, Stateful, several
from dostavka.processors.times import Duration, span
from dostavka.processors.windows import Hopping, Late, Sessions, Window, Windowing

T = TypeVar("T", covariant=True)
U = TypeVar("U")
S = TypeVar("S")
M = TypeVar("M", bound=Message)


def source(name: str, *contracts: type[M], time: Callable[[M], datetime] | None = None) -> Stream[M]:
    """Begin the processor of this name. Event time is what each message states, unless `time` gives it."""
    if not isinstance(name, str) or not contracts:
        raise ConfigurationError('give a name and the contracts to read, as in source("feed", OrderPacked)')
    for contract in contracts:
        spec_of(contract)
    return Stream(Plan(name, contracts, time and plain("time=", time)))


class Stream(Generic[T]):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def filter(self, keep: Callable[[T], object]) -> Stream[T]:
        plain("filter", keep)
        return self._then(lambda value: (value,) if keep(value) else ())

    def only(self, kind: type[U]) -> Stream[U]:
        """Keep the instances of one class."""
        return self._then(lambda value: (value,) if isinstance(value, kind) else ())

    def map(self, function: Callable[[T], U]) -> Stream[U]:
        plain("map", function)
        return self._then(lambda value: (function(value),))

    def flat_map(self, function: Callable[[T], Iterable[U]]) -> Stream[U]:
        plain("flat_map", function)
        return self._then(lambda value: several(function, function(value)))

    def key_by(self, key: Callable[[T], object], *, carries: Iterable[type] = ()) -> Stream[T]:
        """Go on under another key, through the outbox.

        The source's contracts and plain JSON travel as they are. Name any other class in `carries`.
        """
        stage = Stage(plain("key_by", key), Carrier([*self._plan.contracts, *carries]))
        return Stream(replace(self._plan, stages=(*self._plan.stages, stage)))

    def stateful(
        self,
        model: type[S],
        on_event: Callable[[T, Keyed[S]], Iterable[U] | None],
        *,
        on_timer: Callable[[str, Keyed[S]], Iterable[U] | None] | None = None,
        expire: Duration | None = None,
        upgrade: Callable[[Any], object] | None = None,
        grace: Duration = 5,
    ) -> Stream[U]:
        """Keep a `model` for each key, and go on with what the functions yield.

        State goes `expire` after its key's newest event. `upgrade` is given stored JSON that no longer
        fits the model. A quiet key's timers wait `grace` for events that are on their way.
        """
        keeper = Stateful(
            Codec(model, upgrade),
            plain("stateful", on_event),
            on_timer and plain("on_timer=", on_timer),
            None if expire is None else span("expire=", expire, 0.001),
            span("grace=", grace),
        )
        return self._keep(keeper)

    def window(
        self, shape: Hopping | Sessions, *, grace: Duration = 60, late: Sink[Late[T]] | None = None
    ) -> Windows[T]:
        """Group each key's values by event time. A window closes `grace` after its end."""
        if not isinstance(shape, Hopping | Sessions):
            raise ConfigurationError("window takes Tumbling(size), Hopping(size, every=) or Sessions(gap)")
        if late is not None:
            _check_sink(late)
        return Windows(self, shape, span("grace=", grace), late)

    def to(self, *sinks: Sink[T]) -> Processor:
        """End the chain. Each result goes to every sink that takes its type; with no sink, only state is kept."""
        for sink in sinks:
            _check_sink(sink)
        return Processor(replace(self._plan, sinks=sinks))

    def _then(self, step: Step) -> Stream[Any]:
        last = self._plan.stages[-1]
        if last.keeper is None:
            return self._with(before=(*last.before, step))
        return self._with(after=(*last.after, step))

    def _with(self, **changes: Any) -> Stream[Any]:
        *earlier, last = self._plan.stages
        return Stream(replace(self._plan, stages=(*earlier, replace(last, **changes))))

    def _keep(self, keeper: Keeper) -> Stream[Any]:
        *earlier, last = self._plan.stages
        advice = "publish the results so far, and go on in a second processor"
        if last.keeper is not None:
            raise ConfigurationError(f"a key has one stateful or window step; use key_by first, or {advice}")
        if keeper.timed and (len(earlier) > 1 or any(one.keeper and one.keeper.fires for one in earlier)):
            raise ConfigurationError(
                f"windows, timers and expiry cannot follow windows, timers or a second key_by; {advice}"
            )
        for spec in () if earlier else map(spec_of, self._plan.contracts):
            if spec.key is None:
                raise ConfigurationError(
                    f"{spec.type} has no key; give its contract key=, or use key_by first"
                )
        return self._with(keeper=keeper)


class Windows(Generic[T]):
    """Windows that wait to be told what to compute."""

    def __init__(self, stream: Stream[T], shape: Hopping | Sessions, grace: int, late: object) -> None:
        self._stream = stream
        self._options = shape, grace, late

    def count(self) -> Stream[Window[int]]:
        return self.aggregate(int, lambda total, _: total + 1, merge=operator.add)

    def aggregate(
        self,
        model: type[S],
        add: Callable[[S, T], S],
        *,
        merge: Callable[[S, S], S] | None = None,
        upgrade: Callable[[Any], object] | None = None,
    ) -> Stream[Window[S]]:
        """Start each window from `model()` and `add` its values. `merge` joins two sessions."""
        return self._stream._keep(
            Windowing(*self._options, Codec(model, upgrade), plain("aggregate", add), merge)
        )


def _check_sink(sink: object) -> None:
    if not isinstance(sink, Sink):
        raise ConfigurationError(
            f"a {type(sink).__name__} is no sink; use Append, Upsert, Publish, Call or JsonLines"
        )
