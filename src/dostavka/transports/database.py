"""The database as the transport: a relay that writes straight into its subscribers' inboxes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import to_json

from dostavka.store import answers as kept_answers
from dostavka.store import inbox, registry, renames
from dostavka.store.database import LibraryConnection
from dostavka.store.records import ANSWER_COPY, Arrival, Outgoing
from dostavka.store.sql import Row, Sql
from dostavka.transports import answers
from dostavka.transports.port import CONFIRMED, UNROUTED, Outcome, Wave
from dostavka.transports.resent import admit_resent
from dostavka.transports.routing import Address, properties_of


class _Destination(NamedTuple):
    address: Address
    subscriptions: set[str]
    receiver: tuple[set[str], float] | None
    """If the route names one subscription: its routes, and how long it keeps receipts."""


class DatabasePublisher:
    keeps_order = True
    is_lost = False
    problem = None

    def __init__(
        self,
        connection: LibraryConnection,
        namespace: str,
        stored: Callable[[str], None],
        announce: Callable[[str], None] = lambda topic: None,
    ) -> None:
        """`stored` is told of each subscription that has new messages, and `announce` of new answers."""
        self._announce = announce
        self._connection = connection
        self._namespace = namespace
        self._stored = stored

    def send(self, messages: Wave, then: Sequence[Wave] = ()) -> list[Outcome]:
        copies = [message for message in messages if message.type == ANSWER_COPY]
        if not copies:
            return self._connection.run(self._send, messages)
        self._keep_answers(copies)
        others = [message for message in messages if message.type != ANSWER_COPY]
        outcomes = iter(self._connection.run(self._send, others) if others else ())
        return [CONFIRMED if message.type == ANSWER_COPY else next(outcomes) for message in messages]

    def _keep_answers(self, copies: list[Outgoing]) -> None:
        found = [answer for copy in copies if (answer := answers.to_keep_of_row(copy, self._namespace))]
        self._connection.run(kept_answers.keep, found)
        for sender in {answer.service for answer in found}:
            self._announce(answers.signal(sender))

    def _send(self, sql: Sql, messages: Sequence[Outgoing]) -> list[Outcome]:
        bindings = registry.subscribers(sql)
        routes = {message.route for message in messages}
        destinations = {route: self._destination(sql, route, bindings) for route in routes}

        batches: dict[str, list[Arrival]] = defaultdict(list)
        for message in messages:
            destination = destinations[message.route]
            if arrival := self._arrival(sql, message, destination):
                returning = _returning(sql, message, arrival, destination) if message.headers_json else {}
                for subscription in destination.subscriptions:
                    batches[subscription].append(returning.get(subscription, arrival))
        for subscription, batch in batches.items():
            inbox.receive(sql, subscription, batch)
            self._stored(subscription)
        return [CONFIRMED if destinations[message.route].subscriptions else UNROUTED for message in messages]

    def _destination(self, sql: Sql, route: str, bindings: list[Row]) -> _Destination:
        address = Address.of(route, self._namespace)
        if (queue := address.named_queue) and (receiver := registry.receiver(sql, queue)):
            return _Destination(address, {queue}, receiver)
        return _Destination(address, {name for binding, name in bindings if address.matches(binding)}, None)

    def _arrival(self, sql: Sql, message: Outgoing, destination: _Destination) -> Arrival | None:
        """None for a resent message of a type that the subscription does not take."""
        properties = properties_of(message, destination.address)
        arrival, headers = arrival_of(message, properties), properties.get("headers")
        if not headers or destination.receiver is None:
            return arrival
        routes, receipts_kept = destination.receiver
        return admit_resent(arrival, headers, self._namespace, routes, sql.dialect.time() - receipts_kept)

    def close(self) -> None:
        """The connection is the relay's."""


def _returning(
    sql: Sql, message: Outgoing, arrival: Arrival, destination: _Destination
) -> dict[str, Arrival]:
    """For the answer to a processor's command: that subscription, and the answer under the key that asked."""
    is_answer = answers.RETURNED_KEY in (message.headers_json or "")
    if not is_answer or (return_key := answers.ReturnKey.in_answer(message.headers)) is None:
        return {}
    subscription = return_key.subscription
    if subscription not in destination.subscriptions and (
        renamed := renames.names(sql, "subscription").get(subscription)
    ):
        subscription = renamed.stored_as
    return {subscription: replace(arrival, key=return_key.inbox_key(arrival.key))}


def arrival_of(message: Outgoing, properties: dict[str, Any]) -> Arrival:
    return Arrival(
        message.id,
        message.source,
        message.type,
        message.key,
        message.correlation_id,
        message.body,
        to_json(properties),
        written_at=message.written_at,
    )
