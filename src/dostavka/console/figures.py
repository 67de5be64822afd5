"""The totals on a page. One that lacks a part is unknown, and never passes for the sum of the others."""

from collections.abc import Sequence
from typing import NamedTuple

from dostavka.operations import Load, SubscriptionStatus


class Figure(NamedTuple):
    value: float | None
    """If it is not known, the least that it can be."""
    is_known: bool


def waiting(loads: Sequence[Load]) -> Figure:
    """The messages in the database and at the broker."""
    subscriptions = _subscriptions(loads)
    count = sum(load.backlog for load in loads) + sum(one.queued or 0 for one in subscriptions)
    return Figure(count, not any(one.queue_problem for one in subscriptions))


def oldest(loads: Sequence[Load]) -> Figure:
    """The longest wait, in seconds. The broker does not tell the age of what it holds."""
    age = max((load.oldest_age for load in loads if load.oldest_age is not None), default=None)
    # What is still at the broker came after whatever its subscription's inbox holds.
    is_hidden = any(
        (one.queued or one.queue_problem) and one.oldest_age is None for one in _subscriptions(loads)
    )
    return Figure(age, not is_hidden)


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
    return {name: Figure(one.value, one.is_known and is_complete) for name, one in figures.items()}


def _subscriptions(loads: Sequence[Load]) -> list[SubscriptionStatus]:
    return [load for load in loads if isinstance(load, SubscriptionStatus)]
