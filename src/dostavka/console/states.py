"""The few words and the colour that sum up a queue or a message."""

from typing import NamedTuple

from dostavka.operations import Journey, Load, OutboxStatus, Reception, SubscriptionStatus, Wait


class Badge(NamedTuple):
    text: str
    tone: str
    """bad, warn, busy, idle or good."""


_WORST_FIRST = ("bad", "warn", "busy", "idle", "good")
_STATES = {
    "handled": Badge("Handled", "good"),
    "discarded": Badge("Discarded", "idle"),
    "forgotten": Badge("Outcome not on record", "idle"),
    "not_received": Badge("Not received", "idle"),
    "dead": Badge("Dead letter", "bad"),
    "missed": Badge("Missed", "bad"),
    "blocked": Badge("Blocked", "bad"),
    "held": Badge("Held", "warn"),
    "paused": Badge("Paused", "warn"),
    "retrying": Badge("Retrying", "warn"),
    "tripped": Badge("Dependency down", "warn"),
    "unrouted": Badge("Unrouted", "warn"),
    "no_worker": Badge("No worker", "warn"),
    "no_relay": Badge("No relay", "warn"),
}


def of_wait(wait: Wait) -> Badge:
    return _STATES.get(wait.state) or Badge(wait.state.replace("_", " ").capitalize(), "busy")


def of_reception(reception: Reception) -> Badge:
    return of_wait(reception.wait) if reception.wait else _STATES[reception.state]


def of_journey(journey: Journey) -> Badge:
    badges = [of_wait(journey.wait)] if journey.wait else []
    badges += map(of_reception, journey.receptions)
    alone = Badge("Confirmed" if journey.confirmed_at else "Committed", "idle")
    return min(badges, key=lambda badge: _WORST_FIRST.index(badge.tone), default=alone)


def waiting(load: Load) -> int:
    """In the database and at the broker."""
    return load.backlog + (load.queued or 0 if isinstance(load, SubscriptionStatus) else 0)


def of_load(load: Load | None) -> Badge:
    if load is None:
        return Badge("Unavailable", "bad")
    if isinstance(load, SubscriptionStatus):
        if load.paused_at:
            return _STATES["paused"]
        if load.gap_at or load.queue_problem:
            return Badge("Gap" if load.gap_at else "Broker problem", "bad")
        if load.tripped_at:
            return _STATES["tripped"]
    if load.dead:
        return Badge(f"{load.dead:,} dead", "bad")
    if not load.processes:
        return Badge("Not running", "warn" if waiting(load) else "idle")
    if isinstance(load, OutboxStatus) and load.unrouted:
        return Badge(f"{load.unrouted:,} unrouted", "warn")
    return _STATES["retrying"] if load.retrying else Badge("Running", "good")
