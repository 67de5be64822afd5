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
from dostavka.store.records import Reason
from dostavka.store.sql import Sql
from dostavka.transports.routing import Address


class RetiredTypes:
    def __init__(self, service: Declaration, subscription: Subscription) -> None:
        self._service = service
        self._subscription = subscription
        self._name = subscription.queue_name
        self._abandoned: set[str] = set()
        self._routes: dict[str, str] = {}
        """Each retired type that has been seen, and the retiring route that brought it."""

    def __contains__(self, type: str) -> bool:
        return type in self._routes

    def refresh(self, sql: Sql) -> None:
        self._abandoned = {
            bound.route
            for bound in bindings.abandoned(sql, self._service)
            if bound.subscription == self._name
        }
        self._routes = {type: route for type, route in self._routes.items() if route in self._abandoned}

    def release_keys(self, sql: Sql, letters: list[inbox.Refused]) -> None:
        """Let go of the keys that the retired ones among these dead letters hold."""
        if not self._abandoned:
            return
        holding = [one for one in letters if one.reason == Reason.CONTRACT and not one.releases_key]
        for type, seq in {letter.type: letter.seq for letter in holding}.items():
            if type in self._subscription.reader.types:
                continue  # a newer version of a type that is still handled
            if type not in self._routes and (route := self._route_of(sql, seq, self._abandoned)):
                self._routes[type] = route
        if retired := [letter for letter in holding if letter.type in self._routes]:
            inbox.release_keys_of(sql, self._name, retired)

    def _route_of(self, sql: Sql, seq: int, routes: set[str]) -> str | None:
        try:
            properties = from_json(inbox.dead_content(sql, self._name, seq)[1])
        except Superseded:
            return None
        address = Address(properties.get("exchange", ""), properties.get("routing_key", ""))
        return next(filter(address.matches, routes), None)
