"""The relay: moves committed messages from the outbox to the transport, in order per key.

A key's next message is sent only after the one before it is confirmed. So even two relays that send
the same rows can only repeat a message, never swap two, and the receipts absorb the repeats. The lease
that lets one relay of a service work at a time is there to save that waste.

Messages that no queue takes are the matter of `unrouted.py`, and those that a queue nacks of `retries.py`.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from dostavka.declarations.declaration import Declaration
from dostavka.errors import BrokerUnavailable
from dostavka.relay.lease import RENEW, Lease
from dostavka.relay.retries import FIRST_RETRY, Retries
from dostavka.relay.rounds import Round, waves
from dostavka.relay.screening import screen
from dostavka.relay.unrouted import UnroutedRoutes
from dostavka.store import holds, outbox
from dostavka.store.database import LibraryConnection
from dostavka.store.records import Outgoing
from dostavka.store.sql import Sql
from dostavka.transports.port import Fate, Outcome, Publisher, Wave
from dostavka.wakeups import Poll

CLAIM = 1000
"""The most messages that one round reads."""
_ROUND = 0.25
"""Seconds after which a round leaves the rest of its claim to the next one."""
_MOST_WAVES = 250
"""A round ends after this many waves too, if more messages wait beyond its claim."""
_CROWDING = 1 / 16
"""A key with this share of a claim may be keeping other keys out of it."""
_MOST_CLAIMS = 10
_CHORES = 0.25
_RELEASE_HOLDS = 10.0
_BETWEEN_SWEPT_PAGES = 0.1


class Relay:
    def __init__(
        self,
        service: Declaration,
        process: str,
        connection: LibraryConnection,
        connect: Callable[[], Publisher],
    ) -> None:
        self.publisher: Publisher | None = None
        self.moved = 0
        """How many messages it has sent."""
        self.notice: Callable[[list[Outgoing]], None] = lambda messages: None
        """Is shown each round's messages before they are sent."""
        self._service = service
        self._name = service.full_name
        self._queue_table = holds.outbox_table(self._name)
        self._connection = connection
        self._connect = connect
        self._poll = Poll(service.wakeups, service.relay_signal)
        self._lease = Lease(service, process, time.monotonic)
        self._unrouted = UnroutedRoutes(service, connection, self._offer, time.monotonic)
        self._retries = Retries(self._name, time.monotonic)
        self._hold_sweep = holds.Sweep(self._queue_table)
        self._chores_at = 0.0
        self._release_holds_at = 0.0

    @property
    def leading(self) -> bool:
        return self._lease.is_held

    def hurry(self) -> None:
        """Do every periodic duty in the next step."""
        self._chores_at = 0.0
        self._release_holds_at = 0.0
        self._unrouted.forget()

    def step(self) -> float:
        """Send one claim. Return the seconds to wait before the next step."""
        try:
            return self._step()
        except Exception:
            self._lease.drop()  # it runs out, and a relay in better health takes it
            raise

    def _step(self) -> float:
        self._connected()
        if not self._lead():
            time.sleep(0.05)  # a standby is woken by every commit too
            return 0.5

        # 1. Read the oldest messages. If that took so long that the lease may have lapsed, another
        #    relay may have set messages aside, which these would overtake.
        claim = self._claim()
        if self._lease.may_have_lapsed and not self._connection.run(self._lease.renew):
            return 0

        this_round = Round(has_more=claim.has_more)
        try:
            # 2. Set aside the rows that are malformed, and those that queue behind unrouted ones.
            messages = screen(claim.messages, this_round)
            messages = self._unrouted.screen(messages, this_round)
            self.notice(messages)
            # 3. Send the rest, and wait for the confirms.
            self._send(messages, this_round, claim.is_full)
        finally:
            # 4. Only now take them out of the outbox, even if the connection was lost later in the round.
            self._connection.run(self._record, this_round)

        wait = min(self._poll.after(len(messages)), FIRST_RETRY if this_round.failed else RENEW)
        if time.monotonic() >= self._chores_at:
            wait = min(wait, self._connection.run(self._chores))
        return 0 if this_round.has_more else wait

    def _connected(self) -> Publisher:
        publisher = self.publisher
        if publisher is None or publisher.is_lost:
            self.disconnect()
            self.publisher = publisher = self._connect()
        return publisher

    def _lead(self) -> bool:
        if self._lease.is_fresh:
            return True
        if self._lease.is_held and self._connection.run(self._lease.renew):
            return True
        if not self._connection.run(self._lease.take):
            return False
        self.hurry()  # another relay may have left anything behind
        return True

    def _claim(self) -> outbox.Claim:
        deadline = time.monotonic() + _ROUND
        for _ in range(_MOST_CLAIMS):
            claim = self._connection.run(outbox.claim, self._name, self._service.stored_name, CLAIM)
            # Reading parks the rows that wait behind a hold. If they filled the claim, other keys'
            # messages may lie beyond them.
            is_worth_repeating = claim.is_full and claim.blocked > CLAIM // 2
            if not is_worth_repeating or time.monotonic() > deadline:
                break
        return claim

    def _send(self, messages: list[Outgoing], this_round: Round, is_claim_full: bool) -> None:
        """Send in waves that hold one message of each key."""
        all_waves = [messages] if self._connected().keeps_order else waves(messages)
        most = _MOST_WAVES if is_claim_full else len(all_waves)
        unsent, left_over = deque(all_waves[:most]), all_waves[most:]
        failed_keys: set[str] = set()
        closed_routes: set[str] = set()
        deadline = time.monotonic() + _ROUND
        while unsent and time.monotonic() <= deadline:
            wave = unsent.popleft()
            if failed_keys or closed_routes:
                wave = [message for message in wave if message.key not in failed_keys]
                this_round.unrouted += [message for message in wave if message.route in closed_routes]
                wave = [message for message in wave if message.route not in closed_routes]
            # While all goes well, the publisher may go on by itself. An observer times each wave, though.
            may_go_on = not failed_keys and not closed_routes and self._service.observer is None
            outcomes = self._offer(wave, unsent if may_go_on else ())
            sent = list(wave)
            while len(sent) < len(outcomes):
                sent += unsent.popleft()
            for message, outcome in zip(sent, outcomes, strict=True):
                if outcome.fate is Fate.CONFIRMED:
                    this_round.confirmed.append(message)
                elif outcome.fate is Fate.UNROUTED:
                    this_round.unrouted.append(message)
                    closed_routes.add(message.route)
                else:
                    this_round.failed.append((message, outcome))
                    if message.key is not None:
                        failed_keys.add(message.key)

        if rest := [*unsent, *left_over]:
            this_round.has_more = True
            if is_claim_full:
                # A failed key has its hold already, and a closed route's messages are about to be set aside.
                next_wave = [
                    message
                    for message in rest[0]
                    if message.key not in failed_keys and message.route not in closed_routes
                ]
                this_round.crowding = _crowding(next_wave, messages)

    def _offer(self, messages: list[Outgoing], then: Sequence[Wave] = ()) -> list[Outcome]:
        if not messages:
            return []
        started = time.perf_counter()
        try:
            outcomes = self._connected().send(messages, then)
        except BrokerUnavailable:
            self.disconnect()
            raise
        if self._service.observer is not None:
            self._service.observer.sent(messages, outcomes, time.perf_counter() - started)
        return outcomes

    def _record(self, sql: Sql, this_round: Round) -> None:
        """Write down what became of a round."""
        if originals := [message for message in this_round.confirmed if not message.is_copy]:
            outbox.archive(sql, self._name, originals)
        if copies := [message for message in this_round.confirmed if message.is_copy]:
            outbox.forget(sql, self._name, copies)
        self.moved += len(this_round.confirmed)
        self._unrouted.learn(this_round)
        if self._retries.learn(this_round):
            self._chores_at = 0.0

        if this_round.unrouted or this_round.failed or this_round.crowding:
            with sql.transaction():
                # Only the leader sets messages aside, so its memory of the unrouted ones is complete.
                if not self._lease.is_held or not self._lease.renew(sql):
                    this_round.has_more = True
                    return
                self._set_aside(sql, this_round)

        settled = (*this_round.confirmed, *this_round.unrouted)
        held_keys = {message.key for message in settled if message.key and message.hold is not None}
        if held_keys and holds.release(sql, self._queue_table, list(held_keys)):
            this_round.has_more = True

    def _set_aside(self, sql: Sql, this_round: Round) -> None:
        if this_round.unrouted:
            outbox.set_unrouted(sql, self._name, [message.seq for message in this_round.unrouted])
        outbox.rename(sql, self._name, this_round.malformed)
        self._retries.record(sql, this_round.failed)
        # A hold on a crowding key's next message parks the key's later ones, which clears the way.
        for message in this_round.crowding:
            holds.hold(sql, self._queue_table, message.key, message.seq)

    def _chores(self, sql: Sql) -> float:
        """Make delayed messages and retries ready when they are due. Return the seconds to wait."""
        now = time.monotonic()
        waits = [RENEW, outbox.admit_due(sql, self._name), self._retries.wake_due(sql)]
        if now >= self._release_holds_at or self._hold_sweep.is_under_way:
            # An operator may have discarded a dead letter and died before lifting its hold.
            self._release_holds_at = now + _RELEASE_HOLDS
            if self._hold_sweep.step(sql):
                waits.append(0.0)
            elif self._hold_sweep.is_under_way:
                waits.append(_BETWEEN_SWEPT_PAGES)
        wait = min(wait for wait in waits if wait is not None)
        self._chores_at = now + min(wait, _CHORES)
        return wait

    def disconnect(self) -> None:
        """Thread-safe; it interrupts a send."""
        publisher, self.publisher = self.publisher, None
        if publisher is not None:
            publisher.close()

    def close(self) -> None:
        self.disconnect()
        self._connection.run(self._lease.give_up)


def _crowding(next_wave: list[Outgoing], claimed: list[Outgoing]) -> list[Outgoing]:
    """The next message of each key that takes up much of the claim."""
    counts = Counter(message.key for message in claimed)
    return [message for message in next_wave if message.key and counts[message.key] > CLAIM * _CROWDING]
