"""Everything by which an operator changes something. Each change is logged, with who asked for it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from dostavka.declarations.declaration import Declaration
from dostavka.handling import recovery
from dostavka.operations.common import OperationError, lines, run, short_name, subscription_name
from dostavka.operations.letters import DeadLetter, Selection, select
from dostavka.store import history, holds, inbox, registry
from dostavka.store.holds import Line
from dostavka.store.records import Reason
from dostavka.store.reports import letters
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_AT_ONCE = 100
_END_OF_TIME = 1e12


@dataclass(frozen=True)
class Repair:
    changed: tuple[DeadLetter, ...]
    unreadable: tuple[DeadLetter, ...] = ()
    """Left as they were by a replay, because the service's code still cannot tell what they are."""


@dataclass(frozen=True)
class Resent:
    service: str
    subscription: str
    messages: int
    since: datetime | None
    until: datetime | None
    first_fill: bool


Letters = Selection | Sequence[DeadLetter]


def replay(service: Declaration, which: Letters, *, by: str = "the application") -> Repair:
    """Give dead letters a fresh set of attempts, each in its old place in its key. Twice is harmless."""
    unreadable = []

    def revive(sql: Sql, line: Line, letter: DeadLetter) -> bool:
        if letter.subscription is None:
            return letters.revive_outgoing(sql, line.name, letter.seq)
        if letter.reason != Reason.UNREADABLE:
            return inbox.revive(sql, line.name, letter.seq, "replayed")
        subscription = service.subscriptions.get(letter.subscription)
        if subscription is not None and recovery.readmit(sql, subscription, letter.seq, "replayed"):
            return True
        if letters.pending(sql, line, [letter.seq]):
            unreadable.append(letter)
        return False

    return Repair(run(service, _change, service, which, revive, "replayed", by), tuple(unreadable))


def discard(service: Declaration, which: Letters, *, by: str = "the application") -> Repair:
    """Delete dead letters for good, and let their keys go on."""

    def remove(sql: Sql, line: Line, letter: DeadLetter) -> bool:
        if letter.subscription is None:
            return letters.remove_outgoing(sql, line.name, letter.seq)
        return inbox.remove_dead(sql, line.name, letter.seq, "discarded")

    return Repair(run(service, _change, service, which, remove, "discarded", by))


def _change(
    sql: Sql,
    service: Declaration,
    which: Letters,
    change: Callable[[Sql, Line, DeadLetter], bool],
    verb: str,
    by: str,
) -> tuple[DeadLetter, ...]:
    # Chosen before any is changed, so that one which dies again at once is not taken a second time.
    chosen = list(select(sql, service, which) if isinstance(which, Selection) else which)
    if isinstance(which, Selection):
        for message_id in set(which.ids) - {letter.id for letter in chosen}:
            if not letters.was_seen(sql, message_id):
                raise OperationError(
                    f"{service.name} knows no message {message_id!r}; `dostavka dead list APP` shows the ids"
                )
    changed: list[DeadLetter] = []
    for name, line in lines(sql, service).items():
        here = [letter for letter in chosen if (letter.service, letter.subscription) == (service.name, name)]
        for start in range(0, len(here), _AT_ONCE):
            with sql.transaction():
                done = [letter for letter in here[start : start + _AT_ONCE] if change(sql, line, letter)]
            for letter in done:
                log.info("%s: %s %s the dead letter %r %r", line.name, by, verb, letter.type, letter.id)
            changed += done
        if here:
            holds.release(sql, line)
            service.wakeups.signal(service.database, service.relay_signal if name is None else line.name)
    return tuple(changed)


def resend(
    service: Declaration,
    to: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    first_fill: bool = False,
    by: str = "the application",
) -> Resent:
    """Send what the service wrote from `since` up to `until` again, to one subscription of its namespace."""
    if any(bound is not None and bound.utcoffset() is None for bound in (since, until)):
        raise OperationError("since and until need a time zone, as in datetime.now(UTC)")
    start, end = since.timestamp() if since else 0.0, until.timestamp() if until else _END_OF_TIME
    if start >= end:
        raise OperationError(f"the range from {since} to {until} is empty; since must come before until")
    queue = _target(service, to)
    count = run(service, history.resend, service.full_name, queue, start, end, first_fill)
    log.info("%s: %s resent %d messages to %s", service.full_name, by, count, queue)
    service.wake_relay()
    return Resent(service.name, short_name(service, queue), count, since, until, first_fill)


def _target(service: Declaration, to: str) -> str:
    for name in dict.fromkeys((to, short_name(service, to))):
        queue = f"{service.namespace}.{name}"
        if service.broker.inspect(queue) if service.broker else run(service, registry.receiver, queue):
            return queue
    raise OperationError(
        f"there is no subscription {to!r} in the namespace {service.namespace};"
        " check the name, and run `dostavka setup` for its service first"
    )


def pause(service: Declaration, *subscriptions: str, by: str = "the application") -> list[str]:
    """Stop handling in these subscriptions, or in all. Running handlers finish, and messages still arrive."""
    return run(
        service, _set, service, subscriptions, lambda sql, q: registry.set_paused(sql, q, True), "paused", by
    )


def resume(service: Declaration, *subscriptions: str, by: str = "the application") -> list[str]:
    return run(
        service,
        _set,
        service,
        subscriptions,
        lambda sql, q: registry.set_paused(sql, q, False),
        "resumed",
        by,
    )


def clear_gap(service: Declaration, *subscriptions: str, by: str = "the application") -> list[str]:
    """Stop reporting a deleted queue, once every producer has resent its history."""
    return run(service, _set, service, subscriptions, registry.clear_gap, "cleared the gap of", by)


def _set(
    sql: Sql,
    service: Declaration,
    subscriptions: Sequence[str],
    change: Callable[[Sql, str], object],
    verb: str,
    by: str,
) -> list[str]:
    places = lines(sql, service)
    names = [subscription_name(sql, service, name) for name in subscriptions]
    names = names or [name for name in places if name is not None]
    if not names:
        raise OperationError(
            f"{service.name} has no subscriptions; name a service with handlers, after `dostavka setup APP`"
        )
    for name in names:
        change(sql, places[name].name)
        log.info("%s: %s %s the subscription", places[name].name, by, verb)
        service.wakeups.signal(service.database, places[name].name)
    return names
