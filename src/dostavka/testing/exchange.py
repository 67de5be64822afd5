"""Stands in for the broker: routes by the subscriptions' bindings, into whichever database each one has."""

from collections.abc import Sequence
from typing import Any

from dostavka.errors import ContractError
from dostavka.intake.arrivals import unpack
from dostavka.store import answers, dropped, inbox
from dostavka.store.records import ANSWER_COPY, Arrival, Outgoing, split_route
from dostavka.testing.hostility import Hostility
from dostavka.testing.sandbox import MARK
from dostavka.testing.stepping import Inbox, Stepper
from dostavka.testing.witness import Failed
from dostavka.transports.answers import to_keep_of_row
from dostavka.transports.port import CONFIRMED, Outcome
from dostavka.transports.resent import admit_resent, matches

Properties = dict[str, Any]


def declared(name: str) -> str:
    """An exchange's name without the test's token."""
    return name.partition(MARK)[0]


def properties_of(message: Outgoing, namespace: str) -> Properties:
    exchange, routing_key = split_route(message.route)
    properties = {
        "exchange": declared(namespace) if exchange is None else exchange,
        "routing_key": routing_key,
        "content_type": message.content_type,
        "message_id": message.id,
        "type": message.type,
        "correlation_id": message.correlation_id,
        "headers": message.headers,
    }
    return {name: value for name, value in properties.items() if value is not None}


class Exchange:
    def __init__(self, failures: list[Failed], hostility: Hostility | None) -> None:
        self.inboxes: list[Inbox] = []
        self.steppers: list[Stepper] = []
        self.carried: list[tuple[Stepper, Outgoing]] = []
        self._failures = failures
        self._hostility = hostility
        self._repeats: list[tuple[Inbox, bytes, Properties]] = []

    def route(self, properties: Properties) -> list[Inbox]:
        return [one for one in self.inboxes if _takes(one, properties)]

    def put(self, target: Inbox, body: bytes, properties: Properties) -> str:
        """Store a delivery as intake does, and return its id: the first of a batch, or "" if it is skipped."""
        message_id = self._store(target, body, properties)
        if self._hostility is not None:
            if self._hostility.random.random() < 0.5:
                self._store(target, body, properties)
            else:
                self._repeats.append((target, body, properties))
        return message_id

    def keep_answer(self, copy: Outgoing, namespace: str) -> None:
        """Give the copy of an answer to the service that sent the command."""
        answer = to_keep_of_row(copy, namespace)
        for stepper in self.steppers:
            if answer is not None and stepper.service.full_name == answer.service:
                stepper.connection.run(answers.keep, [answer])

    def repeat(self) -> bool:
        """Deliver the duplicates that were kept until their originals had been handled. True if there were any."""
        repeats, self._repeats = self._repeats, []
        for repeat in repeats:
            self._store(*repeat)
        return bool(repeats)

    def _store(self, target: Inbox, body: bytes, properties: Properties) -> str:
        service, subscription = target.service, target.subscription
        arrivals, skipped = unpack(subscription, body, properties)
        headers = properties.get("headers") or {}
        for arrival in arrivals:
            if admit_resent(arrival, headers, subscription.namespace, subscription.routes, 0):
                self._receive(target, arrival)
        if skipped:
            target.connection.run(dropped.add, subscription.queue_name, skipped)
        if service.observer is not None:
            service.observer.received(subscription.queue_name, 1)
        return arrivals[0].id if arrivals else ""

    def _receive(self, target: Inbox, arrival: Arrival) -> None:
        service, subscription = target.service, target.subscription
        if self._hostility is not None:
            self._hostility.arrived(subscription.queue_name, arrival.source, arrival.id)
        if target.connection.run(inbox.receive, subscription.queue_name, [arrival]) and arrival.reason:
            error, reason = ContractError(arrival.error), str(arrival.reason)
            self._failures.append(
                Failed(service.name, subscription.name, arrival.id, "", None, 0, reason, error, True)
            )


def _takes(target: Inbox, properties: Properties) -> bool:
    subscription, exchange, key = target.subscription, properties["exchange"], properties["routing_key"]
    if subscription.foreign_queue is not None:  # its bindings are another system's, so its types must tell
        return key == subscription.foreign_queue or properties.get("type") in subscription.types
    if any(
        spec.type == properties.get("type") and not spec.binding_keys for spec in subscription.reader.specs
    ):
        return True  # a webhook, which no exchange routes
    namespace = declared(subscription.namespace)
    if not exchange and key in (subscription.queue_name, f"{namespace}.{subscription.name}"):
        return True
    exchanges = {exchange, subscription.namespace} if exchange == namespace else {exchange}
    return any(matches(route, name, key) for route in subscription.routes for name in exchanges)


class Outlet:
    """A relay's publisher. It confirms what nobody takes too, since a test has only some of the services."""

    keeps_order = True
    is_lost = False
    problem = None

    def __init__(self, exchange: Exchange, sender: Stepper) -> None:
        self._exchange = exchange
        self._sender = sender

    def send(self, messages: Sequence[Outgoing]) -> list[Outcome]:
        for message in messages:
            if message.type == ANSWER_COPY:
                self._exchange.keep_answer(message, self._sender.service.namespace)
                continue
            properties = properties_of(message, self._sender.service.namespace)
            for target in self._exchange.route(properties):
                self._exchange.put(target, message.body, properties)
            self._exchange.carried.append((self._sender, message))
        return [CONFIRMED] * len(messages)

    def close(self) -> None:
        """It has no connection."""
