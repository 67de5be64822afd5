"""Puts work back in motion: a silent process's partitions, and dead letters that this process can read."""

import logging
from collections import defaultdict

from pydantic_core import from_json

from dostavka.declarations.subscription import Subscription
from dostavka.errors import Superseded
from dostavka.handling.policy import Action, History, Outcome, decide
from dostavka.handling.presence import Presence, Silence
from dostavka.handling.reports import failure_of
from dostavka.intake.arrivals import unpack
from dostavka.store import dropped, inbox, leases
from dostavka.store.records import Reason
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_CRASHED = "its process died while no other handler was running"


def take_over(sql: Sql, subscription: Subscription, presence: Presence, owners: dict[str, list[int]]) -> bool:
    """Free the partitions of those owners that have fallen silent. True if any were freed."""
    name, freed = subscription.queue_name, False
    for process, silence in presence.silent(sql, list(owners)).items():
        partitions = owners[process]
        if silence is Silence.DEAD:
            freed |= _after_death(sql, subscription, process, partitions)
            continue
        # It may only be slow, and wake to commit what it has begun. So those partitions wait for it.
        begun = {delivery.partition for delivery in leases.maybe_running(sql, name, process, partitions)}
        if others := sorted(set(partitions) - begun):
            freed |= leases.release(sql, name, process, others) > 0
    return freed


def _after_death(sql: Sql, subscription: Subscription, process: str, partitions: list[int]) -> bool:
    name = subscription.queue_name
    with sql.transaction():
        if not leases.release(sql, name, process, partitions):
            return False  # another process was quicker
        suspects = defaultdict(list)
        for delivery in leases.maybe_running(sql, name, process, partitions):
            handler = subscription.handler_of(delivery.type)
            history = History(attempts=delivery.attempts, suspicion=delivery.suspicion)
            decision = decide(Outcome.PROCESS_DIED, history, handler.retry)
            if decision.action is Action.SUSPECT:
                suspects[decision.suspicion].append(delivery)
                continue
            _, delivery.properties = inbox.content(sql, name, delivery)  # they say if a schedule wrote it
            inbox.fail(sql, name, delivery, failure_of(delivery, handler, decision, _CRASHED))
            log.error(
                "%s: %r %r killed its process on attempt %d",
                name,
                delivery.type,
                delivery.id,
                decision.attempts,
            )
        for suspicion, deliveries in suspects.items():
            inbox.set_suspicion(sql, name, deliveries, suspicion)
        leases.close_claim(sql, name, process)
        sql.dialect.flush(sql, process)
    log.warning("%s: took over the work of a process that died", name)
    return True


class RefusedMessages:
    """The dead letters that some version of the code could not read."""

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._unreadable: set[tuple[int, str]] = set()
        """The numbers and ids of those that this process cannot read either, as far as this sweep has come."""
        self._unreadable_before: set[tuple[int, str]] = set()
        self._elsewhere: set[int] = set()
        """The partitions that this sweep has already asked for."""

    def begin_sweep(self) -> None:
        self._unreadable_before, self._unreadable, self._elsewhere = self._unreadable, set(), set()

    def is_new(self, letter: inbox.Refused) -> bool:
        """Whether `release_readable` would have to decode it."""
        is_known = (letter.seq, letter.id) in self._unreadable_before
        return not is_known and letter.partition not in self._elsewhere

    def release_readable(self, sql: Sql, letters: list[inbox.Refused], partitions: list[int]) -> list[int]:
        """Release those in these partitions that this process can read. Return the partitions of the others."""
        subscription, name = self._subscription, self._subscription.queue_name
        released, elsewhere = 0, set()
        for letter in letters:
            seq, reason, partition = letter.seq, letter.reason, letter.partition
            identity = seq, letter.id
            if identity in self._unreadable_before:
                self._unreadable.add(identity)
            if not self.is_new(letter):
                continue
            if not self._can_read(sql, seq):
                self._unreadable.add(identity)
            elif reason == Reason.UNREADABLE:
                released += readmit(sql, subscription, seq, "released")
                self._unreadable.add(identity)  # in case it is still there
            elif partition in partitions:
                released += inbox.revive(sql, name, seq, "released")
            else:
                elsewhere.add(partition)
                self._elsewhere.add(partition)
        if released:
            log.info("%s: released %d dead letters that this version can read", name, released)
        return sorted(elsewhere)

    def _can_read(self, sql: Sql, seq: int) -> bool:
        try:
            body, stored = inbox.dead_content(sql, self._subscription.queue_name, seq)
        except Superseded:
            return False
        properties = from_json(stored)
        try:
            self._subscription.reader.decode(body, properties)
        except Exception:  # the application's validators and upcasters can raise anything
            return False
        return "undecodable" not in properties


def readmit(sql: Sql, subscription: Subscription, seq: int, event: str) -> bool:
    """Receive an unreadable dead letter again, if it can now be identified, so that it gets a true receipt."""
    name = subscription.queue_name
    try:
        body, stored = inbox.dead_content(sql, name, seq)
    except Superseded:
        return False
    properties = from_json(stored)
    properties.pop("undecodable", None)
    arrivals, skipped = unpack(subscription, body, properties)
    if any(arrival.reason and arrival.body == body for arrival in arrivals):
        return False
    with sql.transaction():
        if not inbox.remove_dead(sql, name, seq, event):
            return False
        inbox.receive(sql, name, arrivals)
        if skipped:
            dropped.add(sql, name, skipped)
    return True
