"""Messages of a type whose handler has been dropped are kept, but do not hold their keys.

An unknown type usually holds its key, since a newer worker is about to read it. That is no longer to be
expected once its binding is retiring and no live process handles it.
"""

from pydantic_core import from_json

from dostavka import bindings
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import Superseded
from dostavka.store import inbox
from dostavka.store.records import State
from dostavka.store.sql import Sql
from dostavka.transports.resent import matches


class RetiredTypes:
    def __init__(self, service: Declaration, subscription: Subscription) -> None:
        self._service = service
        self._subscription = subscription
        self._name = subscription.queue_name
        self._routes: dict[str, str] = {}
        """Each retired type that has been seen, and the retiring route that brought it."""

    def __contains__(self, type: str) -> bool:
        return type in self._routes

    def sweep(self, sql: Sql) -> None:
        """Let go of the keys that retired messages hold. The caller then lifts the holds."""
        abandoned = {
            bound.route
            for bound in bindings.abandoned(sql, self._service)
            if bound.subscription == self._name
        }
        self._routes = {type: route for type, route in self._routes.items() if route in abandoned}
        if not abandoned:
            return
        for type, seq in inbox.refused_types(sql, self._name):
            if type in self._subscription.reader.types:
                continue  # a newer version of a type that is still handled
            if type not in self._routes and (route := self._route_of(sql, seq, abandoned)):
                self._routes[type] = route
            if type in self._routes:
                inbox.release_keys_of(sql, self._name, type)

    def _route_of(self, sql: Sql, seq: int, routes: set[str]) -> str | None:
        try:
            properties = from_json(inbox.content(sql, self._name, seq, State.DEAD)[1])
        except Superseded:
            return None
        address = properties.get("exchange", ""), properties.get("routing_key", "")
        return next((route for route in routes if matches(route, *address)), None)
