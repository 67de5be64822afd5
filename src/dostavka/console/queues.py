"""The pages on outboxes and subscriptions: the overview, one queue, and held keys."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.responses import Response

from dostavka import operations
from dostavka.console import drawing, states
from dostavka.console.drawing import Place
from dostavka.console.request import PAGE, PageRequest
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


def _window(request: PageRequest) -> str:
    window = request.params.get("window", "15m")
    if window not in WINDOWS:
        raise HTTPException(400, f"The window must be one of {', '.join(WINDOWS)}.")
    return window


def overview(request: PageRequest) -> Response:
    window = _window(request)
    request.read_statuses(broker=True)

    def read(service: Declaration) -> dict[str | None, list[Point]]:
        names = _loads(request.statuses[service.name])
        return {name: operations.series(service, name, window=WINDOWS[window], points=45) for name in names}

    series = request.ask_each(read)
    services = list(request.fleet.services.values())
    offline = [service for service in services if service.name in request.unavailable]
    diagram = drawing.diagram(operations.service_map(*services, offline=offline))
    rows: dict[Place, Row] = {}
    for service in services:
        loads = _loads(request.statuses[service.name]) if service.name in series else {}
        for name in dict.fromkeys((None, *loads, *(one.name for one in service.handled))):
            load = loads.get(name)
            unused = load is None or not (load.backlog or load.dead)
            if name is None and service.name not in diagram.producers and unused:
                continue  # the outbox of a service that only listens
            trend = drawing.rate_chart(series.get(service.name, {}).get(name, []))
            rows[service.name, name] = Row(service.name, name, load, trend)
    handled = drawing.together(line for one in series.values() for name, line in one.items() if name)
    live = [row.load for row in rows.values() if row.load]
    return request.render(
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


def queue(request: PageRequest) -> Response:
    service, name, window = request.service(), request.params.get("subscription"), _window(request)
    request.read_statuses(broker=True)
    status = request.statuses.get(service.name)
    if status is not None and name not in _loads(status):
        advice = request.advice("If it is new, run: dostavka setup APP", service.name)
        raise HTTPException(404, f"The database of {service.name} has no such subscription. {advice}")
    points = request.ask_one(service, lambda one: operations.series(one, name, window=WINDOWS[window]))
    status = request.statuses[service.name]
    declared = service.subscriptions.get(name or "")
    return request.render(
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


def held(request: PageRequest) -> Response:
    offset = request.whole_number("offset")
    request.read_statuses()
    found = request.ask_each(lambda one: operations.held_keys(one, limit=PAGE + 1, offset=offset))
    keys = [key for page in found.values() for key in page[:PAGE]]
    return request.render(
        "held", keys=keys, offset=offset, more=any(len(page) > PAGE for page in found.values())
    )
