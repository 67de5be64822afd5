"""Reads what processors remember, as plain JSON values: state, timers, open windows and late events."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from pydantic_core import from_json

from dostavka.contracts import stored_key
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError
from dostavka.store import processors
from dostavka.store.records import SEPARATOR, split_key
from dostavka.store.sql import Row

_PAGE = 1000
_LAST_MOMENT = int(datetime(9999, 12, 31, tzinfo=UTC).timestamp()) * processors.SECOND


@dataclass(frozen=True)
class OpenWindow:
    """A window that has not emitted its result yet.

    Attributes:
        start: Its first moment, in event time.
        end: Where it ends, in event time.
        value: What it has gathered so far.
    """

    start: datetime
    end: datetime
    value: Any


@dataclass(frozen=True)
class KeyState:
    """What one stage of a processor remembers of one key. All times but `fires_at` are event times.

    Attributes:
        key: The key.
        key_space: Its space, if any.
        stage: How many changes of key come before the step.
        state: The step's own value.
        timers: When each timer is due, by its name.
        expires: When `state` is deleted.
        windows: Those that are open.
        waiting: How many values from other keys wait to be put in order.
        fires_at: When each timer will fire, if the processor keeps up and no newer event of the key makes it sooner.
    """

    key: str
    key_space: str | None
    stage: int
    state: Any
    timers: dict[str, datetime]
    expires: datetime | None
    windows: list[OpenWindow]
    waiting: int
    fires_at: dict[str, datetime]


@dataclass(frozen=True)
class LateEvent:
    """An event that came after its window had closed, in a processor with no `late=` sink.

    Attributes:
        entry: Its number, for `after=` and `forget_late`.
        noticed_at: When it was handled.
        key: Its key.
        time: Its event time.
        value: What reached the window.
    """

    entry: int
    noticed_at: datetime
    key: str
    time: datetime
    value: Any


def names(service: Declaration) -> list[str]:
    """The service's processors."""
    return [subscription.name for subscription in service.handled if subscription.internal]


def key_states(service: Declaration, processor: str, *, after: str = "", limit: int = 100) -> list[KeyState]:
    """List what a processor remembers, in the order of the keys.

    Args:
        service: The service that runs the processor.
        processor: The processor's name.
        after: Start with the first key that sorts after this one.
        limit: The most keys to return. A key has an entry for each stage that remembers it.
    """
    subscription = _find(service, processor)
    # Past the key in every key space too.
    rows = service.database.connection().run(
        processors.page, subscription.queue_name, after and after + SEPARATOR + "\U0010ffff", limit
    )
    return _key_states(service, subscription, rows)


def key_state(service: Declaration, processor: str, key: object) -> list[KeyState]:
    """Read what each stage of a processor remembers of one key.

    Args:
        service: The service that runs the processor.
        processor: The processor's name.
        key: The key, without its key space.
    """
    subscription = _find(service, processor)
    keys = {stored_key(key), *(stored_key(key, spec.key_space) for spec in subscription.reader.specs)}
    rows = service.database.connection().run(processors.of_keys, subscription.queue_name, sorted(keys))
    return _key_states(service, subscription, rows)


def late_events(
    service: Declaration, processor: str, *, key: object = None, after: int = 0, limit: int = 100
) -> list[LateEvent]:
    """List the events that came when their windows had closed, oldest first.

    Args:
        service: The service that runs the processor.
        processor: The processor's name.
        key: Only this key's.
        after: Start after the event with this `entry`.
        limit: The most to return.
    """
    events = _all_late_events(service, _find(service, processor).queue_name, after)
    if key is not None:
        events = (event for event in events if event.key == stored_key(key))
    return list(islice(events, limit))


def _all_late_events(service: Declaration, queue: str, after: int) -> Iterator[LateEvent]:
    while rows := service.database.connection().run(processors.late, queue, after, _PAGE):
        for entry, at, text in rows:
            record = from_json(text)
            time = datetime.fromisoformat(record["time"])
            yield LateEvent(entry, datetime.fromtimestamp(at, UTC), record["key"], time, record["value"])
        after = rows[-1][0]


def forget_late(service: Declaration, processor: str, entries: list[int]) -> int:
    """Delete late events for good, in one statement. Returns how many there were.

    Args:
        service: The service that runs the processor.
        processor: The processor's name.
        entries: Their `entry` numbers.
    """
    name = _find(service, processor).queue_name
    return service.database.connection().run(processors.forget_late, name, entries) if entries else 0


def _find(service: Declaration, processor: str) -> Subscription:
    if processor not in (known := names(service)):
        advice = f"choose from: {', '.join(known)}" if known else "attach one with processor.attach(service)"
        raise ConfigurationError(f"{service.name} has no processor named {processor!r}; {advice}")
    return service.subscriptions[processor]


def _key_states(service: Declaration, subscription: Subscription, rows: list[Row]) -> list[KeyState]:
    idle, checked_at, now = service.database.connection().run(processors.read_clock, subscription.queue_name)
    # The stored clock is moved only every few seconds. Add what its next move will count, as the processor does.
    idle += min(max(0, now - checked_at), processors.MOST_CREDIT)
    return [_key_state(row, subscription.graces, idle, now) for row in rows]


def _time_left(pending: dict[str, Any], due: int, idle: int) -> int:
    """The microseconds until a key's time reaches `due`.

    A key's time is that of its newest event, plus what the idle clock has counted since that was handled.
    So a timer that an old event has set is due long ago, and yet waits for its whole length.
    """
    events = [(since, time) for _, since, time in pending.get("marks", ())]
    if "newest" in pending:
        events.append((pending["anchor"], pending["newest"]))
    return max(0, min((due - time - (idle - since) for since, time in events), default=0))


def _key_state(row: Row, graces: dict[int, int], idle: int, now: int) -> KeyState:
    stored, stage, state, text = row
    key, space = split_key(stored)
    pending = from_json(text or "{}")
    timers: dict[str, int] = pending.get("timers", {})
    grace = graces.get(stage, 0)
    return KeyState(
        key,
        space,
        stage,
        None if state is None else from_json(state),
        {name: _moment(due) for name, due in timers.items()},
        _moment(pending["expires"]) if "expires" in pending else None,
        [
            OpenWindow(_moment(start), _moment(end), from_json(value))
            for start, end, value in sorted(pending.get("windows", ()))
        ],
        len(pending.get("waiting", ())),
        {
            name: _moment(min(now + _time_left(pending, due + grace, idle), _LAST_MOMENT))
            for name, due in timers.items()
        },
    )


def _moment(microseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)
