"""Geometry for the charts, in a box of 100 by 100 that the page stretches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from dostavka.console.formats import duration, number
from dostavka.operations import Load, Point, SubscriptionStatus


class Bar(NamedTuple):
    """One interval that has a value."""

    left: float
    height: float
    caption: str


@dataclass(frozen=True)
class Chart:
    """A bar chart over time.

    Attributes:
        bars: The values that are known.
        pale_bars: Behind those, what the values may have been at most.
        width: That of one bar.
        scale: The values at the top and half way up.
        times: The times at the start, the middle and the end.
        peak: The highest value.
    """

    bars: list[Bar]
    pale_bars: list[Bar]
    width: float
    scale: tuple[str, str]
    times: tuple[str, ...]
    peak: str


def rate_chart(points: Sequence[Point]) -> Chart:
    """Messages a second."""
    return _chart(points, [point.rate or None for point in points], lambda rate: f"{number(rate)}/s")


def lag_chart(points: Sequence[Point]) -> Chart:
    """The longest wait in each interval."""
    return _chart(points, [point.lag and max(0.0, point.lag) for point in points], duration)


def backlog_chart(points: Sequence[Point], loads: Iterable[Load]) -> Chart:
    """The messages that waited. Those now at the broker are drawn pale, from when the first may have come."""
    queues = [load for load in loads if isinstance(load, SubscriptionStatus) and load.queued]
    at_most: list[float | None] = []
    for point in points:
        age = points[-1].at - point.at
        queued = sum(one.queued or 0 for one in queues if age <= timedelta(seconds=one.queued_age or 0))
        at_most.append(point.backlog + queued if queued else None)
    return _chart(points, [point.backlog or None for point in points], number, at_most, smallest_top=2)


def _chart(
    points: Sequence[Point],
    values: Sequence[float | None],
    write: Callable[[float], str],
    at_most: Sequence[float | None] = (),
    smallest_top: float = 0,
) -> Chart:
    peak = max((value for value in (*values, *at_most) if value), default=0.0)
    decade = 10.0 ** math.floor(math.log10(peak or 1))
    top = next(step * decade for step in (1, 2, 4, 6, 8, 10, 20) if step * decade >= max(peak, smallest_top))
    step = 100 / max(1, len(points))

    def bars(values: Sequence[float | None], prefix: str = "") -> list[Bar]:
        return [
            Bar(
                left=round((index + 0.12) * step, 2),
                height=round(max(1.5, 100 * value / top), 2),
                caption=f"{points[index].at:%H:%M:%S} UTC: {prefix}{write(value)}",
            )
            for index, value in enumerate(values)
            if value is not None
        ]

    return Chart(
        bars=bars(values),
        pale_bars=bars(at_most, "with those at the broker, up to "),
        width=round(step * 0.76, 2),
        scale=(write(top), write(top / 2)),
        times=tuple(f"{points[index].at:%H:%M}" for index in (0, len(points) // 2, -1) if points),
        peak=write(peak),
    )


def together(lines: Iterable[Sequence[Point]]) -> list[Point]:
    """Several series as one: the sums of their rates and backlogs, and the worst of their lags."""
    return [
        Point(
            at=points[0].at,
            messages=sum(point.messages for point in points),
            rate=sum(point.rate for point in points),
            lag=max((point.lag for point in points if point.lag is not None), default=None),
            backlog=sum(point.backlog for point in points),
        )
        for points in zip(*lines, strict=True)
    ]
