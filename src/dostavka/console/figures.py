"""The totals on a page. One that lacks a part is unknown, and never passes for the sum of the others."""

from collections.abc import Sequence
from typing import NamedTuple

from dostavka.operations import Load, SubscriptionStatus


class Figure(NamedTuple):
    """A number on a page.

    Attributes:
        value: The number. If it is not known, the least that it can be.
        is_known: Whether every part of it could be read.
        is_upper_bound: Whether the true number may be smaller.
    """

    value: float | None
    is_known: bool
    is_upper_bound: bool = False


def waiting(loads: Sequence[Load]) -> Figure:
    """The messages in the database and at the broker."""
    subscriptions = _subscriptions(loads)
    count = sum(load.backlog for load in loads) + sum(one.queued or 0 for one in subscriptions)
    return Figure(count, not any(one.queue_problem for one in subscriptions))


def oldest(loads: Sequence[Load]) -> Figure:
    """The longest wait, in seconds. Of a wait at the broker, only the most that it can be is known."""
    age = max((load.oldest_age for load in loads if load.oldest_age is not None), default=None)
    # What is still at the broker came after whatever its subscription's inbox holds.
    with_empty_inbox = [one for one in _subscriptions(loads) if one.oldest_age is None]
    if any(one.queue_problem for one in with_empty_inbox):
        return Figure(age, is_known=False)
    at_broker = max((one.queued_age for one in with_empty_inbox if one.queued_age is not None), default=None)
    if at_broker is not None and at_broker >= (age or 0):
        return Figure(at_broker, is_known=True, is_upper_bound=True)
    return Figure(age, is_known=True)


def totals(loads: Sequence[Load], is_complete: bool) -> dict[str, Figure]:
    """The figures at the top of a page. `is_complete` says whether every service answered."""
    figures = {
        "waiting": waiting(loads),
        "oldest": oldest(loads),
        "handled": Figure(sum(one.rate for one in _subscriptions(loads)), True),
        "retrying": Figure(sum(load.retrying for load in loads), True),
        "dead": Figure(sum(load.dead for load in loads), True),
        "held": Figure(sum(load.held_keys for load in loads), True),
    }
    if is_complete:
        return figures
    return {name: Figure(None if one.is_upper_bound else one.value, False) for name, one in figures.items()}


def _subscriptions(loads: Sequence[Load]) -> list[SubscriptionStatus]:
    return [load for load in loads if isinstance(load, SubscriptionStatus)]
