"""The dispatcher: reads a subscription's messages from the partitions that this process has leased.

No other process reads those, so there is no claim for each message. Order and single effects do not rest
on the leases: a key's messages are read from the first, and each commits only by deleting its own row.
"""

import math
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConnectionLost
from dostavka.handling import recovery
from dostavka.handling.connections import ConnectionPool
from dostavka.handling.limits.allowances import Allowances
from dostavka.handling.limits.throttle import Throttle
from dostavka.handling.partitions import Partitions
from dostavka.handling.presence import Presence
from dostavka.handling.retired import RetiredTypes
from dostavka.handling.scheduler import Claim, Scheduler
from dostavka.handling.slowdowns import Slowdowns
from dostavka.handling.sweeps import Sweeps
from dostavka.store import holds, inbox, leases, registry
from dostavka.store.database import LibraryConnection
from dostavka.store.records import Delivery
from dostavka.store.sql import Sql
from dostavka.wakeups import Poll

READ_AHEAD = 512
_READ_PAST_BUSY_KEYS = 64
_READ_NEWEST = 128
_CHORES = 0.5
_SWEEP = 5.0
_STALLED_AFTER = 1.0
_GATHER_HELD_KEYS = 0.04
"""While the workers have plenty to do, retries are woken and keys released this seldom, and so many at a time."""


class Dispatcher:
    """One thread steps it. Workers call `refill`, `release_keys` and `hurry`."""

    def __init__(
        self,
        service: Declaration,
        subscription: Subscription,
        presence: Presence,
        pool: ConnectionPool,
        connection: LibraryConnection,
        allowances: Allowances,
    ) -> None:
        self.subscription = subscription
        self.name = name = subscription.queue_name
        self.presence = presence
        self.scheduler = Scheduler(subscription, presence.holds, allowances)
        self.slowdowns = Slowdowns(name)
        self.partitions = Partitions(name, presence, self.scheduler)
        self.throttle = Throttle(
            subscription, self.scheduler, self.partitions, service.backlog, self._take_in, self.refill
        )
        self.retired = RetiredTypes(service, subscription)
        self.is_paused = False
        self.is_stopping = False
        self.wake: Callable[[], object] = lambda: None
        """Has `step` called soon. Whoever steps it sets this."""
        self._service = service
        self._pool = pool
        self._connection = connection
        self._inbox = holds.inbox_table(name)
        self._poll = Poll(service.wakeups)
        self._sweeps = Sweeps(subscription, self.retired, _SWEEP)
        largest_batch = max((one.group for one in subscription.handlers if one.batch), default=0)
        self._read_ahead = max(READ_AHEAD, 2 * subscription.concurrency, 3 * largest_batch)
        self._keys_to_release: deque[Delivery] = deque()
        self._newest_at = 0.0
        self._horizon = 0
        self._has_more = False
        self._chores_at = self._retries_at = self._rest_until = self._held_keys_at = 0.0

    @property
    def is_stalled(self) -> bool:
        """Whether it could not start another message soon, so that other processes should take its share."""
        long_ago = time.monotonic() - _STALLED_AFTER
        slow_jobs = sum(job.started_at < long_ago for job in list(self.scheduler.running))
        return (
            slow_jobs >= self.subscription.concurrency or self._pool.problem is not None or self.is_stopping
        )

    @property
    def _has_room(self) -> bool:
        """Whether so few messages are left in memory that a full read is worth it."""
        return self.scheduler.runnable <= self._read_ahead // 2

    def hurry(self, sweep: bool = False) -> None:
        """Do the periodic duties in the next step, and with `sweep` also the rare ones."""
        self._chores_at = self._rest_until = 0.0
        if sweep:
            self._sweeps.hurry()
        self.wake()

    def expect_retry(self) -> None:
        """A message has begun to wait for its next attempt. That is common, and needs none of the other duties."""
        self._retries_at = self._rest_until = 0.0
        self.wake()

    def was_cut_off(self, claim: Claim) -> bool:
        """Whether the heartbeat has lapsed since. On SQLite that shows nothing: a slow handler blocks it."""
        return not self.presence.holds(claim.epoch) and not self._service.database.dialect.single_writer

    def release_keys(self, handled: list[Delivery]) -> None:
        """The keys of these messages were held, so what is parked behind them can go on."""
        self._keys_to_release.extend(handled)
        self._rest_until = 0.0
        self.wake()

    def refill(self) -> None:
        """Called after each job."""
        if self._has_more and self._has_room:
            self._has_more = False
            self.wake()
        if self.throttle.crowded_out:
            self.throttle.after_job()

    def step(self) -> float:
        """Read once. Return the seconds to wait before the next step."""
        try:
            return self._step()
        except ConnectionLost:
            self.after_lost_connection()
            raise

    def after_lost_connection(self) -> None:
        """Forget what has been read, since the next connection may reach a database that has gone back in time."""
        self.scheduler.reset(Claim(self.scheduler.claim.token, self.scheduler.claim.epoch))
        self._chores_at = 0.0

    def _step(self) -> float:
        epoch = self.presence.epoch
        if not self.presence.holds(epoch):
            return 0.05
        if epoch != self.scheduler.claim.epoch:
            # After a lapse in the heartbeat, others may have taken partitions and handled their messages.
            self.scheduler.reset(Claim(self.scheduler.claim.token, epoch))
            self._chores_at = 0.0
        if time.monotonic() >= self._chores_at:
            try:
                self._connection.run(self._chores)
            except BaseException:
                self._chores_at = 0.0  # nothing is read until they have succeeded
                raise
        sweep_at = math.inf if self._pool.problem or self.is_stopping else self._sweeps.due_at
        if time.monotonic() >= sweep_at:
            self._connection.run(self._sweep)
            sweep_at = self._sweeps.due_at
        held_keys_at = self._tend_held_keys()
        started = time.monotonic()
        if started < self._rest_until:
            return self._rest_until - started
        found = self._connection.run(self._read)
        now = time.monotonic()
        reads_on = self._has_more and self._has_room
        if not found and not reads_on and now - started > 0.005:
            # It has walked over a backlog of other keys in vain, and must not be woken to do so again at once.
            self._rest_until = now + min(3 * (now - started), 0.25)
        if reads_on:
            return 0
        next_duty_at = min(self._chores_at, held_keys_at, sweep_at)
        return max(0.0, min(self._poll.after(found), next_duty_at - now))

    def _tend_held_keys(self) -> float:
        """Wake the retries that are due, and release the keys that have gone on. Return when that is next due."""
        now = time.monotonic()
        if now < self._held_keys_at and self.scheduler.runnable > READ_AHEAD // 4:
            return self._held_keys_at
        if now >= self._retries_at or self._keys_to_release:
            self._held_keys_at = now + _GATHER_HELD_KEYS
        if now >= self._retries_at:
            self._connection.run(self._wake_retries)
        if self._keys_to_release:
            self._connection.run(self._release_keys)  # if this fails, the next sweep does it
        return self._retries_at

    def _release_keys(self, sql: Sql) -> None:
        keys_by_count = defaultdict(list)
        for _ in range(len(self._keys_to_release)):
            delivery = self._keys_to_release.popleft()
            if delivery.key:
                keys_by_count[self.throttle.released_at_once(delivery.bucket)].append(delivery.key)
        for count, keys in keys_by_count.items():
            holds.release(sql, self._inbox, keys, count)

    def _read(self, sql: Sql) -> int:
        """Return how many messages were found."""
        scheduler, mine = self.scheduler, self.partitions.mine
        if self.is_paused or not mine or self._pool.problem:
            self._has_more = False
            return 0
        if self._has_room:
            seqs, _ = scheduler.before_reading()
            found, self._has_more = inbox.ready(sql, self.name, self._read_ahead, mine, [], seqs)
            if self._has_more and self.subscription.limits and (self.throttle.has_stored or not found):
                return self._take_in(sql, found) + self._read_newest(sql)
        else:
            self._has_more = True
            seqs, lanes = scheduler.before_reading()
            has_enough_keys = len(lanes) - len(scheduler.lines.queues) >= 2 * self.subscription.concurrency
            if has_enough_keys or scheduler.lines.flowing > self._read_ahead // 2:
                return 0
            # A few busy keys fill the memory. Other keys must not wait behind their backlog.
            keys = [lane for lane in lanes if isinstance(lane, str)]
            keyless = [lane for lane in lanes if isinstance(lane, int)]
            found, _ = inbox.ready(sql, self.name, _READ_PAST_BUSY_KEYS, mine, keys, keyless)
        return self._take_in(sql, found)

    def _read_newest(self, sql: Sql) -> int:
        """It takes seconds to set a great throttled backlog aside. What arrives meanwhile need not wait for that."""
        started = time.monotonic()
        if started < self._newest_at:
            return 0
        self.throttle.has_stored = False
        _, lanes = self.scheduler.before_reading()
        found = inbox.newest_ready(sql, self.name, _READ_NEWEST, self.partitions.mine, lanes)
        self._newest_at = started + max(0.1, 3 * (time.monotonic() - started))
        return self._take_in(sql, found)

    def _take_in(self, sql: Sql, found: list[Delivery]) -> int:
        """Give messages to the scheduler, once it is on record that they may be running."""
        scheduler = self.scheduler
        if found and found[-1].seq > self._horizon:
            if not leases.move_horizon(
                sql, self.name, self.presence.id, scheduler.claim.token, found[-1].seq
            ):
                self._chores_at = 0.0
                return 0
            self._horizon = found[-1].seq
        scheduler.add(found)
        return len(found)

    def _chores(self, sql: Sql) -> None:
        now = time.monotonic()
        is_shared = bool(self.presence.peers(self.name) or self.partitions.of_others())
        self._chores_at = now + (_CHORES if is_shared else 2 * _CHORES)
        self._service.wakeups.set_served(self.name, not is_shared)

        self._check_claim(sql)
        self.is_paused = registry.is_paused(sql, self.name)
        if self.is_paused:
            self.scheduler.reset(Claim(self.scheduler.claim.token, self.scheduler.claim.epoch))
        self._share_partitions(sql)
        if not self.is_paused and self.throttle.survey(sql):
            self._chores_within(0.05)
        self.slowdowns.refresh(sql)
        if self.slowdowns.types and self.partitions.mine and not self.is_paused:
            if now >= self.slowdowns.probe_at:
                self.slowdowns.probe(sql, self.partitions.mine, self.scheduler.before_reading()[0])
            self._chores_within(self.slowdowns.probe_at - now)
        self._retries_at = 0.0

    def _wake_retries(self, sql: Sql) -> None:
        self._retries_at = math.inf  # until the next chores, or a failure in the meantime
        due = holds.wake_due(sql, self._inbox, sorted(self.slowdowns.types))
        if due is not None:
            self._retries_at = min(self._retries_at, time.monotonic() + max(due, 0.01))

    def _chores_within(self, seconds: float) -> None:
        self._chores_at = min(self._chores_at, time.monotonic() + max(seconds, 0.01))

    def _check_claim(self, sql: Sql) -> None:
        """A claim goes when the server crashes or is replaced, and when the others take this process for dead."""
        claim = self.scheduler.claim
        token, self._horizon = leases.claim_of(sql, self.name, self.presence.id)
        if token != claim.token:
            token = secrets.token_hex(8)
            leases.open_claim(sql, self.name, self.presence.id, token)
            self.scheduler.reset(Claim(token, claim.epoch))

    def _share_partitions(self, sql: Sql) -> None:
        partitions, before = self.partitions, set(self.partitions.mine)
        if self._pool.problem or self.is_stopping:
            partitions.give_up(sql)
            if self.presence.peers(self.name) and before:
                self._tell_others()
            return
        partitions.refresh(sql)
        if recovery.take_over(sql, self.subscription, self.presence, partitions.of_others()):
            partitions.refresh(sql)
        if not self.is_stalled and partitions.ask_for_share(sql):
            self._tell_others()
        if partitions.is_handing_over:
            self._chores_within(0.02)
        elif before - set(partitions.mine):
            self._tell_others()
        if set(partitions.mine) - before:
            self._sweeps.hurry()

    def _sweep(self, sql: Sql) -> None:
        # Another process, with other code, would refuse these again. So they are released only here.
        if elsewhere := self._sweeps.step(sql, self.partitions.mine):
            leases.ask(sql, self.name, self.presence.id, elsewhere)
            self._tell_others()

    def _tell_others(self) -> None:
        self._service.wakeups.signal_others(self._service.database, self.subscription.leases_signal)

    def close(self) -> None:
        """Give the partitions back, once the workers have stopped."""
        self._connection.run(self.partitions.give_up)
        self._connection.run(leases.close_claim, self.name, self.presence.id)
        if self.presence.peers(self.name):
            self._tell_others()
