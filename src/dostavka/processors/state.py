"""Keyed state with timers."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from types import GeneratorType
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from dostavka.contracts import Command, Event
from dostavka.errors import ConfigurationError
from dostavka.processors.codec import Codec
from dostavka.processors.key_state import Emit, KeyState, StatefulStep, steps_changed_error
from dostavka.processors.times import Duration, as_datetime, duration_in_microseconds, time_in_microseconds
from dostavka.processors.triggers import Effects, Trigger, idempotency_key

S = TypeVar("S")


class Keyed(Generic[S]):
    """One key, while one of its events or timers is handled: the `ctx` of a `Stream.stateful` function.

    Its state, timers, rows and messages commit with the event's receipt. After an exception or a crash none of
    them is kept, and the function is called again with the state as it was.

    Example:
        ```python
        def watch(event: Offered | Answered, ctx: Keyed[str]) -> None:
            if isinstance(event, Offered):
                ctx.state = event.courier
                ctx.set_timer("remind", after=600)
            else:
                ctx.state = None
                ctx.cancel_timer("remind")
        ```
    """

    __slots__ = ("_call", "_effects", "_firing", "_has_timers", "_key_state", "_time")

    def __init__(
        self, key_state: KeyState, time: int | None, effects: Effects, has_timers: bool, firing: bool
    ) -> None:
        self._key_state = key_state
        self._time = time
        self._effects = effects
        self._has_timers = has_timers
        self._firing = firing
        self._call = effects.calls.next()

    @property
    def key(self) -> str:
        """The key, as text: order 42 is `"42"`."""
        return self._key_state.key

    @property
    def state(self) -> S | None:
        """The key's state, or None if it has none. Change it in place or assign to it; None deletes it.

        It is stored as JSON. A value that would not read back equal fails the event with `StateError`.
        A model's private attributes are not stored.
        """
        state: S | None = self._key_state.state
        return state

    @state.setter
    def state(self, value: S | None) -> None:
        self._key_state.state = value

    @property
    def time(self) -> datetime:
        """When the event happened, or when the timer was due, in UTC.

        Raises:
            ConfigurationError: The message states no time, and `source` was given no `time=`.
        """
        if self._time is None:
            raise ConfigurationError("this message states no time; give source() a time= function")
        return as_datetime(self._time)

    @property
    def session(self) -> Any:
        """A blocking session from the application's factory, also on an async engine. Django's is its connection.

        The whole batch shares it. What it writes commits with the state, and is undone with a batch that fails.

        Raises:
            ConfigurationError: The processor is running over a file.
        """
        return self._effects.session

    @property
    def command_id(self) -> str | None:
        """The id of the service's command that this event answers, as `send` returned it. Otherwise None."""
        return self._effects.trigger(self._call).command_id

    @property
    def idempotency_key(self) -> str:
        """For an effect outside the database. The same on every attempt, and different for each event and timer."""
        return self._effects.trigger(self._call).idempotency_key

    @property
    def headers(self) -> Mapping[str, str]:
        """The event's headers. A timer has the propagated headers of the event that set it."""
        return self._effects.headers

    def set_timer(self, name: str, *, after: Duration | None = None, at: datetime | None = None) -> None:
        """Set a timer for this key, replacing any of the same name.

        It is stored with the state, so it outlasts restarts. It fires once, in the key's order, by calling
        the step's `on_timer`, which continues this event's chain. Give either `after` or `at`.

        Args:
            name: Tells the key's timers apart, and is passed to `on_timer`.
            after: Seconds or a `timedelta`, counted from `time` and not from the present.
            at: The event time at which it is due, with a time zone.

        Raises:
            ConfigurationError: The step has no `on_timer`, or a firing timer sets one that is not later.
        """
        if not self._has_timers or self._time is None:
            raise ConfigurationError("nothing would handle this timer; give stateful() an on_timer= function")
        if not isinstance(name, str):
            raise ConfigurationError(f"a timer's name must be text, not {type(name).__name__}")
        if after is not None and at is None:
            due = self._time + duration_in_microseconds("after=", after)
        elif at is not None and after is None:
            due = time_in_microseconds("at=", at)
        else:
            raise ConfigurationError("give set_timer either after= or at=")
        if self._firing and due <= self._time:
            raise ConfigurationError("a timer that sets a timer must set it later, or they would never end")
        as_datetime(due)  # one past the year 9999 fails now, and not when it is due
        self._key_state.timers[name] = due
        self._key_state.triggers[name] = self._effects.trigger(self._call).for_timer(name)

    def cancel_timer(self, name: str) -> bool:
        """Remove one of this key's timers.

        Args:
            name: The name that was given to `set_timer`.

        Returns:
            False if it has fired already, or was never set.
        """
        self._key_state.triggers.pop(name, None)
        return self._key_state.timers.pop(name, None) is not None

    def publish(
        self, event: Event, *, id: str | None = None, headers: Mapping[str, str] | None = None
    ) -> str:
        """Publish an event through the outbox. It exists only if this change of state commits.

        Args:
            event: The event. It is encoded at once, so later changes to the state do not reach it.
            id: Your own id for it, in place of a new UUID. A subscription handles equal ids once.
            headers: Its own headers, beside the propagated ones.

        Returns:
            The event's id.
        """
        return self._effects.write(event, False, id, headers, self._sender)

    def send(
        self, command: Command, *, id: str | None = None, headers: Mapping[str, str] | None = None
    ) -> str:
        """Send a command to its owner through the outbox. It exists only if this change of state commits.

        Its reply or `Refusal` comes back under this key, if the processor's `source` names that class.

        Args:
            command: The command. It is encoded at once, so later changes to the state do not reach it.
            id: Your own id for it, in place of a new UUID. The owner handles equal ids once.
            headers: Its own headers, beside the propagated ones.

        Returns:
            The command's id, which is `command_id` when its answer is handled.
        """
        return self._effects.write(command, True, id, headers, self._sender)

    @property
    def _sender(self) -> tuple[int, str]:
        return self._key_state.stage, self._key_state.stored_key


Handle = Callable[[Any, Keyed[Any]], Iterable[Any] | None]


class Stateful(StatefulStep):
    """The step that `Stream.stateful` adds. It calls the user's functions, and expires state."""

    needs_order = True

    def __init__(
        self, codec: Codec[Any], on_event: Handle, on_timer: Handle | None, expire: int | None, grace: int
    ) -> None:
        self.codec = codec
        self.grace = grace
        self.emits_on_time = on_timer is not None
        self.timed = self.emits_on_time or expire is not None
        self._on_event = on_event
        self._on_timer = on_timer
        self._expire = expire

    def accept(self, key_state: KeyState, value: Any, time: int | None, emit: Emit, effects: Effects) -> None:
        """Fire the timers that are due before an event, and then call `on_event` with it."""
        if self.timed and time is not None:
            # Timers due before this event fire first, with no grace. Had the key been quiet, idle time
            # might have fired them already, and a backlog must give the same order as a live stream.
            self.advance(key_state, time, emit, effects)
        self._call(self._on_event, value, key_state, time, emit, effects, firing=False)

    def advance(self, key_state: KeyState, time: int, emit: Emit, effects: Effects) -> None:
        """Fire the key's timers, and expire its state, in order up to `time`."""
        while (due := self.next_due(key_state)) is not None and due <= time:
            name = min((name for name, at in key_state.timers.items() if at == due), default=None)
            if name is None or self._on_timer is None:  # no timer is due, so the expiry is
                key_state.state = key_state.expires = None
            else:
                del key_state.timers[name]
                # A timer that release 0.1 has set has no trigger.
                stored = key_state.triggers.pop(name, None)
                place = effects.name, key_state.stage, key_state.stored_key, name, due
                with effects.calls.resuming(Trigger(*stored) if stored else Trigger(idempotency_key(*place))):
                    self._call(self._on_timer, name, key_state, due, emit, effects, firing=True)

    def _call(
        self,
        function: Handle,
        argument: Any,
        key_state: KeyState,
        time: int | None,
        emit: Emit,
        effects: Effects,
        *,
        firing: bool,
    ) -> None:
        has_timers = firing or self.emits_on_time
        keyed: Keyed[Any] = Keyed(key_state, time, effects, has_timers, firing)
        if (results := function(argument, keyed)) is not None:
            for result in as_results(function, results):
                emit(result, time)
        if key_state.state is None or self._expire is None or time is None:
            key_state.expires = None
        elif key_state.expires is None or not firing:
            # An event puts the expiry off. A timer does not, or a repeating one would keep state for ever.
            key_state.expires = max(time + self._expire, key_state.expires or time)

    def next_due(self, key_state: KeyState) -> int | None:
        """The time of the key's earliest timer or expiry, if it has any."""
        due = key_state.expires
        for at in key_state.timers.values():
            if due is None or at < due:
                due = at
        return due

    def _restore(self, key_state: KeyState, state: str | None) -> None:
        if key_state.windows or (key_state.timers and not self.emits_on_time):
            raise steps_changed_error("windows" if key_state.windows else "timers")
        if self._expire is None:
            key_state.expires = None
        key_state.state = None if state is None else self.codec.load(state)

    def _store(self, key_state: KeyState) -> tuple[str | None, dict[str, Any]]:
        pending: dict[str, Any] = {}
        if key_state.timers:
            pending = {"timers": key_state.timers, "triggers": key_state.triggers}
        if key_state.expires is not None:
            pending["expires"] = key_state.expires
        return None if key_state.state is None else self.codec.dump(key_state.state), pending


def as_results(function: object, results: Iterable[Any]) -> Iterable[Any]:
    """What a user's function returned, checked to be several results and not one.

    Models, mappings and text can be iterated too, and that would silently take one result apart.
    """
    if type(results) in (GeneratorType, list):
        return results
    if isinstance(results, BaseModel | Mapping | str | bytes) or not isinstance(results, Iterable):
        raise ConfigurationError(
            f"{getattr(function, '__name__', function)} returned one {type(results).__name__};"
            " yield its results, or return a list of them"
        )
    return results
