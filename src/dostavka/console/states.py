"""The few words and the colour that sum up a queue or a message."""

from collections.abc import Iterable
from typing import NamedTuple

from dostavka.console import figures
from dostavka.operations import (
    Journey,
    Load,
    OutboxStatus,
    Reception,
    ScheduleStatus,
    SubscriptionStatus,
    Wait,
)


class Badge(NamedTuple):
    """A few words in a coloured label.

    Attributes:
        text: The words.
        tone: bad, warn, busy, idle or good.
    """

    text: str
    tone: str


_WORST_FIRST = ("bad", "warn", "busy", "idle", "good")
_STATES = {
    "handled": Badge("Handled", "good"),
    "discarded": Badge("Discarded", "idle"),
    "forgotten": Badge("Outcome not on record", "idle"),
    "not_received": Badge("Not received", "idle"),
    "dead": Badge("Dead letter", "bad"),
    "missed": Badge("Missed", "bad"),
    "blocked": Badge("Blocked", "bad"),
    "stalled": Badge("Stalled", "bad"),
    "held": Badge("Held", "warn"),
    "paused": Badge("Paused", "warn"),
    "retrying": Badge("Retrying", "warn"),
    "throttled": Badge("Throttled", "busy"),
    "deferred": Badge("Asked to wait", "busy"),
    "tripped": Badge("Dependency down", "warn"),
    "unrouted": Badge("Unrouted", "warn"),
    "no_worker": Badge("No worker", "warn"),
    "no_relay": Badge("No relay", "warn"),
}


def of_wait(wait: Wait) -> Badge:
    """Why a message waits."""
    return _STATES.get(wait.state) or Badge(wait.state.replace("_", " ").capitalize(), "busy")


def of_reception(reception: Reception) -> Badge:
    """A message's state in one subscription."""
    if reception.was_refused:
        return Badge("Refused", "idle")
    return of_wait(reception.wait) if reception.wait else _STATES[reception.state]


def of_sending(journey: Journey) -> Badge:
    """A message's state at its producer."""
    if journey.wait:
        return of_wait(journey.wait)
    return Badge("Confirmed", "good") if journey.confirmed_at else Badge("No record here", "idle")


def of_journey(journey: Journey) -> Badge:
    """The worst of a message's states anywhere."""
    badges = [of_wait(journey.wait)] if journey.wait else []
    badges += map(of_reception, journey.receptions)
    return worst(badges) if badges else Badge("Confirmed" if journey.confirmed_at else "Committed", "idle")


def of_schedule(schedule: ScheduleStatus) -> Badge:
    """How a schedule is doing."""
    if schedule.problem is None:
        return Badge("Running", "good") if schedule.running else Badge("Removed", "idle")
    if schedule.failed:
        return Badge("Failing", "bad")
    return Badge("Overdue", "bad") if schedule.overdue else Badge("Not running", "warn")


def worst(badges: Iterable[Badge]) -> Badge:
    """The badge that most needs attention."""
    return min(badges, key=lambda badge: _WORST_FIRST.index(badge.tone))


def of_load(load: Load) -> list[Badge]:
    """Everything that is wrong with a queue, so that one problem never hides another."""
    badges = []
    if isinstance(load, SubscriptionStatus):
        if load.paused_at:
            badges.append(_STATES["paused"])
        if load.waiting_advice:
            badges.append(Badge("Waits for history", "warn"))
        if load.stalled_for and load.processes:
            badges.append(_STATES["stalled"])
        if load.gap_at:
            badges.append(Badge("Gap", "bad"))
        if load.queue_problem:
            badges.append(Badge("Broker problem", "bad"))
        if load.tripped_at:
            badges.append(_STATES["tripped"])
    if isinstance(load, OutboxStatus):
        if load.relay_problem:
            badges.append(_STATES["blocked"])
        if load.unrouted:
            badges.append(Badge(f"{load.unrouted:,} unrouted", "warn"))
    if load.dead:
        badges.append(Badge(f"{load.dead:,} dead", "bad"))
    if not load.processes:
        badges.append(Badge("Not running", "warn" if figures.waiting([load]).value else "idle"))
    if load.busy:
        badges.append(Badge("Busy", "busy"))
    if isinstance(load, SubscriptionStatus) and load.throttled:
        badges.append(_STATES["throttled"])
    if load.retrying:
        badges.append(_STATES["retrying"])
    return badges or [Badge("Running", "good")]
