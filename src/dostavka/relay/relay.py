"""The relay: moves committed messages from the outbox to the transport, in order per key.

A key's next message is sent only after the one before it is confirmed. So even two relays that send
the same rows can only repeat a message, never swap two, and the receipts absorb the repeats. The lease
that lets one relay of a service work at a time is there to save that waste.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.retry import Retry
from dostavka.errors import BrokerUnavailable, clean
from dostavka.relay.screening import screen
from dostavka.store import holds, outbox, registry
from dostavka.store.database import Link
from dostavka.store.records import Failure, Outgoing, Reason
from dostavka.store.sql import Sql
from dostavka.transports.port import Fate, Outcome, Publisher
from dostavka.wakeups import Poll

log = logging.getLogger("dostavka")

CLAIM = 1000
LEASE = 3.5
_RENEW = 0.9
_ROUND = 0.25
_CHORES = 0.25
_PROBE = 1.0
_SWEEP = 10.0
_NACKED = Retry(delay=0.1, max_delay=5)


@dataclass
class Round:
    confirmed: list[Outgoing] = field(default_factory=list)
    unrouted: list[Outgoing] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    wrong: list[Outgoing] = field(default_factory=list)


class Relay:
    def __init__(
        self, service: Declaration, process: str, link: Link, connect: Callable[[], Publisher]
    ) -> None:
        self._service = service
        self._name = service.full_name
        self._line = holds.outbox_line(self._name)
        self._process = process
        self._link = link
        self._connect = connect
        self._poll = Poll(service.wakeups)
        self._renewed: float | None = None
        self._unrouted: set[str] = set()
        self._routed: set[str] = set()
        self.publisher: Publisher | None = None
        self.moved = 0
        self.hurry()

    @property
    def leading(self) -> bool:
        return self._renewed is not None

    def hurry(self) -> None:
        """Do every periodic duty in the next step."""
        self._chores_at = self._probe_at = self._sweep_at = 0.0
        self._has_unrouted = True

    def step(self) -> float:
        """Send one claim. Return the seconds to wait before the next step."""
        try:
            return self._step()
        except Exception:
            self._service.wakeups.served.discard(self._service.relay_signal)
            self._renewed = None  # the lease runs out, and a relay in better health takes it
            raise

    def _step(self) -> float:
        self._connected()
        if not self._lead():
            time.sleep(0.05)  # a standby is woken by every commit too
            return 0.5
        messages, more = self._link.run(outbox.ready, self._name, self._service.name, CLAIM)
        if time.monotonic() - (self._renewed or 0.0) >= LEASE - _RENEW and not self._still_leading():
            return 0
        messages, wrong = screen(messages)
        done = Round(failed=[_failure(message, Outcome(Fate.REFUSED, fault)) for message, fault in wrong])
        done.wrong = [message for message, _ in wrong]
        try:
            if self._has_unrouted:
                sendable = self._behind_unrouted(messages, done)
                more = more or len(sendable) + len(done.unrouted) < len(messages) or not self._probe_at
                messages = sendable
            more = self._send(messages, done) or more
        finally:
            # What is confirmed is recorded even if the connection is lost later in the round.
            more = self._link.run(self._record, done) or more
        due = self._link.run(self._chores) if time.monotonic() >= self._chores_at else None
        if more or due == 0:
            return 0
        return min(self._poll.after(len(messages)), _RENEW, due or _RENEW)

    def _connected(self) -> Publisher:
        problem = self.publisher.problem if self.publisher else None
        if problem and not problem.startswith("blocked"):
            self.disconnect()
        if self.publisher is None:
            self.publisher = self._connect()
        return self.publisher

    def _lead(self) -> bool:
        now = time.monotonic()
        if self._renewed is not None and now - self._renewed < _RENEW:
            return True
        if self._renewed is None or not self._link.run(
            registry.renew_relay, self._name, self._process, LEASE
        ):
            self._renewed = None
            self._service.wakeups.served.discard(self._service.relay_signal)
            if not self._link.run(registry.take_relay, self._name, self._process, LEASE):
                return False
            self._service.wakeups.served.add(self._service.relay_signal)
            self.hurry()  # another relay may have left anything behind
        self._renewed = now
        return True

    def _still_leading(self) -> bool:
        """Whether no other relay has led since the last renewal, and so set messages aside unseen."""
        if not self._link.run(registry.renew_relay, self._name, self._process, LEASE):
            self._renewed = None
        return self.leading

    def _behind_unrouted(self, messages: list[Outgoing], done: Round) -> list[Outgoing]:
        """Offer each unrouted route's oldest message again, in turn. Return what may be sent meanwhile."""
        # A route not yet seen to be open may have opened just now, together with an unrouted one.
        if time.monotonic() < self._probe_at and all(message.route in self._routed for message in messages):
            return messages
        heads = self._link.run(outbox.unrouted_heads, self._name, self._service.name)
        self._has_unrouted, self._unrouted = bool(heads), set[str]()
        for head in heads:
            if messages and messages[0].seq < head.seq:
                # Older messages go first. They may be a new subscriber's, which this route may be too.
                messages = [message for message in messages if message.seq < head.seq]
                self._probe_at = 0.0
                break
            if (fate := self._offer([head])[0].fate) is not Fate.UNROUTED:
                self._link.run(outbox.reopen_route, self._name, head.route)
                done.confirmed += [head] if fate is Fate.CONFIRMED else []
                self._probe_at = 0.0
                return []
            self._unrouted.add(head.route)
            self._routed.discard(head.route)
        else:
            self._probe_at = time.monotonic() + _PROBE
        # These were committed before their route was found closed, so they too precede any subscriber.
        done.unrouted += [message for message in messages if message.route in self._unrouted]
        return [message for message in messages if message.route not in self._unrouted]

    def _send(self, messages: list[Outgoing], done: Round) -> bool:
        """Send in waves that hold one message of each key. True if some were left for the next claim."""
        waves = [messages] if self._connected().keeps_order else _waves(messages)
        stopped: set[str | None] = set()
        closed: set[str] = set()
        deadline = time.monotonic() + _ROUND
        for wave in waves:
            if time.monotonic() > deadline:
                return True
            if stopped or closed:
                done.unrouted += [m for m in wave if m.route in closed and m.key not in stopped]
                wave = [m for m in wave if m.route not in closed and m.key not in stopped]
            for message, outcome in zip(wave, self._offer(wave), strict=True):
                if outcome.fate is Fate.CONFIRMED:
                    done.confirmed.append(message)
                elif outcome.fate is Fate.UNROUTED:
                    closed.add(message.route)
                    done.unrouted.append(message)
                else:
                    stopped.add(message.key)
                    done.failed.append(_failure(message, outcome))
        return False

    def _offer(self, messages: list[Outgoing]) -> list[Outcome]:
        if not messages:
            return []
        started = time.perf_counter()
        try:
            outcomes = self._connected().send(messages)
        except BrokerUnavailable:
            self.disconnect()
            raise
        if self._service.observer is not None:
            self._service.observer.sent(messages, outcomes, time.perf_counter() - started)
        return outcomes

    def _record(self, sql: Sql, done: Round) -> bool:
        """Write down what became of a round. True if that has made other messages ready."""
        resent = [m.seq for m in done.confirmed if m.is_resent]
        if first := [m.seq for m in done.confirmed if not m.is_resent]:
            outbox.archive(sql, self._name, first)
        if resent:
            outbox.forget(sql, self._name, resent)
        self.moved += len(done.confirmed)
        self._routed.update(message.route for message in done.confirmed)
        self._routed.difference_update(message.route for message in done.unrouted)
        if done.unrouted or done.failed:
            with sql.transaction():
                # Only the leader sets messages aside, so its memory of the unrouted ones is complete.
                if not self.leading or not registry.renew_relay(sql, self._name, self._process, LEASE):
                    self._renewed = None
                    return True
                if done.unrouted:
                    self._has_unrouted = True
                    self._unrouted.update(message.route for message in done.unrouted)
                    outbox.set_unrouted(sql, self._name, [message.seq for message in done.unrouted])
                outbox.rename(sql, self._name, done.wrong)
                for failure in done.failed:
                    outbox.fail(sql, self._name, failure)
            self._chores_at = 0.0
        keys = [m.key for m in (*done.confirmed, *done.unrouted) if m.hold is not None and m.key]
        return bool(keys and holds.release(sql, self._line, keys))

    def _chores(self, sql: Sql) -> float | None:
        """Return the seconds until a delayed message or a retry falls due."""
        now = time.monotonic()
        waits = [outbox.admit_due(sql, self._name), holds.wake_due(sql, self._line)]
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP
            waits.append(0.0 if holds.release(sql, self._line) else None)
        due = min((wait for wait in waits if wait is not None), default=None)
        self._chores_at = now + min(_CHORES, _CHORES if due is None else due)
        return due

    def disconnect(self) -> None:
        """Thread-safe; it interrupts a send."""
        publisher, self.publisher = self.publisher, None
        if publisher is not None:
            publisher.close()

    def close(self) -> None:
        self.disconnect()
        self._link.run(registry.leave_relay, self._name, self._process)


def _waves(messages: list[Outgoing]) -> list[list[Outgoing]]:
    waves: list[list[Outgoing]] = [[]]
    depths: dict[str, int] = {}
    for message in messages:
        depth = 0
        if message.key is not None:
            depth = depths[message.key] = depths.get(message.key, -1) + 1
        if depth == len(waves):
            waves.append([])
        waves[depth].append(message)
    return waves


def _failure(message: Outgoing, outcome: Outcome) -> Failure:
    attempts, error = message.attempts + 1, clean(outcome.reason or "the broker did not take it")
    if outcome.fate is Fate.NACKED:
        return Failure(
            message.seq, message.key, attempts, Reason.NACKED, error, delay=_NACKED.pause(attempts)
        )
    log.error("%r %r is a dead letter in the outbox: %s", message.type, message.id, error)
    return Failure(message.seq, message.key, attempts, Reason.REFUSED, error)
