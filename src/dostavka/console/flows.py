"""The map of who sends what to whom, whole or for one service or type.

Wires can be followed only while they are few. So each type also has a row that names its producers and
subscribers, which a large system and a narrow screen show instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from dostavka.operations import ServiceMap

MOST_WIRES = 24

Place = tuple[str, str | None]
"""A service, and one of its subscriptions or None for its outbox."""


@dataclass(frozen=True)
class Route:
    """One type's way through one namespace."""

    type: str
    producers: list[str | None]
    """None stands for the senders that this console does not show."""
    subscriptions: list[Place]


def routes(found: ServiceMap, service: str = "", type: str = "") -> list[Route]:
    """By type. With a service or a type, only the flows that it is part of."""
    namespaces = {one.name: one.namespace for one in found.services}
    by_type: dict[tuple[str, str], Route] = {}
    for flow in found.flows:
        if service not in ("", flow.producer, flow.service) or type not in ("", flow.type):
            continue
        namespace = namespaces[flow.producer or flow.service or ""]
        route = by_type.setdefault((flow.type, namespace), Route(flow.type, [], []))
        if flow.producer not in route.producers:
            route.producers.append(flow.producer)
        if flow.service and (flow.service, flow.subscription) not in route.subscriptions:
            route.subscriptions.append((flow.service, flow.subscription))
    return [by_type[name] for name in sorted(by_type)]


@dataclass(frozen=True)
class Diagram:
    """Three columns, each of rows of equal height, and the wires between them in a box of 100 by 100."""

    producers: list[str | None]
    routes: list[Route]
    subscriptions: list[Place]
    sent: list[tuple[str, str | None]]
    """Each wire's path, and its producer."""
    taken: list[tuple[str, Place]]


def diagram(routes: list[Route]) -> Diagram | None:
    """None if it would have too many wires to follow."""
    if sum(len(route.producers) + len(route.subscriptions) for route in routes) > MOST_WIRES:
        return None
    senders = {name for route in routes for name in route.producers}
    producers = sorted(senders, key=lambda name: (name is None, name))
    places = list(dict.fromkeys(place for route in routes for place in route.subscriptions))
    # Each node moves level with the middle of its neighbours, so that few wires cross.
    for _ in range(3):
        routes = sorted(
            routes,
            key=lambda route: (_middle(producers, route.producers), _middle(places, route.subscriptions)),
        )
        places = sorted(
            places, key=lambda place: _middle(routes, [one for one in routes if place in one.subscriptions])
        )
    return Diagram(
        producers,
        routes,
        places,
        [(_wire(producers, name, routes, route), name) for route in routes for name in route.producers],
        [(_wire(routes, route, places, place), place) for route in routes for place in route.subscriptions],
    )


def _middle(column: Sequence[object], nodes: Sequence[object]) -> float:
    return fmean(map(column.index, nodes)) if nodes else len(column)


def _wire(left: Sequence[object], start: object, right: Sequence[object], end: object) -> str:
    start_y = 100 * (left.index(start) + 0.5) / len(left)
    end_y = 100 * (right.index(end) + 0.5) / len(right)
    return f"M0 {start_y:.2f}C55 {start_y:.2f} 45 {end_y:.2f} 100 {end_y:.2f}"
