"""The pages on outboxes and subscriptions: the overview, one queue, and held keys."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from dostavka import operations
from dostavka.console import charts, cleanup, figures, flows, selection, states
from dostavka.console.flows import Place
from dostavka.console.request import PAGE, ListPage, PageRequest
from dostavka.console.states import Badge
from dostavka.declarations.declaration import Declaration
from dostavka.operations import Load, Point, Status

WINDOWS = {"5m": 300, "15m": 900, "1h": 3600, "6h": 21_600, "24h": 86_400}

_Series = dict[str | None, list[Point]]
"""One service's rates and lags, by subscription. None is its outbox."""


@dataclass(frozen=True)
class Row:
    """An outbox or a subscription on the overview. Its `load` is None if that cannot be read."""

    service: str
    subscription: str | None
    load: Load | None
    badges: list[Badge]
    trend: charts.Chart

    @property
    def tone(self) -> str:
        """The colour of its worst badge."""
        return states.worst(self.badges).tone


def _loads(status: Status) -> dict[str | None, Load]:
    return {None: status.outbox, **{one.name: one for one in status.subscriptions}}


def _window(request: PageRequest) -> str:
    window = request.params.get("window", "15m")
    if window not in WINDOWS:
        raise HTTPException(400, f"The window must be one of {', '.join(WINDOWS)}.")
    return window


def overview(request: PageRequest) -> Response:
    """The first page: totals, flows, charts and every queue."""
    window = _window(request)
    chosen_service, chosen_type = request.params.get("service", ""), request.params.get("type", "")
    request.read_statuses(broker=True)

    def read(service: Declaration) -> _Series:
        names = _loads(request.statuses[service.name])
        return {name: operations.series(service, name, window=WINDOWS[window], points=45) for name in names}

    series = request.ask_each(read)
    services = list(request.fleet.services.values())
    offline = [service for service in services if service.name in request.unavailable]
    whole_map = operations.service_map(*services, offline=offline)
    all_routes = flows.routes(whole_map)
    routes = flows.routes(whole_map, chosen_service, chosen_type)

    types_sent = Counter(name for route in all_routes for name in route.producers)
    rows: dict[Place, Row] = {}
    for service in services:
        for row in _rows(request, service, series.get(service.name), service.name in types_sent):
            rows[row.service, row.subscription] = row
    loads = [row.load for row in rows.values() if row.load]
    senders = {(name, None) for route in routes for name in route.producers}
    in_flows = senders | {place for route in routes for place in route.subscriptions}
    is_narrowed = bool(chosen_service or chosen_type)
    listed = [
        row
        for place, row in rows.items()
        if not is_narrowed or place in in_flows or row.service == chosen_service
    ]
    handled = charts.together(line for one in series.values() for name, line in one.items() if name)
    everything = charts.together(line for one in series.values() for line in one.values())
    return request.render(
        "overview",
        leftovers=cleanup.alerts(request),
        chosen_service=chosen_service,
        chosen_type=chosen_type,
        all_routes=all_routes,
        routes=routes,
        types_sent=types_sent,
        diagram=flows.diagram(routes),
        rows=rows,
        listed=listed,
        totals=figures.totals(loads, is_complete=not request.unavailable),
        charts=(
            charts.backlog_chart(everything, loads),
            charts.rate_chart(handled),
            charts.lag_chart(handled),
        ),
        window=window,
        windows=WINDOWS,
    )


def _rows(request: PageRequest, service: Declaration, series: _Series | None, sends: bool) -> Iterator[Row]:
    """A service's queues. `series` is None if its database did not answer."""
    loads = {} if series is None else _loads(request.statuses[service.name])
    for name in dict.fromkeys((None, *loads, *(one.name for one in service.handled))):
        load = loads.get(name)
        is_empty = load is None or not (load.backlog or load.dead)
        if name is None and is_empty and service.handled and not sends:
            continue  # the outbox of a service that only listens
        if load is not None:
            badges = states.of_load(load)
        else:
            badges = [Badge("Unavailable", "bad") if series is None else Badge("Not set up", "warn")]
        yield Row(service.name, name, load, badges, charts.rate_chart((series or {}).get(name, [])))


def queue(request: PageRequest) -> Response:
    """The page of one outbox or subscription."""
    service, name, window = request.service(), request.params.get("subscription"), _window(request)
    request.read_statuses(broker=True)
    status = request.statuses.get(service.name)
    if status is not None and name not in _loads(status):
        advice = request.advice("If it is new, run: dostavka setup APP", service.name)
        raise HTTPException(404, f"The database of {service.name} has no such subscription. {advice}")
    points = request.ask_one(service, lambda one: operations.series(one, name, window=WINDOWS[window]))
    status = request.statuses[service.name]
    load = _loads(status)[name]
    declared = service.subscriptions.get(name or "")
    return request.render(
        "queue",
        service=service,
        name=name,
        load=load,
        totals=figures.totals([load], is_complete=True),
        types=sorted(declared.reader.types - declared.internal) if declared else [],
        processes=[one for one in status.processes if (name in one.subscriptions if name else one.relay)],
        charts=(charts.backlog_chart(points, [load]), charts.rate_chart(points), charts.lag_chart(points)),
        window=window,
        windows=WINDOWS,
    )


def held(request: PageRequest) -> Response:
    """The page of held keys."""
    containing = request.params.get("key", "").strip()
    only = request.service() if request.params.get("service") else None
    request.read_statuses()
    # One more than this page needs, to learn whether there is a next one.
    offset = request.whole_number("offset")
    found = request.ask_each(
        lambda one: operations.held_keys(one, containing=containing, limit=PAGE + 1, offset=offset), only
    )
    keys = [key for some in found.values() for key in some[:PAGE]]
    if offset and not keys:  # repairs have made the list shorter
        return RedirectResponse(request.same_page(offset=None), 303)
    page = ListPage(keys, offset, any(len(some) > PAGE for some in found.values()))
    return request.render("held", keys=page, containing=containing, only=only, selection=selection)
