"""Geometry for the charts, in a box of 100 by 100 that the page stretches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from dostavka.console.formats import duration, number
from dostavka.operations import Point


@dataclass(frozen=True)
class Chart:
    bars: list[tuple[float, float, str]]
    """The left edge, height and caption of each interval that has a value."""
    width: float
    scale: tuple[str, str]
    """The values at the top and half way up."""
    times: tuple[str, ...]
    peak: str


def rate_chart(points: Sequence[Point]) -> Chart:
    return _chart(points, [point.rate or None for point in points], lambda rate: f"{number(rate)}/s")


def lag_chart(points: Sequence[Point]) -> Chart:
    return _chart(points, [point.lag and max(0.0, point.lag) for point in points], duration)


def _chart(points: Sequence[Point], values: list[float | None], write: Callable[[float], str]) -> Chart:
    peak = max((value for value in values if value), default=0.0)
    decade = 10.0 ** math.floor(math.log10(peak or 1))
    top = next(step * decade for step in (1, 2, 4, 6, 8, 10, 20) if step * decade >= peak)
    step = 100 / max(1, len(points))
    bars = [
        (
            round((index + 0.12) * step, 2),
            round(max(1.5, 100 * value / top), 2),
            f"{point.at:%H:%M:%S} UTC: {write(value)}",
        )
        for index, (point, value) in enumerate(zip(points, values, strict=True))
        if value is not None
    ]
    times = tuple(f"{points[index].at:%H:%M}" for index in (0, len(points) // 2, -1) if points)
    return Chart(bars, round(step * 0.76, 2), (write(top), write(top / 2)), times, write(peak))


def together(lines: Iterable[Sequence[Point]]) -> list[Point]:
    """Several series as one: the sum of their rates, and the worst of their lags."""
    return [
        Point(
            moment[0].at,
            sum(point.messages for point in moment),
            sum(point.rate for point in moment),
            max((point.lag for point in moment if point.lag is not None), default=None),
        )
        for moment in zip(*lines, strict=True)
    ]
