"""Everything by which an operator changes something. Each change is logged, with who asked for it."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Generic

from dostavka.declarations.declaration import Declaration
from dostavka.errors import DatabaseError, summary
from dostavka.handling import recovery
from dostavka.handling.limits.buckets import limit_name_of
from dostavka.operations.common import OperationError, queue_tables, run, short_name, subscription_name
from dostavka.operations.filling import end_fill
from dostavka.operations.letters import (
    DeadLetter,
    Failed,
    FailedMessage,
    RetryingMessage,
    Selection,
    select_dead,
    select_retrying,
)
from dostavka.operations.takeover import Counter, Progress
from dostavka.store import fills, holds, inbox, limits, migrations, registry, steps, written
from dostavka.store.fills import Purpose
from dostavka.store.holds import QueueTable
from dostavka.store.records import Reason
from dostavka.store.reports import letters
from dostavka.store.sql import Sql
from dostavka.store.written import History

log = logging.getLogger("dostavka")

_AT_ONCE = 100
_END_OF_TIME = 1e12


@dataclass(frozen=True)
class Repair(Generic[Failed]):
    """What a replay, an early retry or a discard has done.

    Attributes:
        changed: The messages, as they were before.
        unreadable: Left as they were by a replay, because the service's code still cannot tell what they are.
    """

    changed: tuple[Failed, ...]
    unreadable: tuple[Failed, ...] = ()


class RepairInterrupted(DatabaseError):
    """The database failed during a repair. What was done stays done, and repeating the repair does the rest.

    Attributes:
        changed: The messages that were repaired.
        uncertain: Those whose commit got no answer.
    """

    def __init__(
        self, text: str, changed: tuple[FailedMessage, ...] = (), uncertain: tuple[FailedMessage, ...] = ()
    ) -> None:
        super().__init__(text)
        self.changed = changed
        self.uncertain = uncertain


@dataclass(frozen=True)
class Resent:
    """What `resend` has put back in the outbox.

    Attributes:
        service: The producer.
        subscription: Where the copies go.
        messages: How many there are.
        since: The start of the range that was asked for.
        until: Its end.
        first_fill: Whether copies older than the subscription's receipts are let through.
    """

    service: str
    subscription: str
    messages: int
    since: datetime | None
    until: datetime | None
    first_fill: bool


def replay(
    service: Declaration,
    which: Selection | Sequence[DeadLetter],
    *,
    fresh_steps: bool | Collection[str] = False,
    by: str = "the application",
) -> Repair[DeadLetter]:
    """Give dead letters a fresh set of attempts, each in its old place in its key. Twice is harmless.

    Args:
        service: The service.
        which: A `Selection`, `ALL`, or dead letters that were listed before.
        fresh_steps: True deletes the stored results of their steps, so that the calls are made again, with
            the same idempotency keys. Some names delete only those steps' results.
        by: Who asked, for the log.

    Raises:
        OperationError: The selection names an id or a subscription, or `fresh_steps` a step, that the service does not know.
        RepairInterrupted: The database failed midway. It commits 100 at a time, and those stay done.
    """
    unreadable = []
    step_names = [fresh_steps] if isinstance(fresh_steps, str) else fresh_steps

    def revive_received(sql: Sql, subscription: str, seq: int) -> bool:
        if (revived := inbox.revive(sql, subscription, seq, "replayed")) and fresh_steps:
            steps.remove(sql, seq, None if isinstance(step_names, bool) else step_names)
        return revived

    def revive(sql: Sql, queue_table: QueueTable, letter: DeadLetter) -> bool:
        if letter.subscription is None:
            return letters.revive_outgoing(sql, queue_table.name, letter.seq)
        if letter.reason != Reason.UNREADABLE:
            return revive_received(sql, queue_table.name, letter.seq)
        subscription = service.subscriptions.get(letter.subscription)
        if subscription is not None and recovery.readmit(sql, subscription, letter.seq, "replayed"):
            return True
        if letters.pending(sql, queue_table, [letter.seq]):
            unreadable.append(letter)
        return False

    chosen = _choose(service, which, select_dead, "dead")
    if fresh_steps:
        run(service, steps.collect)
    if step_names and not isinstance(step_names, bool):
        run(service, _require_steps, chosen, step_names)
    verb = "replayed with fresh steps" if fresh_steps else "replayed"
    return Repair(_repair(service, chosen, revive, verb, "dead letter", by), tuple(unreadable))


def _require_steps(sql: Sql, chosen: list[DeadLetter], names: Collection[str]) -> None:
    """With a misspelt name, the replay would go on with the very result that the operator wants to be rid of."""
    received = [letter for letter in chosen if letter.subscription is not None]
    known = {row.name for letter in received for row in steps.of_message(sql, letter.seq)}
    if chosen and (unknown := sorted(set(names) - known)):
        raise OperationError(
            f"none of these dead letters has a stored step {unknown[0]!r}, so nothing is replayed;"
            f" their steps are: {', '.join(map(repr, sorted(known)[:20])) or 'none'}"
        )


def discard(
    service: Declaration, which: Selection | Sequence[DeadLetter], *, by: str = "the application"
) -> Repair[DeadLetter]:
    """Delete dead letters for good, and let their keys go on. Their receipts stay, so repeats do not return.

    Args:
        service: The service.
        which: A `Selection`, `ALL`, or dead letters that were listed before.
        by: Who asked, for the log.

    Raises:
        OperationError: The selection names an id or a subscription that the service does not know.
        RepairInterrupted: The database failed midway. It commits 100 at a time, and those stay done.
    """

    def remove(sql: Sql, queue_table: QueueTable, letter: DeadLetter) -> bool:
        if letter.subscription is None:
            return letters.remove_outgoing(sql, queue_table.name, letter.seq)
        return inbox.remove_dead(sql, queue_table.name, letter.seq, "discarded")

    chosen = _choose(service, which, select_dead, "dead")
    return Repair(_repair(service, chosen, remove, "discarded", "dead letter", by))


def retry_now(
    service: Declaration, which: Selection | Sequence[RetryingMessage], *, by: str = "the application"
) -> Repair[RetryingMessage]:
    """Make the next attempt of retrying messages due at once.

    That attempt counts like any other. A message that is due already is left as it is.

    Args:
        service: The service.
        which: A `Selection`, `ALL`, or retrying messages that were listed before.
        by: Who asked, for the log.

    Raises:
        OperationError: The selection names an id or a subscription that the service does not know.
        RepairInterrupted: The database failed midway. It commits 100 at a time, and those stay done.
    """
    return _repair_retrying(service, which, letters.make_due, "retried", by)


def discard_retrying(
    service: Declaration, which: Selection | Sequence[RetryingMessage], *, by: str = "the application"
) -> Repair[RetryingMessage]:
    """Delete retrying messages for good, and let their keys go on.

    An attempt that is running meanwhile is rolled back, though its calls to other systems stay made.

    Args:
        service: The service.
        which: A `Selection`, `ALL`, or retrying messages that were listed before.
        by: Who asked, for the log.

    Raises:
        OperationError: The selection names an id or a subscription that the service does not know.
        RepairInterrupted: The database failed midway. It commits 100 at a time, and those stay done.
    """
    return _repair_retrying(service, which, letters.remove_retrying, "discarded", by)


def _repair_retrying(
    service: Declaration,
    which: Selection | Sequence[RetryingMessage],
    change: Callable[[Sql, QueueTable, int], bool],
    event: str,
    by: str,
) -> Repair[RetryingMessage]:
    def change_and_note(sql: Sql, queue_table: QueueTable, message: RetryingMessage) -> bool:
        is_changed = change(sql, queue_table, message.seq)
        if is_changed and message.subscription is not None:  # the outbox has no journal
            inbox.note(sql, queue_table.name, message.seq, 0, event)
        return is_changed

    chosen = _choose(service, which, select_retrying, "retry")
    return Repair(_repair(service, chosen, change_and_note, event, "retrying message", by))


def repairs_since(service: Declaration, seqs: range, since: datetime) -> set[str]:
    """Which of "replayed", "released", "retried" and "discarded" have happened to these inbox messages."""
    return run(service, letters.repairs_since, seqs, since.timestamp())


def _choose(
    service: Declaration,
    which: Selection | Sequence[Failed],
    select: Callable[[Sql, Declaration, Selection], Iterable[Failed]],
    command: str,
) -> list[Failed]:
    """All are chosen before any is changed, so that one which fails again at once is not taken twice."""
    if not isinstance(which, Selection):
        return [message for message in which if message.service == service.name]
    chosen = run(service, lambda sql: list(select(sql, service, which)))
    for message_id in set(which.ids) - {message.id for message in chosen}:
        if not run(service, letters.was_seen, message_id):
            raise OperationError(
                f"{service.name} knows no message {message_id!r}; `dostavka {command} list APP` shows the ids"
            )
    return chosen


def _repair(
    service: Declaration,
    chosen: list[Failed],
    change: Callable[[Sql, QueueTable, Failed], bool],
    verb: str,
    noun: str,
    by: str,
) -> tuple[Failed, ...]:
    """Change the messages in small transactions, so that no lock is held for long. Returns those changed."""
    changed: list[Failed] = []
    committing: list[Failed] = []

    def change_batch(sql: Sql, queue_table: QueueTable, batch: list[Failed]) -> None:
        with sql.transaction():
            done = [message for message in batch if change(sql, queue_table, message)]
            committing.extend(done)
        changed.extend(done)
        committing.clear()
        for message in done:
            log.info("%s: %s %s the %s %r %r", queue_table.name, by, verb, noun, message.type, message.id)

    def change_all(sql: Sql) -> None:
        for subscription, queue_table in queue_tables(sql, service).items():
            here = [message for message in chosen if message.subscription == subscription]
            for start in range(0, len(here), _AT_ONCE):
                change_batch(sql, queue_table, here[start : start + _AT_ONCE])
            if here:
                holds.release(sql, queue_table)
                signal = service.relay_signal if subscription is None else queue_table.name
                service.wakeups.signal(service.database, signal)

    try:
        run(service, change_all)
    except (DatabaseError, KeyboardInterrupt) as error:
        # The holds of the messages that are gone are lifted by the next periodic sweep.
        progress = f"{verb} {len(changed):,} of {len(chosen):,} {noun}s"
        if committing:
            progress += f" ({len(committing):,} more may or may not have been)"
        log.warning("%s: %s %s, and was stopped by: %s", service.full_name, by, progress, summary(error))
        if isinstance(error, KeyboardInterrupt):
            raise
        text = (
            f"{progress.capitalize()}, and then the database failed: {summary(error)}; repeat it for the rest"
        )
        raise RepairInterrupted(text, tuple(changed), tuple(committing)) from error
    return tuple(changed)


def resend(
    service: Declaration,
    to: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    first_fill: bool = False,
    progress: Progress | None = None,
    by: str = "the application",
) -> Resent:
    """Send what a service wrote in a range of time again, to one subscription of its namespace.

    It needs only the producer's database. The copies keep their order, but follow the subscription's live
    messages unless it waits for history; `fill` puts them first. It commits in batches, and if it is interrupted
    it can be repeated, since receipts absorb the repeats.

    Args:
        service: The producer.
        to: The subscription's name.
        since: The start of the range, with a time zone; by default that of the history.
        until: Its end, which is not included; by default now.
        first_fill: The subscription is new. Otherwise a copy that is older than its receipts becomes a dead letter,
            since it may have been handled before.
        progress: Called after each batch, with the number of messages done and the total.
        by: Who asked, for the log.
    """
    if any(bound is not None and bound.utcoffset() is None for bound in (since, until)):
        raise OperationError("since and until need a time zone, as in datetime.now(UTC)")
    start, end = since.timestamp() if since else 0.0, until.timestamp() if until else _END_OF_TIME
    if start >= end:
        raise OperationError(f"the range from {since} to {until} is empty; since must come before until")
    queue = _target(service, to)
    connection = service.database.connection()
    connection.run(migrations.check)
    with closing(History(connection, service.full_name, lambda _, at, route: start <= at < end)) as history:
        history.list_sent(start)
        counter = Counter(progress, len(history))
        for batch in history.batches():
            connection.run(written.resend, batch, queue, first_fill)
            service.wake_relay()
            counter.add(len(batch))
    count = counter.done
    log.info("%s: %s resent %d messages to %s", service.full_name, by, count, queue)
    return Resent(service.name, short_name(service, queue), count, since, until, first_fill)


def _target(service: Declaration, to: str) -> str:
    for name in dict.fromkeys((to, short_name(service, to))):
        own = service.subscriptions.get(name)
        queue = own.queue_name if own else f"{service.namespace}.{name}"
        if service.broker.inspect(queue) if service.broker else run(service, registry.receiver, queue):
            return queue
    raise OperationError(
        f"there is no subscription {to!r} in the namespace {service.namespace};"
        " check the name, and run `dostavka setup` for its service first. One with renamed_from= has that name"
    )


def pause(service: Declaration, *subscriptions: str, by: str = "the application") -> list[str]:
    """Stop handling in some subscriptions, in every process and across restarts. Returns their names.

    Running handlers finish, and messages still arrive.

    Args:
        service: The service.
        *subscriptions: Their names; by default all of them.
        by: Who asked, for the log.
    """
    return run(
        service, _set, service, subscriptions, lambda sql, q: registry.set_paused(sql, q, True), "paused", by
    )


def resume(service: Declaration, *subscriptions: str, by: str = "the application") -> list[str]:
    """Go on handling after a pause. Returns the subscriptions' names.

    It also ends any slow-down of a failing handler, and any pause that `RetryAfter` has put on a limit.

    Args:
        service: The service.
        *subscriptions: Their names; by default all of them.
        by: Who asked, for the log.
    """
    return run(
        service,
        _set,
        service,
        subscriptions,
        partial(_resume, service),
        "resumed",
        by,
    )


def _resume(service: Declaration, sql: Sql, queue: str) -> None:
    registry.set_paused(sql, queue, False)
    names = {name for one in service.handled if one.queue_name == queue for name in one.limits}
    paused = limits.pauses(sql, service.full_name) if names else {}
    limits.end_pauses(sql, service.full_name, [bucket for bucket in paused if limit_name_of(bucket) in names])


def clear_gap(service: Declaration, *subscriptions: str, by: str = "the application") -> list[str]:
    """Stop reporting a gap, once what was missed has been sent again. Returns the subscriptions' names.

    Args:
        service: The service.
        *subscriptions: Their names; by default all of them.
        by: Who asked, for the log.
    """
    names = run(service, _set, service, subscriptions, registry.clear_gap, "cleared the gap of", by)
    waiting = run(service, fills.read_all)
    for one in service.handled:
        if one.name in names and one.queue_name in waiting and waiting[one.queue_name].purpose is Purpose.GAP:
            end_fill(service, one.name, by=by)
    return names


def _set(
    sql: Sql,
    service: Declaration,
    subscriptions: Sequence[str],
    change: Callable[[Sql, str], object],
    verb: str,
    by: str,
) -> list[str]:
    places = queue_tables(sql, service)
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
