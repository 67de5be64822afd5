"""Shares a subscription's partitions among its processes.

A process takes any partition that is free, and asks for others' while it has less than its share. An
owner hands a partition over once nothing of it is running. Leases do not expire: they end when their
process gives them up, or when `recovery` finds it dead.
"""

import math
import random
import time
from collections import defaultdict

from dostavka.handling.presence import Presence
from dostavka.handling.scheduler import Scheduler
from dostavka.store import leases
from dostavka.store.leases import Lease
from dostavka.store.records import PARTITIONS
from dostavka.store.sql import Sql

_LONGEST_HANDOVER = 1.0
"""A partition's other keys stand still during a handover, so one does not wait for a slower handler."""


class Partitions:
    """One subscription's leases, as one process sees them. Only the dispatcher's thread uses it."""

    def __init__(self, subscription: str, presence: Presence, scheduler: Scheduler) -> None:
        self.leases: dict[int, Lease] = {}
        self.mine: list[int] = []
        """Those whose messages this process may start."""
        self.is_handing_over = False
        self._name = subscription
        self._presence = presence
        self._scheduler = scheduler

    def of_others(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for partition, lease in self.leases.items():
            if lease.process != self._presence.id:
                found[lease.process].append(partition)
        return found

    def refresh(self, sql: Sql) -> None:
        """Read the leases, take the free partitions, and answer those who have asked for one."""
        me = self._presence.id
        self.leases = leases.read(sql, self._name)
        if len(self.leases) < PARTITIONS:
            leases.take(sql, self._name, me, sorted(set(range(PARTITIONS)) - self.leases.keys()))
            self.leases = leases.read(sql, self._name)
        owned = {partition for partition, lease in self.leases.items() if lease.process == me}
        wanted = {partition for partition in owned if self.leases[partition].wanted_by}
        leaving = (set(self.mine) - owned) | wanted
        self.mine = sorted(owned - wanted)
        running_since = self._scheduler.withdraw(leaving) if leaving else {}

        too_slow = time.monotonic() - _LONGEST_HANDOVER
        quiet = [partition for partition in wanted if partition not in running_since]
        slow = [partition for partition in wanted if running_since.get(partition, math.inf) < too_slow]
        if quiet:
            leases.answer(sql, self._name, me, quiet, hand_over=True)
        if slow:
            leases.answer(sql, self._name, me, slow, hand_over=False)
            self.mine = sorted(self.mine + slow)
        self.is_handing_over = len(quiet) + len(slow) < len(wanted)

    def ask_for_share(self, sql: Sql) -> bool:
        """True if it has asked for any."""
        me = self._presence.id
        if wanted := share_to_ask_for(self.leases, me, self._presence.peers(self._name)):
            leases.ask(sql, self._name, me, wanted)
        return bool(wanted)

    def give_up(self, sql: Sql) -> None:
        """Free every partition in which nothing is running."""
        self.mine = []
        running = self._scheduler.withdraw(range(PARTITIONS))
        if quiet := sorted(set(range(PARTITIONS)) - running.keys()):
            leases.release(sql, self._name, self._presence.id, quiet)


def share_to_ask_for(all_leases: dict[int, Lease], me: str, peers: dict[str, bool]) -> list[int]:
    """`peers` says of each other live process whether it is stalled, and so is due no share."""
    counts = dict.fromkeys([me, *peers], 0)
    on_offer = defaultdict(list)
    for partition, lease in all_leases.items():
        holder = lease.wanted_by or lease.process
        counts[holder] = counts.get(holder, 0) + 1
        if lease.process in peers and not lease.wanted_by:
            on_offer[lease.process].append(partition)
    for partitions in on_offer.values():
        random.shuffle(partitions)  # so that two processes seldom ask for the same ones

    share = math.ceil(PARTITIONS / (1 + sum(not is_stalled for is_stalled in peers.values())))
    wanted: list[int] = []
    while counts[me] < share and (owners := [owner for owner in on_offer if on_offer[owner]]):
        owner = max(owners, key=lambda one: (peers[one], counts[one]))
        if not peers[owner] and counts[owner] <= counts[me] + 1:
            break
        wanted.append(on_offer[owner].pop())
        counts[owner] -= 1
        counts[me] += 1
    return wanted
