"""The database as the transport: a relay that writes straight into its subscribers' inboxes."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import to_json

from dostavka.store import inbox, registry
from dostavka.store.database import Link
from dostavka.store.records import Arrival, Outgoing, split_route
from dostavka.store.sql import Sql
from dostavka.transports.port import CONFIRMED, UNROUTED, Outcome
from dostavka.transports.resent import admit_resent, matches


class DatabasePublisher:
    keeps_order = True
    is_lost = False
    problem = None

    def __init__(self, link: Link, namespace: str, stored: Callable[[str], None]) -> None:
        self._link = link
        self._namespace = namespace
        self._stored = stored

    def send(self, messages: Sequence[Outgoing]) -> list[Outcome]:
        return self._link.run(self._send, messages)

    def _send(self, sql: Sql, messages: Sequence[Outgoing]) -> list[Outcome]:
        places = {route: self._place(route) for route in {message.route for message in messages}}
        bindings = registry.subscribers(sql)
        # As at a broker, the default exchange routes to the queue that the routing key names.
        direct = {
            key: found
            for exchange, key in places.values()
            if not exchange and (found := registry.receiver(sql, key))
        }
        targets = {
            route: {key}
            if not exchange and key in direct
            else {name for bound, name in bindings if matches(bound, exchange, key)}
            for route, (exchange, key) in places.items()
        }

        arrivals: dict[str, list[Arrival]] = {}
        for message in messages:
            exchange, routing_key = places[message.route]
            properties: dict[str, Any] = {
                "exchange": exchange,
                "routing_key": routing_key,
                "content_type": message.content_type,
                "message_id": message.id,
                "type": message.type,
            }
            if headers := message.headers:
                properties["headers"] = headers
            arrival: Arrival | None = Arrival(
                message.id,
                message.source,
                message.type,
                message.key,
                message.correlation_id,
                message.body,
                to_json(properties),
            )
            if arrival and headers and not exchange and routing_key in direct:
                routes, kept = direct[routing_key]
                arrival = admit_resent(arrival, headers, self._namespace, routes, sql.dialect.time() - kept)
            for subscription in targets[message.route]:
                arrivals.setdefault(subscription, []).extend([arrival] if arrival else [])
        for subscription, batch in arrivals.items():
            inbox.receive(sql, subscription, batch)
            self._stored(subscription)
        return [CONFIRMED if targets[message.route] else UNROUTED for message in messages]

    def _place(self, route: str) -> tuple[str, str]:
        exchange, routing_key = split_route(route)
        return self._namespace if exchange is None else exchange, routing_key

    def close(self) -> None:
        """The link is the relay's."""
