"""The dispatcher: claims keys of one subscription for this process's workers.

A claim is a key with its first messages, written on the subscription's board by compare-and-set. No
other process takes that key while the claimant lives. The claim is also the evidence, after a crash,
of what the process may have been running. Order does not rest on it: a key's messages are read from
the first, and each commits only by deleting its own row.
"""

import logging
import math
import threading
import time

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.handling import recovery
from dostavka.handling.breaker import KEYS, Breaker
from dostavka.handling.presence import Presence
from dostavka.handling.scheduler import Group, Scheduler
from dostavka.store import holds, inbox, registry
from dostavka.store.database import Link
from dostavka.store.records import Delivery
from dostavka.store.registry import Board
from dostavka.store.sql import Sql
from dostavka.wakeups import Poll

log = logging.getLogger("dostavka")

_CHORES = 0.5
_SWEEP = 5.0
_PROBE_CHOICE = 1000


class Dispatcher:
    def __init__(
        self, service: Declaration, subscription: Subscription, presence: Presence, link: Link
    ) -> None:
        self.subscription = subscription
        self.presence = presence
        self.concurrency = 1 if service.database.dialect.single_writer else subscription.concurrency
        self.scheduler = Scheduler(subscription, self.concurrency)
        self.bell = threading.Event()
        self.board = Board(-1, False, False, {})
        self.moved = 0
        self._name = subscription.queue_name
        self._line = holds.inbox_line(self._name)
        self._service = service
        self._wakeups = service.wakeups
        self._link = link
        self._poll = Poll(service.wakeups)
        self._breaker = Breaker()
        self._unreadable: set[int] = set()
        self._more = False
        self._shared = False
        self.hurry()

    def hurry(self) -> None:
        """Do every periodic duty in the next step."""
        self._chores_at = self._sweep_at = self._breaker.probe_at = 0.0

    def finished(self, group: Group) -> None:
        """Called by a worker when its transaction has ended."""
        self.scheduler.done(group)
        if self._service.observer is not None:
            self._service.observer.finished(self._name, group.handled, group.failed)
        urgent = group.lost or bool(group.failed)
        self.moved += len(group.handled)
        urgent = self._breaker.note(group, self.board.tripped) or urgent
        if urgent:
            self._chores_at = 0.0
        if urgent or ((self._more or self._shared) and self.scheduler.room()):
            self.bell.set()

    def step(self) -> float:
        """Claim once. Return the seconds to wait before the next step."""
        epoch = self.presence.epoch
        if epoch != self.scheduler.epoch or not self.presence.holds(epoch):
            self.scheduler.clear(epoch)
            if not self.presence.holds(epoch):
                return 0.05
        started = time.monotonic()
        found = self._link.run(self._step)
        if found is None or (self._more and self.scheduler.room() and (found or not self._shared)):
            return 0
        now = time.monotonic()
        if not found and (self._shared or self.scheduler.starved) and now - started > 0.01:
            # It has walked over a backlog of busy keys in vain, and must not be woken to do so again at once.
            time.sleep(min(2 * (now - started), 0.25))
        return max(0.0, min(self._poll.after(found), self._chores_at - now))

    def _step(self, sql: Sql) -> bool | None:
        """Whether anything was claimed; None if another process changed the board first."""
        if time.monotonic() >= self._chores_at:
            self._chores(sql)
        elif self._shared:
            self._read_board(sql)
        self.scheduler.shed()
        mine = self.scheduler.mine()
        found = self._candidates(sql, mine)
        if not self._claim(sql, mine, found):
            self._read_board(sql)
            return None
        self.scheduler.add(found)
        return bool(found)

    def _candidates(self, sql: Sql, mine: list[Delivery]) -> list[Delivery]:
        board = self.board
        if board.paused or (board.tripped and (mine or time.monotonic() < self._breaker.probe_at)):
            self._more = False
            return []
        room = _PROBE_CHOICE if board.tripped else self.scheduler.room()
        if not room:
            self._more = True
            return []
        others = [claim for process, claim in board.claims.items() if process != self.presence.id]
        keys = [key for claimed, _ in others for key in claimed]
        seqs = [seq for _, claimed in others for seq in claimed] + [delivery.seq for delivery in mine]
        busy = list({delivery.key for delivery in mine if delivery.key}) if self.scheduler.starved else []
        found, self._more = inbox.ready(sql, self._name, room, keys + busy, seqs)
        if board.tripped:
            if not found and not self._more:
                inbox.hasten(sql, self._name)
                found = inbox.ready(sql, self._name, room, keys, seqs)[0]
            self._more = False
            return self._breaker.probe(found)
        if peers := self.presence.peers(self._name):
            # Take no more than a fair share of the keys in sight, or a few busy keys would all stay here.
            lanes = list(dict.fromkeys(delivery.lane for delivery in mine + found))
            share = max(math.ceil((len(lanes) + len(keys)) / (peers + 1)), len({one.lane for one in mine}))
            if self.scheduler.starved or len(mine) < self.concurrency:
                share = max(share, len({one.lane for one in mine}) + 1)
            if share < len(lanes):
                self._more, taken = True, set(lanes[:share])
                found = [delivery for delivery in found if delivery.lane in taken]
        return found

    def _claim(self, sql: Sql, mine: list[Delivery], found: list[Delivery]) -> bool:
        """Write what this process holds, unless that only shrinks a claim which nobody waits for."""
        me, claims = self.presence.id, dict(self.board.claims)
        before = claims.pop(me, None)
        if held := mine + found:
            claims[me] = list({one.key for one in held if one.key}), [one.seq for one in held]
        shrunk = before is not None and (not held or (self._shared and len(held) < len(before[1])))
        return not (found or shrunk) or registry.write_claims(sql, self._name, self.board, claims)

    def _read_board(self, sql: Sql) -> None:
        before, board = self.board, registry.read_board(sql, self._name)
        self.board, me = board, self.presence.id
        if board.tripped != before.tripped:
            self._breaker.reset()
        if board.paused or (board.tripped and not before.tripped) or me not in board.claims:
            self.scheduler.clear(self.scheduler.epoch)
        self._shared = bool(self.presence.peers(self._name) or board.claims.keys() - {me})
        if self._shared:
            self._wakeups.served.discard(self._name)
        else:
            self._wakeups.served.add(self._name)

    def _chores(self, sql: Sql) -> None:
        now = time.monotonic()
        self._chores_at = now + (_CHORES if self._shared else 2 * _CHORES)
        if (tripped := self._breaker.change()) is not None:
            registry.set_tripped(sql, self._name, tripped)
            if tripped:
                log.error(
                    "%s pauses and probes: %d keys have failed twice with no success between",
                    self._name,
                    KEYS,
                )
            else:
                log.info("%s resumes: a message has succeeded", self._name)
        self._read_board(sql)
        for process in self.presence.dead(sql, list(self.board.claims.keys() - {self.presence.id})):
            recovery.take_over(sql, self.subscription, self.board, process)
            self._read_board(sql)
            self._sweep_at = 0.0
        if now >= self._sweep_at:
            holds.release(sql, self._line)
            recovery.release_readable(sql, self.subscription, self._unreadable)
            self._sweep_at = now + min(max(_SWEEP, 20 * (time.monotonic() - now)), 3 * _SWEEP)
        if (due := holds.wake_due(sql, self._line)) is not None:
            self._chores_at = min(self._chores_at, now + max(due, 0.01))
        if self.board.tripped and self._breaker.probe_at > now:
            self._chores_at = min(self._chores_at, self._breaker.probe_at)

    def close(self) -> None:
        """Give back the claim, once the workers have stopped. One that is still running keeps its own."""
        self.scheduler.clear(self.scheduler.epoch)
        self._link.run(self._give_back)

    def _give_back(self, sql: Sql) -> None:
        while True:
            self._read_board(sql)
            self._shared = True
            if self._claim(sql, self.scheduler.mine(), []):
                return
