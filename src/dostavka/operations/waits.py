"""Why a message waits, and the one command that sets it going."""

from dataclasses import dataclass, replace
from datetime import datetime

from dostavka.declarations.declaration import Declaration
from dostavka.gaps.reports import explanation
from dostavka.operations.backlogs import processes, relay_problem, stalled_for
from dostavka.operations.common import (
    command,
    has_limits,
    maybe_moment,
    queue_tables,
    replay_command,
    rfc3339,
    span,
)
from dostavka.operations.filling import waiting_advice
from dostavka.store import fills, gaps, leases, limits, slowdowns, throttled
from dostavka.store.records import Reason, State
from dostavka.store.reports import counts, letters, search
from dostavka.store.reports.letters import Pending
from dostavka.store.sql import Sql


@dataclass(frozen=True)
class Wait:
    """Why a message is not done yet.

    Attributes:
        state: dead, held, paused, no_worker, no_relay, unrouted, scheduled, retrying, deferred, throttled,
            tripped, stalled, blocked, running, queued, in_transit or missed.
        why: The same in words.
        service: The service that APP stands for in `fix`.
        fix: The command that sets it going. None if it will go on by itself.
        due_at: When a delayed or retrying message is due.
        behind: The id of the message that holds its key.
    """

    state: str
    why: str
    service: str
    fix: str | None = None
    due_at: datetime | None = None
    behind: str | None = None


class Snapshot:
    """The state of one service that all its messages share, read once for a trace."""

    def __init__(self, sql: Sql, service: Declaration) -> None:
        self.service = service
        self.now = counts.now(sql)
        self.queue_tables = queue_tables(sql, service)
        self._live = [process for process in processes(sql, service) if process.live]
        rows = counts.subscriptions(sql, service.full_name)
        self.queues = [row[0] for row in rows]
        self._times = {row[0]: (row[1], row[4]) for row in rows}
        self._gap_causes = {row[0]: gaps.cause(sql, row[0], row[4]) for row in rows if row[4] is not None}
        self._paused = {row[0] for row in rows if row[2] is not None}
        self._waiting = fills.read_all(sql)
        self._limit_pauses = limits.pauses(sql, service.full_name) if self.queues else {}
        self._slowed_types = {queue: slowdowns.current(sql, queue) for queue in self.queues}
        self._stalled = {queue: stalled_for(sql, service, queue) for queue in self.queues}

    def _wait(self, state: str, why: str, fix: str | None = None) -> Wait:
        return Wait(state, why, self.service.name, fix)

    def scheduled(self, due_at: float) -> Wait:
        """For a delayed message that has not reached the outbox yet."""
        if due_at > self.now:
            wait = self._wait("scheduled", f"it is scheduled, and due in {span(due_at - self.now)}")
        else:
            wait = self._stopped(None) or self._wait("queued", "it has just fallen due")
        return replace(wait, due_at=maybe_moment(due_at))

    def pending(self, sql: Sql, subscription: str | None, row: Pending) -> Wait:
        """For a row of the outbox, or of a subscription's inbox."""
        if row.state == State.DEAD:
            return self._dead(subscription, row, "it is a dead letter")
        if row.state == State.UNROUTED:
            why = f"it is unrouted: no subscription takes {row.type} yet"
            return self._wait("unrouted", why, "dostavka setup SUBSCRIBER_APP")
        queue_table = self.queue_tables[subscription]
        seq = None if row.key is None else search.first_hold(sql, queue_table, row.key)
        head = (
            letters.pending(sql, queue_table, [seq]).get(seq) if seq is not None and seq < row.seq else None
        )
        if head is None:
            return self._stopped(subscription) or self._moving(sql, subscription, row)
        why = f"its key is held by {head.id}"
        if head.state == State.DEAD:
            wait = self._dead(subscription, head, f"{why}, a dead letter")
        else:
            wait = self._stopped(subscription) or self._moving(sql, subscription, head)
            wait = replace(wait, why=f"{why}: {wait.why}")
            is_moving = wait.state in ("running", "queued") and head.reason is None
            if wait.state == "throttled" or (is_moving and has_limits(self.service, subscription)):
                return self._behind_limit(head)
        return replace(wait, state="held", behind=head.id)

    def _behind_limit(self, head: Pending) -> Wait:
        wait = self._wait("throttled", f"it waits for a limit, behind {head.id} and the rest of its key")
        return replace(wait, behind=head.id)

    def _throttled(self, sql: Sql, subscription: str, row: Pending) -> Wait:
        paused, queue = sorted(self._limit_pauses), self.queue_tables[subscription].name
        if not paused or (bucket := throttled.bucket_among(sql, queue, row.seq, paused)) is None:
            return self._wait("throttled", "it waits for its turn under its handler's limit")
        left = self._limit_pauses[bucket]
        wait = self._wait("throttled", f"its handler has paused its limit for another {span(left)}")
        return replace(wait, due_at=maybe_moment(self.now + left))

    def _dead(self, subscription: str | None, row: Pending, what: str) -> Wait:
        why = f"{what} ({row.reason}: {row.error})"
        if row.reason == Reason.CONTRACT:
            return self._wait("dead", f"{why}; a worker whose code can read it releases it", command("run"))
        return self._wait("dead", why, replay_command(subscription, row.id))

    def _stopped(self, subscription: str | None) -> Wait | None:
        """What keeps a whole outbox or inbox from moving."""
        if subscription is not None:
            if waiting := self._waiting.get(self.queue_tables[subscription].name):
                return self._wait(
                    "paused", *waiting_advice(self.service, subscription, waiting).split("; ", 1)
                )
            if self.queue_tables[subscription].name in self._paused:
                return self._wait("paused", f"{subscription} is paused", command("resume", subscription))
            return self._unattended(subscription)
        if not any(process.relay for process in self._live):
            return self._wait("no_relay", f"no relay of {self.service.name} is running", command("run"))
        if problem := relay_problem(self.service, self._live):
            return self._wait("blocked", f"the relay cannot send: {problem}", command("doctor"))
        return None

    def _unattended(self, subscription: str) -> Wait | None:
        if any(subscription in process.subscriptions for process in self._live):
            return None
        return self._wait("no_worker", f"no process is running {subscription}", command("run"))

    def committing(self) -> Wait:
        """For a message whose handler's commit did not wait for the disk."""
        return self._wait(
            "running", "its handler has committed, and the database is about to make that durable"
        )

    def _moving(self, sql: Sql, subscription: str | None, row: Pending) -> Wait:
        queue = None if subscription is None else self.queue_tables[subscription].name
        if subscription is not None and row.state == State.THROTTLED:
            return self._throttled(sql, subscription, row)
        if row.state == State.WAITING and row.reason == Reason.DEFERRED and row.due_at is not None:
            wait = self._wait(
                "deferred", f"{row.error}; it is due in {span(max(0.0, row.due_at - self.now))}"
            )
            return replace(wait, due_at=maybe_moment(row.due_at))
        if queue is not None and row.state == State.WAITING and row.type in self._slowed_types[queue]:
            why = f"the handler of {row.type} is waiting for a dependency, and goes on as soon as a probe succeeds"
            return self._wait("tripped", f"{why} (last error: {row.error})" if row.error else why)
        if row.state == State.WAITING and row.due_at is not None:
            left = span(max(0.0, row.due_at - self.now))
            wait = self._wait("retrying", f"attempt {row.attempts + 1} is due in {left}, after {row.error}")
            return replace(wait, due_at=maybe_moment(row.due_at))
        if queue is not None and (seconds := self._stalled[queue]):
            why = f"{subscription} is stalled: it has work, and has finished none for {span(seconds)}"
            return self._wait("stalled", why, command("doctor"))
        if queue is not None and leases.is_claimed(sql, queue, row.seq):
            return self._wait("running", "a worker has taken it")
        return self._wait("queued", f"it is in line for {'a worker' if queue else 'the relay'}")

    def not_received(self, subscription: str, producer: str, created_at: float, sent_at: float) -> Wait:
        """For a confirmed message that a subscription takes by its type, and has no receipt for."""
        queue = self.queue_tables[subscription].name if subscription in self.queue_tables else None
        if queue is None:
            return self._wait("missed", f"{subscription} has not been set up", command("setup"))
        began, gap_at = self._times[queue]
        again = command(
            "resend", "--to", queue.removeprefix(f"{self.service.namespace}."), "--since", rfc3339(created_at)
        )
        if sent_at < began:
            why = f"it was sent before {subscription} existed"
            return Wait("missed", why, producer, f"{again} --first-fill")
        if sent_at < self.now - self.service.retention.receipts:
            return self._wait(
                "missed", "it is older than the receipts, so it may or may not have been handled"
            )
        if gap_at is not None and sent_at <= gap_at:
            return Wait("missed", explanation(subscription, self._gap_causes[queue]), producer, again)
        if self.service.broker is None:
            return Wait("missed", f"{subscription} did not take this type then", producer, again)
        if idle := self._unattended(subscription):
            return replace(idle, why=f"it should be in the broker's queue, and {idle.why}")
        if queue in self._paused:
            why = f"it should be in the broker's queue, and {subscription} is paused"
            return self._wait("paused", why, command("resume", subscription))
        why = f"it should be in the broker's queue, where it went {span(max(0.0, self.now - sent_at))} ago"
        return self._wait("in_transit", why, command("doctor") if self.now - sent_at > 10 else None)
