"""Stands in for the broker: routes by the subscriptions' bindings, into whichever database each one has."""

from collections.abc import Sequence
from typing import Any

from dostavka.errors import ContractError
from dostavka.intake.arrivals import unpack
from dostavka.store import answers, dropped, inbox
from dostavka.store.records import ANSWER_COPY, Arrival, Outgoing
from dostavka.testing.crashes import CrashPlan
from dostavka.testing.recorder import Failed
from dostavka.testing.sandbox import TOKEN_SEPARATOR
from dostavka.testing.stepping import Inbox, Stepper
from dostavka.transports import routing
from dostavka.transports.answers import to_keep_of_row
from dostavka.transports.port import CONFIRMED, Outcome, Wave
from dostavka.transports.resent import admit_resent
from dostavka.transports.routing import Address

Properties = dict[str, Any]


def declared(name: str) -> str:
    """An exchange's name without the test's token."""
    return name.partition(TOKEN_SEPARATOR)[0]


def properties_of(message: Outgoing, namespace: str) -> Properties:
    """The AMQP properties that a broker would deliver with the message."""
    properties = routing.properties_of(message, Address.of(message.route, declared(namespace)))
    if message.correlation_id is not None:
        properties["correlation_id"] = message.correlation_id
    return properties


class Exchange:
    """Takes what the services' relays send to the inboxes of their subscriptions. In hostile mode it does so twice."""

    def __init__(self, failures: list[Failed], crash_plan: CrashPlan | None) -> None:
        self.inboxes: list[Inbox] = []
        self.steppers: list[Stepper] = []
        self.sent: list[tuple[Stepper, Outgoing]] = []
        self._failures = failures
        self._crash_plan = crash_plan
        self._repeats: list[tuple[Inbox, bytes, Properties]] = []

    def route(self, properties: Properties) -> list[Inbox]:
        """The inboxes that get a delivery with these properties."""
        return [one for one in self.inboxes if _takes(one, properties)]

    def put(self, target: Inbox, body: bytes, properties: Properties) -> str:
        """Store a delivery as intake does, and return its id: the first of a batch, or "" if it is skipped."""
        message_id = self._store(target, body, properties)
        if self._crash_plan is not None:
            if self._crash_plan.random.random() < 0.5:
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
        if self._crash_plan is not None:
            self._crash_plan.arrived(subscription.queue_name, arrival.source, arrival.id)
        if target.connection.run(inbox.receive, subscription.queue_name, [arrival]) and arrival.reason:
            error, reason = ContractError(arrival.error), str(arrival.reason)
            self._failures.append(
                Failed(service.name, subscription.name, arrival.id, "", None, 0, reason, error, True)
            )


def _takes(target: Inbox, properties: Properties) -> bool:
    """Whether a subscription would get a delivery with these properties."""
    subscription, type = target.subscription, properties.get("type")
    address = Address(properties["exchange"], properties["routing_key"])
    # Another system binds its own queue, and we cannot see how. The subscription's types stand in for that.
    if subscription.foreign_queue is not None:
        return address.routing_key == subscription.foreign_queue or type in subscription.types
    is_webhook = any(spec.type == type and not spec.binding_keys for spec in subscription.reader.specs)
    if is_webhook:  # no exchange routes those
        return True

    # The harness adds a token to the namespace, but a test names exchanges and queues as they are declared.
    namespace = declared(subscription.namespace)
    if address.named_queue == f"{namespace}.{subscription.name}":
        return True
    addresses = [address]
    if address.exchange == namespace:
        addresses.append(Address(subscription.namespace, address.routing_key))
    return any(one.reaches(subscription.queue_name, subscription.routes) for one in addresses)


class HarnessPublisher:
    """A relay's publisher. It confirms what nobody takes too, since a test has only some of the services."""

    keeps_order = True
    is_lost = False
    problem = None

    def __init__(self, exchange: Exchange, sender: Stepper) -> None:
        self._exchange = exchange
        self._sender = sender

    def send(self, messages: Wave, then: Sequence[Wave] = ()) -> list[Outcome]:
        for message in messages:
            if message.type == ANSWER_COPY:
                self._exchange.keep_answer(message, self._sender.service.namespace)
                continue
            properties = properties_of(message, self._sender.service.namespace)
            for target in self._exchange.route(properties):
                self._exchange.put(target, message.body, properties)
            self._exchange.sent.append((self._sender, message))
        return [CONFIRMED] * len(messages)

    def close(self) -> None:
        """It has no connection."""
