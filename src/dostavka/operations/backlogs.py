"""`status`: what waits in a service's outbox and subscriptions, and who is working on it."""

import os
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import STALLED_AFTER
from dostavka.errors import DostavkaError, clean, summary
from dostavka.gaps.reports import gap_advice
from dostavka.handling.presence import SILENT
from dostavka.operations.common import Question, has_limits, maybe_moment, moment, run, short_name, span
from dostavka.operations.filling import waiting_advice
from dostavka.operations.orphans import Leftover, leftovers
from dostavka.operations.queue_ages import first_queued
from dostavka.operations.schedules import ScheduleStatus, statuses
from dostavka.store import dropped, fills, gaps, holds, registry, renames
from dostavka.store.records import State
from dostavka.store.reports import counts, progress
from dostavka.store.sql import Sql

RATE_WINDOW = 60.0
_CLOCK_SKEW = 5.0


@dataclass(frozen=True)
class Process:
    """A process of a service, as its latest heartbeat describes it.

    Attributes:
        id: A random name, new at each start.
        host: The name of its machine or container.
        pid: Its process id there.
        live: Whether it has been heard from in the last 3 seconds, or is `busy`.
        silence: The seconds since its latest heartbeat.
        busy: It is live but cannot say so, because a long transaction has SQLite's one write lock.
        relay: "leading", "standby", or None if it runs no relay.
        subscriptions: Those whose handlers it runs.
        problems: For each of its parts that is failing, the error.
        schedules: Those that it declares.
    """

    id: str
    host: str
    pid: int
    live: bool
    silence: float
    busy: bool
    relay: str | None
    subscriptions: tuple[str, ...]
    problems: dict[str, str]
    schedules: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Load:
    """The figures that an outbox and a subscription both have.

    Attributes:
        backlog: Messages in the database that are ready or due, retrying, throttled or behind a held key.
            Dead and unrouted ones are counted apart.
        oldest_age: The seconds since the oldest of them was written by its producer, or fell due. None if
            there are none.
        rate: Messages confirmed or handled a second, over the last minute.
        retrying: Messages that wait for their next attempt.
        held_keys: Keys that wait for a retrying or dead message.
        dead: Dead letters.
        processes: The live processes that work on it.
        busy: Whether all of those are `Process.busy`.
    """

    backlog: int
    oldest_age: float | None
    rate: float
    retrying: int
    held_keys: int
    dead: int
    processes: int
    busy: bool


@dataclass(frozen=True, kw_only=True)
class OutboxStatus(Load):
    """What a service has committed and not yet sent.

    Attributes:
        unrouted: Messages that no subscription takes yet.
        scheduled: Delayed messages that are not due yet. Those that are due are part of the backlog.
        relay_problem: Why it cannot send, if a relay runs and none can.
    """

    unrouted: int
    scheduled: int
    relay_problem: str | None


@dataclass(frozen=True, kw_only=True)
class SubscriptionStatus(Load):
    """What waits for a subscription, in its inbox and at the broker.

    Attributes:
        name: Its name, without the namespace.
        declared: False once its handlers are gone from the code.
        throttled: Messages that wait for a `Limit`, with those behind them. They are part of `backlog`.
        skipped: Stale events that its `revision=` guard has passed over.
        dropped: Deliveries of types that it skips, and those that are no messages, such as heartbeats.
        idle: The seconds since it last received a message, or since it was created.
        received_up_to: When the latest message that it has received was written, or else when it was created.
        stalled_for: The seconds for which it has had work and finished none, once that is longer than its
            `stalled_after=`. A paused subscription is not stalled.
        paused_at: When an operator paused it.
        tripped_at: When one of its handlers was slowed down for failing on every message.
        gap_at: When it found that it may have missed messages.
        gap_advice: What happened then, and the command that repairs it.
        waiting_advice: Set while it handles nothing until a fill or a rename is done: why, and the command for it.
        queued: Messages that wait at the broker, beside `backlog`. None if there is no queue, or no answer.
        queued_age: The oldest of those has waited there for at most this many seconds. None if there are none.
        consumers: The queue's consumers.
        queue_problem: Why the queue could not be measured.
    """

    name: str
    declared: bool
    throttled: int
    skipped: int
    dropped: int
    idle: float
    received_up_to: datetime
    stalled_for: float | None
    paused_at: datetime | None
    tripped_at: datetime | None
    gap_at: datetime | None
    gap_advice: str | None
    waiting_advice: str | None = None
    queued: int | None = None
    queued_age: float | None = None
    consumers: int | None = None
    queue_problem: str | None = None


@dataclass(frozen=True)
class Status:
    """One service at one moment.

    Attributes:
        service: Its name.
        namespace: Its namespace.
        at: When it was read, by the database's clock.
        outbox: What it has yet to send.
        subscriptions: Each that its database knows, even if the handlers are gone from the code.
        processes: Those that are running, and those that fell silent without stopping.
        leftovers: What a rename or a removal has left behind, as `leftovers` finds it.
        schedules: Those that its code declares, and those that a process has lately run.
    """

    service: str
    namespace: str
    at: datetime
    outbox: OutboxStatus
    subscriptions: tuple[SubscriptionStatus, ...]
    processes: tuple[Process, ...]
    leftovers: tuple[Leftover, ...] = ()
    schedules: tuple[ScheduleStatus, ...] = ()

    def breaches(
        self, *, max_age: float | None = None, max_backlog: int | None = None, max_dead: int | None = None
    ) -> list[str]:
        """What is over a threshold, in words. Each applies to the outbox and to every subscription separately.

        A queue that cannot be measured breaches `max_age` and `max_backlog`.

        Args:
            max_age: The seconds that a message may wait, in the database or at the broker.
            max_backlog: The messages that may wait, in both together.
            max_dead: The dead letters that there may be.
        """
        found = []
        for load in (self.outbox, *self.subscriptions):
            name, backlog = f"the outbox of {self.service}", load.backlog
            if isinstance(load, SubscriptionStatus):
                name, backlog = f"the subscription {load.name}", backlog + (load.queued or 0)
                if load.queue_problem and (max_age is not None or max_backlog is not None):
                    found.append(f"the queue of {load.name} cannot be measured: {load.queue_problem}")
                elif (
                    max_age is not None
                    and load.oldest_age is None
                    and (age := load.queued_age or 0) > max_age
                ):
                    found.append(
                        f"{name} has {load.queued} at the broker, for up to {span(age)} (limit {span(max_age)})"
                    )
            if max_age is not None and (age := load.oldest_age or 0) > max_age:
                found.append(f"{name} has a message that has waited {span(age)} (limit {span(max_age)})")
            if max_backlog is not None and backlog > max_backlog:
                found.append(f"{name} has a backlog of {backlog} (limit {max_backlog})")
            if max_dead is not None and load.dead > max_dead:
                found.append(f"{name} has {load.dead} dead (limit {max_dead})")
        return found


def status(
    service: Declaration,
    *,
    broker_timeout: float | None = 3.0,
    producers: Collection[Declaration] = (),
    peers: Collection[Declaration] = (),
) -> Status:
    """Read what waits in a service's outbox and subscriptions, and who is working on it. Changes nothing.

    Args:
        service: The service. It need not be running.
        broker_timeout: The seconds that the broker gets to answer, after which each subscription has a
            `queue_problem`. With None, only the database is read.
        producers: Services that send to it. Their histories make `queued_age` exact while nobody reads the
            queue. Without them it counts from the last message received, however long nothing came after that.
        peers: Other services that are known to exist. One that is stopped is then not taken for a leftover.

    Raises:
        DatabaseError: The service's database cannot be read.
        SchemaError: Its tables are missing, or are of another version.
    """
    questions = {}
    if service.broker is not None and broker_timeout is not None:
        questions = {
            one.name: Question(partial(service.broker.inspect, one.queue.name), broker_timeout)
            for one in service.handled
        }
    found = run(service, _read, service)
    left = tuple(leftovers(service, peers=(*producers, *peers), broker_timeout=broker_timeout))
    unowned = {one.name: one for one in left if one.kind == "subscription"}

    def with_queue(one: SubscriptionStatus) -> SubscriptionStatus:
        if (leftover := unowned.get(one.name)) and not one.declared:
            age = max(0.0, (found.at - one.received_up_to).total_seconds()) if leftover.queued else None
            return replace(one, queued=leftover.queued, queued_age=age, queue_problem=leftover.queue_problem)
        if one.name not in questions:
            return one
        try:
            queue = questions[one.name].answer()
        except DostavkaError as error:
            return replace(one, queue_problem=summary(error))
        if queue is None:
            return replace(one, queue_problem="its queue is missing at the broker; run `dostavka setup APP`")
        age = max(0.0, (found.at - one.received_up_to).total_seconds()) if queue.messages else None
        return replace(one, queued=queue.messages, queued_age=age, consumers=queue.consumers)

    found = replace(found, subscriptions=tuple(map(with_queue, found.subscriptions)), leftovers=left)
    return with_exact_ages(found, service, producers)


def with_exact_ages(found: Status, service: Declaration, producers: Collection[Declaration]) -> Status:
    """A status whose `queued_age`s are narrowed down by the histories of these producers."""

    def narrowed(one: SubscriptionStatus) -> SubscriptionStatus:
        # A queue that is being read moves too fast for this, and its latest receipt tells the age well.
        if not one.queued or one.consumers or not one.declared:
            return one
        since = one.received_up_to.timestamp() - _CLOCK_SKEW
        written_at = first_queued(service.subscriptions[one.name], one.queued, since, producers)
        if written_at is None:
            return one
        return replace(one, queued_age=max(0.0, found.at.timestamp() - written_at))

    return replace(found, subscriptions=tuple(map(narrowed, found.subscriptions)))


def processes(sql: Sql, service: Declaration) -> tuple[Process, ...]:
    """The service's processes that have not stopped in an orderly way, whether or not they still answer."""
    found = sorted(registry.processes(sql, service.full_name).items())
    # A heartbeat is a write. While nobody can write, silence does not show that a process has died.
    is_any_silent = any(silence > SILENT for _, (silence, _) in found)
    is_locked = is_any_silent and sql.dialect.is_write_locked(sql)

    def process(id: str, silence: float, report: dict[str, Any]) -> Process:
        host, pid = report.get("host", ""), report.get("pid", 0)
        busy = silence > SILENT and is_locked and not _has_ended(host, pid)
        return Process(
            id=id,
            host=host,
            pid=pid,
            live=silence <= SILENT or busy,
            silence=max(0.0, silence),
            busy=busy,
            relay=report.get("relay"),
            subscriptions=tuple(short_name(service, name) for name in report.get("subscriptions", ())),
            problems={part: clean(problem) for part, problem in report.get("problems", {}).items()},
            schedules=tuple(report.get("schedules", ())),
        )

    return tuple(process(id, silence, report) for id, (silence, report) in found)


def _has_ended(host: str, pid: int) -> bool:
    """Whether a process is known to be gone. Only this host's can be looked for."""
    if host != socket.gethostname() or os.name != "posix":
        return False
    try:
        os.kill(pid, 0)  # sends nothing, and only checks that it could
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def relay_problem(service: Declaration, live: Sequence[Process]) -> str | None:
    """Why the outbox is blocked: relays run, and every one of them reports a problem."""
    problems = [process.problems.get(f"{service.name} relay") for process in live if process.relay]
    return problems[0] if problems and all(problems) else None


def stalled_for(sql: Sql, service: Declaration, queue: str) -> float | None:
    """For how many seconds a subscription has had work and finished none, if that is over its limit."""
    name = short_name(service, queue)
    limit = service.subscriptions[name].stalled_after if name in service.subscriptions else STALLED_AFTER
    seconds = progress.without_progress(sql, queue)
    return seconds if seconds is not None and seconds >= limit else None


def _gap_advice(sql: Sql, service: Declaration, queue: str, created_at: float, gap_at: float) -> str:
    # A subscription that has been renamed is older than its row.
    since = 0.0 if queue in renames.names(sql, "subscription") else created_at
    return gap_advice(queue.removeprefix(f"{service.namespace}."), since, gaps.cause(sql, queue, gap_at))


def _read(sql: Sql, service: Declaration) -> Status:
    now, everyone = counts.now(sql), processes(sql, service)
    live = [process for process in everyone if process.live]

    def load(
        queue_table: holds.QueueTable, workers: list[Process], overdue: tuple[int, float] | None = None
    ) -> tuple[Load, dict[State, int]]:
        states = counts.by_state(sql, queue_table)
        number = {state: states[state][0] if state in states else 0 for state in State}
        waiting = [states[state] for state in counts.BACKLOG_STATES if state in states]
        if overdue is not None:
            waiting.append(overdue)
        ((moved, _),) = counts.moved(sql, queue_table, now - RATE_WINDOW, RATE_WINDOW)
        return Load(
            backlog=sum(count for count, _ in waiting),
            oldest_age=max((max(0.0, now - since) for _, since in waiting), default=None),
            rate=moved / RATE_WINDOW,
            retrying=number[State.WAITING],
            held_keys=counts.held_keys(sql, queue_table),
            dead=number[State.DEAD],
            processes=len(workers),
            busy=bool(workers) and all(worker.busy for worker in workers),
        ), number

    # Read before the outbox, so that a message which moves there meanwhile is not missed.
    overdue = counts.overdue(sql, service.full_name, now)
    relays = [process for process in live if process.relay]
    outgoing, unsent = load(holds.outbox_table(service.full_name), relays, overdue)
    scheduled = counts.scheduled(sql, service.full_name, now)
    subscriptions = []
    waiting = fills.read_all(sql)
    for queue, created_at, paused_at, tripped_at, gap_at in counts.subscriptions(sql, service.full_name):
        name = short_name(service, queue)
        incoming, number = load(holds.inbox_table(queue), [one for one in live if name in one.subscriptions])
        throttled = number[State.THROTTLED]
        if throttled or has_limits(service, name):
            held_keys, held_messages = counts.held_by_failures(sql, queue)
            incoming = replace(incoming, held_keys=held_keys)
            throttled += max(0, number[State.PARKED] - held_messages)
        received_at, written_at = counts.last_received(sql, queue) or (created_at, created_at)
        subscriptions.append(
            SubscriptionStatus(
                **vars(incoming),
                name=name,
                declared=any(one.name == name for one in service.handled),
                throttled=throttled,
                skipped=counts.skipped(sql, queue),
                dropped=dropped.total(sql, queue),
                idle=max(0.0, now - received_at),
                received_up_to=moment(written_at),
                stalled_for=stalled_for(sql, service, queue) if incoming.backlog else None,
                paused_at=maybe_moment(paused_at),
                tripped_at=maybe_moment(tripped_at),
                gap_at=maybe_moment(gap_at),
                gap_advice=gap_at and _gap_advice(sql, service, queue, created_at, gap_at),
                waiting_advice=waiting_advice(service, name, waiting[queue]) if queue in waiting else None,
            )
        )
    outbox = OutboxStatus(
        **vars(outgoing),
        unrouted=unsent[State.UNROUTED],
        scheduled=scheduled,
        relay_problem=relay_problem(service, live),
    )
    schedules = tuple(statuses(sql, service, now, {name for process in live for name in process.schedules}))
    return Status(
        service.name,
        service.namespace,
        moment(now),
        outbox,
        tuple(subscriptions),
        everyone,
        schedules=schedules,
    )
