"""The pages on outboxes and subscriptions: the overview, one queue, and held keys."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console import drawing, states
from dostavka.console.drawing import Place
from dostavka.console.visit import PAGE, Visit
from dostavka.declarations.declaration import Declaration
from dostavka.operations import Load, Point, Status

WINDOWS = {"5m": 300, "15m": 900, "1h": 3600, "6h": 21_600, "24h": 86_400}


@dataclass(frozen=True)
class Row:
    service: str
    subscription: str | None
    load: Load | None
    trend: drawing.Chart


def _loads(status: Status) -> dict[str | None, Load]:
    return {None: status.outbox, **{one.name: one for one in status.subscriptions}}


def _window(visit: Visit) -> str:
    window = visit.given.get("window", "15m")
    if window not in WINDOWS:
        raise HTTPException(400, f"The window must be one of {', '.join(WINDOWS)}.")
    return window


def overview(visit: Visit) -> Response:
    window = _window(visit)
    visit.survey(broker=True)

    def read(service: Declaration) -> dict[str | None, list[Point]]:
        names = _loads(visit.statuses[service.name])
        return {name: operations.series(service, name, window=WINDOWS[window], points=45) for name in names}

    series = visit.each(read)
    services = list(visit.fleet.services.values())
    offline = [service for service in services if service.name in visit.down]
    diagram = drawing.diagram(operations.service_map(*services, offline=offline))
    rows: dict[Place, Row] = {}
    for service in services:
        loads = _loads(visit.statuses[service.name]) if service.name in series else {}
        for name in dict.fromkeys((None, *loads, *(one.name for one in service.handled))):
            load = loads.get(name)
            unused = load is None or not (load.backlog or load.dead)
            if name is None and service.name not in diagram.producers and unused:
                continue  # the outbox of a service that only listens
            trend = drawing.rate_chart(series.get(service.name, {}).get(name, []))
            rows[service.name, name] = Row(service.name, name, load, trend)
    handled = drawing.together(line for one in series.values() for name, line in one.items() if name)
    live = [row.load for row in rows.values() if row.load]
    return visit.render(
        "overview",
        diagram=diagram,
        rows=rows,
        waiting=sum(map(states.waiting, live)),
        oldest=max((load.oldest_age for load in live if load.oldest_age is not None), default=None),
        rate=sum(row.load.rate for row in rows.values() if row.load and row.subscription),
        charts=(drawing.rate_chart(handled), drawing.lag_chart(handled)),
        window=window,
        windows=WINDOWS,
    )


def queue(visit: Visit) -> Response:
    service, name, window = visit.service(), visit.given.get("subscription"), _window(visit)
    visit.survey(broker=True)
    status = visit.statuses.get(service.name)
    if status is not None and name not in _loads(status):
        advice = visit.advice("If it is new, run: dostavka setup APP", service.name)
        raise HTTPException(404, f"The database of {service.name} has no such subscription. {advice}")
    points = visit.one(service, lambda one: operations.series(one, name, window=WINDOWS[window]))
    status = visit.statuses[service.name]
    declared = service.subscriptions.get(name or "")
    return visit.render(
        "queue",
        service=service,
        name=name,
        load=_loads(status)[name],
        types=sorted(declared.reader.types - declared.internal) if declared else [],
        processes=[one for one in status.processes if (name in one.subscriptions if name else one.relay)],
        charts=(drawing.rate_chart(points), drawing.lag_chart(points)),
        window=window,
        windows=WINDOWS,
    )


def held(visit: Visit) -> Response:
    offset = visit.whole("offset")
    visit.survey()
    found = visit.each(lambda one: operations.held_keys(one, limit=PAGE + 1, offset=offset))
    keys = [key for page in found.values() for key in page[:PAGE]]
    return visit.render(
        "held", keys=keys, offset=offset, more=any(len(page) > PAGE for page in found.values())
    )
