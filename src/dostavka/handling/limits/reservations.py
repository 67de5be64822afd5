"""Reserves starts and places in the database, for any number of buckets in one transaction.

Starts lie on one time line, `spacing` apart, and a process reserves the next few. It must use each soon
after its time, or many could be used at once. But where the rate is high, all processes together may keep
a twentieth of a second's starts for later. So a generous limit costs a round trip only now and then.

Places are divided evenly among the processes that want them. Those that nobody wants are shared out too,
so that a generous limit costs no round trips at all until somebody is short.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dostavka.handling.limits.allowances import Allowance, Allowances, Start
from dostavka.handling.limits.throttle import Demand
from dostavka.handling.presence import Presence, Silence
from dostavka.store import limits
from dostavka.store.limits import Holder, Pace
from dostavka.store.sql import Sql

LATE = 0.05
"""How long after its time a start may be used, and so by how much a second may exceed the rate."""
HORIZON = 0.5
"""No start is reserved further ahead, since it would be lost with its process."""
TURN = 1.0
"""With more processes than places, one that has had a place for this long gives it to the next."""
_ASK_FOR_PLACES_EVERY = 0.05
_FEWEST_KEPT = 4
_FIRST_CHUNK = 16
_LARGEST_CHUNK = 1000


@dataclass(slots=True)
class _Grant:
    """What an allowance gets once the transaction has committed. Times are by the database's clock."""

    allowance: Allowance
    paused_until: float
    is_paused: bool
    ask_at: float = -math.inf
    starts: list[float] = field(default_factory=list)
    chunk: int = 0
    holder: Holder | None = None
    places: float = math.inf


class Reservations:
    """Only the limiter's thread uses it."""

    def __init__(self, service: str, allowances: Allowances, presence: Presence, concurrency: int) -> None:
        """`concurrency` is the most limited handlers that this process could run at once."""
        self.peers: set[str] = set()
        """The other live processes that run limited handlers."""
        self._service = service
        self._allowances = allowances
        self._presence = presence
        self._concurrency = concurrency

    def is_owed(self, allowance: Allowance, now: float) -> bool:
        """Whether the other processes need to hear from this one."""
        is_time = now >= allowance.ask_for_places_at
        return (
            allowance.has_unwritten_pause
            or allowance.has_surplus
            or allowance.is_contended
            or (allowance.is_short and is_time)
        )

    def is_wanted(self, allowance: Allowance, demand: Demand, now: float) -> bool:
        """Whether a reservation could let more messages start."""
        if now < allowance.ask_at:
            return False
        if not allowance.is_granted:
            return demand.messages > 0
        if demand.messages and self.lacks_places(allowance) and now >= allowance.ask_for_places_at:
            return True
        return self._starts_to_ask_for(allowance, demand, allowance.places) > 0

    def lacks_places(self, allowance: Allowance) -> bool:
        """Whether all of its places are in use, and it could have more."""
        most = min(allowance.all_places or 0, self._concurrency)
        return allowance.running >= allowance.places and allowance.places < most

    def _may_keep(self, allowance: Allowance) -> int:
        """How many starts this process may have that do not lapse. 0 if that would be too few to help."""
        share = int(LATE / allowance.spacing / (1 + len(self.peers)))
        return share if share >= _FEWEST_KEPT else 0

    def _starts_to_ask_for(self, allowance: Allowance, demand: Demand, places: float) -> int:
        left = len(allowance.starts)
        if not allowance.spacing or left > allowance.chunk // 2:
            return 0
        if may_keep := self._may_keep(allowance):
            chunk = max(_FIRST_CHUNK, demand.messages, 2 * allowance.chunk)
            return max(0, min(chunk, _LARGEST_CHUNK, may_keep * 2 // 3, may_keep - left))
        if allowance.running >= places:
            return 0  # they would lapse, while another process could have used them
        # Enough to last for a round trip.
        return max(0, min(demand.messages - left, math.ceil(LATE / 2 / allowance.spacing)))

    def reserve(self, sql: Sql, demands: Mapping[Allowance, Demand]) -> None:
        grants, paces, holders = [], [], []
        with sql.transaction():
            now, rows = limits.lock(sql, self._service, [one.bucket for one in demands])
            offset = self._allowances.clock() - now
            others = self._holders(sql, [one.bucket for one in demands if one.all_places])
            for allowance, demand in demands.items():
                pace, before = Pace(**vars(rows[allowance.bucket])), others.get(allowance.bucket, [])
                with self._allowances.lock:
                    grant = self._grant(allowance, demand, pace, before, now, offset)
                grants.append(grant)
                if pace != rows[allowance.bucket]:
                    paces.append(pace)
                if grant.holder is not None and grant.holder not in before:
                    holders.append(grant.holder)
            limits.write_paces(sql, self._service, paces)
            limits.write_holders(sql, self._service, holders)
        with self._allowances.lock:
            for grant in grants:
                self._apply(grant, offset)

    def _holders(self, sql: Sql, buckets: list[str]) -> dict[str, list[Holder]]:
        """Without the dead. A frozen process may wake and go on, so it keeps its places, but gets no more."""
        found = limits.holders(sql, self._service, buckets)
        processes = {holder.process for group in found.values() for holder in group}
        silent = self._presence.silent(sql, sorted(processes - self.peers - {self._presence.id}))
        dead = {process for process, silence in silent.items() if silence is Silence.DEAD}
        for process in dead:
            limits.free_places(sql, self._service, process, buckets)
        return {
            bucket: [
                replace(holder, wanted=holder.held) if holder.process in silent else holder
                for holder in group
                if holder.process not in dead
            ]
            for bucket, group in found.items()
        }

    def _grant(
        self,
        allowance: Allowance,
        demand: Demand,
        pace: Pace,
        holders: list[Holder],
        now: float,
        offset: float,
    ) -> _Grant:
        """Changes `pace` to what should be written."""
        if allowance.has_unwritten_pause:
            pace.paused_until = max(pace.paused_until, allowance.paused_until - offset)
        grant = _Grant(allowance, pace.paused_until, is_paused=pace.paused_until > now)
        next_start = self._next_start(allowance, pace, now)
        if grant.is_paused:
            grant.ask_at = pace.paused_until
        elif next_start > now + HORIZON:
            # At random, so that it is not always the same process that comes back first.
            grant.ask_at = next_start - HORIZON * random.uniform(0.5, 0.95)
        must_wait = grant.ask_at > now

        if allowance.all_places is not None:
            more = 0 if must_wait and not allowance.starts else demand.could_run
            self._grant_places(grant, allowance.all_places, allowance.running + more, holders, now)
        if not must_wait and (chunk := self._starts_to_ask_for(allowance, demand, grant.places)):
            grant.chunk = chunk
            grant.starts = [next_start + number * allowance.spacing for number in range(chunk)]
            pace.last_start = grant.starts[-1]
        if grant.starts or allowance.has_unwritten_pause:
            pace.expires_at = max(pace.last_start + allowance.spacing, pace.paused_until)
        return grant

    def _next_start(self, allowance: Allowance, pace: Pace, now: float) -> float:
        if not allowance.spacing:
            return now
        # A start that lapsed unused is had again, unless another has been reserved after it.
        is_last = abs(pace.last_start - allowance.last_reserved) < allowance.spacing / 2
        if allowance.last_has_lapsed and is_last:
            return now
        if pace.last_start > now + 2 * HORIZON:  # the database's clock has been set back
            pace.last_start = now
        return max(now, pace.last_start + allowance.spacing)

    def _grant_places(
        self, grant: _Grant, total: int, wanted: int, holders: list[Holder], now: float
    ) -> None:
        allowance, me = grant.allowance, self._presence.id
        others = [holder for holder in holders if holder.process != me]
        since = next((one.since for one in holders if one.process == me and one.wanted), now)
        mine = Holder(allowance.bucket, me, allowance.held, wanted, since)
        shares = divide_places(total, [mine, *others])
        is_anyone_left_out = any(one.wanted and not shares[one.process] for one in others)
        has_had_turn = allowance.held and self._allowances.clock() - allowance.holding_since > TURN
        if is_anyone_left_out and has_had_turn and shares[me]:
            mine.since = now
            shares = divide_places(total, [mine, *others])

        spare = (total - sum(shares.values())) // (1 + max(len(self.peers), len(others)))
        free = total - sum(holder.held for holder in others)
        grant.places = places = max(0, min(shares[me] + spare, free, self._concurrency))
        # Fewer places hold at once, since the others may take them as soon as this commits. More must wait.
        allowance.places = min(allowance.places, places)
        mine.held = max(places, allowance.running)
        if not allowance.held:
            allowance.holding_since = self._allowances.clock()
        allowance.held = max(allowance.held, mine.held)  # the commit's outcome may never be known
        grant.holder = mine

    def _apply(self, grant: _Grant, offset: float) -> None:
        allowance, now = grant.allowance, self._allowances.clock()
        allowance.is_contended = False
        if (holder := grant.holder) is not None:
            allowance.places, allowance.held = grant.places, holder.held
            allowance.is_short = holder.held < min(holder.wanted, allowance.all_places or 0)
            allowance.ask_for_places_at = now + _ASK_FOR_PLACES_EVERY
        if allowance.has_unwritten_pause and allowance.paused_until > grant.paused_until + offset + 1e-3:
            return  # a handler has paused it during the transaction
        allowance.has_unwritten_pause = False
        if grant.is_paused:
            allowance.pause(grant.paused_until + offset)
            return
        allowance.is_granted, allowance.ask_at = True, grant.ask_at + offset
        if grant.starts:
            lifetime = math.inf if self._may_keep(allowance) else LATE * max(1.0, allowance.spacing)
            allowance.starts += [Start(at + offset, max(at + offset, now) + lifetime) for at in grant.starts]
            allowance.chunk, allowance.last_reserved = grant.chunk, grant.starts[-1]
            allowance.last_has_lapsed = False


def divide_places(total: int, holders: list[Holder]) -> dict[str, int]:
    """Evenly, and to nobody more than it wants. Those that have waited longest get what does not divide."""
    queue = sorted(holders, key=lambda holder: (holder.since, holder.process))
    shares = {holder.process: 0 for holder in queue}
    left = total
    while left and (short := [holder for holder in queue if shares[holder.process] < holder.wanted]):
        each = max(1, left // len(short))
        for holder in short:
            given = min(each, holder.wanted - shares[holder.process], left)
            shares[holder.process] += given
            left -= given
    return shares
