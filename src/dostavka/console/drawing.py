"""Geometry for the charts and the map, in a box of 100 by 100 that the page stretches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from dostavka.console.formats import duration, number
from dostavka.operations import Point, ServiceMap

Place = tuple[str, str | None]
"""A service, and one of its subscriptions or None for its outbox."""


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


@dataclass(frozen=True)
class Diagram:
    """Three columns, each of rows of equal height, and the wires between them."""

    producers: list[str | None]
    """None stands for the senders that this console does not show."""
    types: list[tuple[str, bool]]
    """Each type, and whether a subscription here takes it."""
    subscriptions: list[Place]
    sent: list[tuple[str, str | None]]
    """Each wire's path, and its producer."""
    taken: list[tuple[str, Place]]


def diagram(found: ServiceMap) -> Diagram:
    spaces = {one.name: one.namespace for one in found.services}
    flows = [((spaces[flow.producer or flow.service or ""], flow.type), flow) for flow in found.flows]
    sent = dict.fromkeys((flow.producer, kind) for kind, flow in flows)
    taken = dict.fromkeys((kind, (flow.service, flow.subscription)) for kind, flow in flows if flow.service)
    senders = {name for name, _ in sent} | {one.name for one in found.services if not one.subscriptions}
    producers = [name for name in (*spaces, None) if name in senders]
    kinds = sorted({kind for kind, _ in flows})
    places: list[Place] = [(one.name, name) for one in found.services for name in one.subscriptions]
    # Each node moves level with the middle of its neighbours, so that few wires cross.
    for _ in range(3):
        kinds = sorted(
            kinds,
            key=lambda kind: (
                _middle(producers, [name for name, each in sent if each == kind]),
                _middle(places, [place for each, place in taken if each == kind]),
            ),
        )
        places = sorted(
            places, key=lambda place: _middle(kinds, [kind for kind, each in taken if each == place])
        )
    return Diagram(
        producers,
        [(kind[1], any(each == kind for each, _ in taken)) for kind in kinds],
        places,
        [(_wire(producers, name, kinds, kind), name) for name, kind in sent],
        [(_wire(kinds, kind, places, place), place) for kind, place in taken],
    )


def _middle(column: Sequence[object], nodes: Sequence[object]) -> float:
    return fmean(map(column.index, nodes)) if nodes else len(column)


def _wire(left: Sequence[object], start: object, right: Sequence[object], end: object) -> str:
    a, b = 100 * (left.index(start) + 0.5) / len(left), 100 * (right.index(end) + 0.5) / len(right)
    return f"M0 {a:.2f}C55 {a:.2f} 45 {b:.2f} 100 {b:.2f}"
