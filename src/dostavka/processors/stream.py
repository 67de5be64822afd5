"""The chain that declares a processor. Every call returns a new stream, so a beginning can be shared."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any, Generic, TypeVar

from dostavka.contracts import Message, spec_of
from dostavka.errors import ConfigurationError
from dostavka.processors.codec import Codec, ForwardCodec
from dostavka.processors.key_state import StatefulStep
from dostavka.processors.plan import Plan, Stage, Step
from dostavka.processors.processor import Processor
from dostavka.processors.sinks import Sink, require_plain_function
from dostavka.processors.state import Keyed, Stateful, as_results
from dostavka.processors.times import Duration, duration_in_microseconds
from dostavka.processors.windows import Hopping, Late, Sessions, Window, Windowing

T = TypeVar("T", covariant=True)
U = TypeVar("U")
S = TypeVar("S")
M = TypeVar("M", bound=Message)


def source(name: str, *contracts: type[M], time: Callable[[M], datetime] | None = None) -> Stream[M]:
    """Begin a processor that reads messages of these contracts.

    Args:
        name: The name of the processor and of its subscription. State is stored under it, so a renamed
            processor starts empty.
        *contracts: The classes of the messages to read.
        time: Gives a message's event time, with a time zone. By default it is the time that the
            message's envelope states.

    Returns:
        The stream of those messages. Add steps to it, and end it with `Stream.to`.

    Example:
        ```python
        feed = source("feed", OrderPacked).map(lambda event: {"order_id": event.order_id}).to(Append(rows))
        feed.attach(service)
        ```
    """
    if not isinstance(name, str) or not contracts:
        raise ConfigurationError('give a name and the contracts to read, as in source("feed", OrderPacked)')
    for contract in contracts:
        spec_of(contract)
    return Stream(Plan(name, contracts, time and require_plain_function("time=", time)))


class Stream(Generic[T]):
    """A processor's steps so far. `source` gives the first stream.

    Each method returns a new stream and leaves this one as it is, so processors can share a beginning.

    The functions that you give must be plain, not async, and should have no effects of their own. A batch
    that fails or crashes is undone and run again, so a function may see a value more than once. An
    exception is retried and `Reject` makes a dead letter at once; either way only that key waits.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def filter(self, keep: Callable[[T], object]) -> Stream[T]:
        """Keep some values and drop the rest. Other subscribers still get every message.

        Args:
            keep: Returns whether a value goes on.
        """
        require_plain_function("filter", keep)
        return self._then(lambda value: (value,) if keep(value) else ())

    def only(self, kind: type[U]) -> Stream[U]:
        """Keep the instances of one class, and tell the type checker so.

        Args:
            kind: The class. Instances of its subclasses are kept too.
        """
        return self._then(lambda value: (value,) if isinstance(value, kind) else ())

    def map(self, function: Callable[[T], U]) -> Stream[U]:
        """Replace each value with another.

        Args:
            function: Returns the new value, which keeps the old one's key and event time.
        """
        require_plain_function("map", function)
        return self._then(lambda value: (function(value),))

    def flat_map(self, function: Callable[[T], Iterable[U]]) -> Stream[U]:
        """Replace each value with any number of others.

        Args:
            function: Yields the new values, or returns a list of them. A single model, mapping or
                string is refused.
        """
        require_plain_function("flat_map", function)
        return self._then(lambda value: as_results(function, function(value)))

    def key_by(self, key: Callable[[T], object], *, carries: Iterable[type] = ()) -> Stream[T]:
        """Go on under another key, such as the store in place of the order.

        Each value goes through the outbox to this processor's own queue, so a crash neither loses nor
        repeats it. Values stay in order for each original key, and have no order between those keys.

        Args:
            key: Returns a value's new key. None or empty text makes the message a dead letter.
            carries: The classes of values that are neither the source's contracts nor plain JSON.
                A value of a class that is not named fails with `StateError`.
        """
        stage = Stage(require_plain_function("key_by", key), ForwardCodec([*self._plan.contracts, *carries]))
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
        """Keep state and timers for each key, and go on with what the functions yield.

        State commits with the event's receipt, so a repeated message does not change it twice. The answer to a
        command that a function sends comes back under the same key, whatever key the answer has itself.

        Args:
            model: The state's type: a pydantic model, a dataclass, or a type such as `dict[int, str]`.
            on_event: Called with each value and its key's `Keyed`. It yields results, returns a list of
                them, or returns None.
            on_timer: Called likewise with a timer's name when it fires. Timers cannot be set without it.
            expire: Deletes a key's state this long after its newest event. Its timers stay.
            upgrade: Gets stored JSON that no longer fits `model`, and returns the new state. Without
                it, such state raises `StateError`.
            grace: How long a quiet key's timers wait for events that are still on their way. Like
                `expire`, it is seconds or a `timedelta`.

        Raises:
            ConfigurationError: No source contract has a key, or this key has such a step already.
        """
        step = Stateful(
            Codec(model, upgrade),
            require_plain_function("stateful", on_event),
            on_timer and require_plain_function("on_timer=", on_timer),
            None if expire is None else duration_in_microseconds("expire=", expire, 0.001),
            duration_in_microseconds("grace=", grace),
        )
        return self._with_stateful(step)

    def window(
        self, shape: Hopping | Sessions, *, grace: Duration = 60, late: Sink[Late[T]] | None = None
    ) -> Windows[T]:
        """Group each key's values by event time. Follow it with `Windows.count` or `Windows.aggregate`.

        Open windows commit with the receipts, so they outlast a crash and count each event once.

        Args:
            shape: `Tumbling`, `Hopping` or `Sessions`.
            grace: How long after its end a window stays open for stragglers, in seconds or as a
                `timedelta`.
            late: Takes a `Late` for each event whose window has closed. By default those are kept for
                `dostavka state late`.
        """
        if not isinstance(shape, Hopping | Sessions):
            raise ConfigurationError("window takes Tumbling(size), Hopping(size, every=) or Sessions(gap)")
        if late is not None:
            _check_sink(late)
        return Windows(self._with_stateful, shape, duration_in_microseconds("grace=", grace), late)

    def to(self, *sinks: Sink[T]) -> Processor:
        """End the chain.

        Args:
            *sinks: Each result goes to every sink whose `of=` it matches, and one that matches none is
                an error. With no sinks, results are dropped and only the state is kept.

        Returns:
            The processor, which does nothing until `Processor.attach` or `dostavka pipe` runs it.
        """
        for sink in sinks:
            _check_sink(sink)
        return Processor(replace(self._plan, sinks=sinks))

    def _then(self, step: Step) -> Stream[Any]:
        """Add a stateless step, before or after the last stage's stateful one."""
        last = self._plan.stages[-1]
        if last.stateful is None:
            return self._with(before=(*last.before, step))
        return self._with(after=(*last.after, step))

    def _with(self, **changes: Any) -> Stream[Any]:
        *earlier, last = self._plan.stages
        return Stream(replace(self._plan, stages=(*earlier, replace(last, **changes))))

    def _with_stateful(self, step: StatefulStep) -> Stream[Any]:
        """Give the last stage its one stateful step."""
        *earlier, last = self._plan.stages
        advice = "publish the results so far, and go on in a second processor"
        if last.stateful is not None:
            raise ConfigurationError(f"a key has one stateful or window step; use key_by first, or {advice}")
        # Values wait for their turn after one key_by. After two, or after a step that emits when time
        # passes, there is no telling how late a value may come.
        after_timed_results = any(one.stateful and one.stateful.emits_on_time for one in earlier)
        if step.timed and (len(earlier) > 1 or after_timed_results):
            raise ConfigurationError(
                f"windows, timers and expiry cannot follow windows, timers or a second key_by; {advice}"
            )
        if not earlier:
            _check_keys(self._plan.contracts, takes_answers=isinstance(step, Stateful))
        return self._with(stateful=step)


class Windows(Generic[T]):
    """What `Stream.window` returns: windows that wait to be told what to compute."""

    def __init__(
        self,
        with_stateful: Callable[[StatefulStep], Stream[Any]],
        shape: Hopping | Sessions,
        grace: int,
        late: object,
    ) -> None:
        self._with_stateful = with_stateful
        self._options = shape, grace, late

    def count(self) -> Stream[Window[int]]:
        """Count each window's values.

        Returns:
            A stream with one `Window` for each window that closes. Its `value` is the count.
        """
        return self.aggregate(int, lambda total, _: total + 1, merge=operator.add)

    def aggregate(
        self,
        model: type[S],
        add: Callable[[S, T], S],
        *,
        merge: Callable[[S, S], S] | None = None,
        upgrade: Callable[[Any], object] | None = None,
    ) -> Stream[Window[S]]:
        """Fold each window's values into one.

        Args:
            model: The type of a window's value, which is stored as JSON. Each window starts from `model()`.
            add: Gets the window's value and one more of the stream's, and returns the new value. Values
                come in order of arrival, which need not be that of event time.
            merge: Returns one value for two sessions that an event has joined. `Sessions` need it.
            upgrade: Gets an open window's stored JSON that no longer fits `model`, and returns the new value.

        Returns:
            A stream with one `Window` for each window that closes.
        """
        return self._with_stateful(
            Windowing(*self._options, Codec(model, upgrade), require_plain_function("aggregate", add), merge)
        )


def _check_keys(contracts: tuple[type[Message], ...], takes_answers: bool) -> None:
    """An answer needs no key of its own, and any event may be one. But some message must start a key off."""
    specs = [spec_of(contract) for contract in contracts]
    keyless = [spec for spec in specs if spec.key is None and not spec.is_pattern]
    may_be_answers = (
        takes_answers and len(keyless) < len(specs) and not any(one.is_command for one in keyless)
    )
    if keyless and not may_be_answers:
        raise ConfigurationError(f"{keyless[0].type} has no key; give its contract key=, or use key_by first")


def _check_sink(sink: object) -> None:
    if not isinstance(sink, Sink):
        raise ConfigurationError(
            f"a {type(sink).__name__} is no sink; use Append, Upsert, Publish, Call or JsonLines"
        )
