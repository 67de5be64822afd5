"""Exchanges, queues and bindings, and what to tell the user when the broker objects."""

import re
from collections.abc import Sequence
from typing import Any

from dostavka.errors import BrokerUnavailable, DostavkaError, TopologyError
from dostavka.transports.port import Binding, Queue, QueueState
from dostavka.transports.rabbitmq.frames import Unencodable, short
from dostavka.transports.rabbitmq.link import (
    FORBIDDEN,
    LOCKED,
    NOT_FOUND,
    PRECONDITION_FAILED,
    Channel,
    ChannelError,
    Link,
)

QUEUE_ARGUMENTS = {
    "x-queue-type": "quorum",
    "x-single-active-consumer": True,
    # RabbitMQ 4 deletes a message after 20 redeliveries, and 3 reads "unlimited" (-1) as "none allowed".
    # With no limit at all, 3 puts returned messages behind newer ones.
    "x-delivery-limit": 2_000_000_000,
}
DIFFERENCE = re.compile(r"inequivalent arg '(.+?)' for .*: received (.+) but current is (.+)")


def is_missing(error: ChannelError, kind: str) -> bool:
    """A queue whose node is down is a 404 as well, in other words."""
    return error.code == NOT_FOUND and error.text.startswith(f"NOT_FOUND - no {kind} ")


def is_about_a_topic(error: ChannelError) -> bool:
    """Whether a refusal comes from a topic permission, and so concerns one routing key."""
    return "access to topic " in error.text


def objection(link: Link, error: ChannelError, kind: str, name: str) -> DostavkaError:
    if error.code == FORBIDDEN:
        return TopologyError(
            f"RabbitMQ refuses user {link.node.user!r} the use of {kind} {name!r} ({error}); "
            "grant the permission with rabbitmqctl set_permissions, or use another name"
        )
    if error.code == PRECONDITION_FAILED and "inequivalent arg" in error.text:
        difference = error.text
        if found := DIFFERENCE.search(error.text):
            argument, wanted, actual = (re.sub(r"the value | of type '\w+'", "", s) for s in found.groups())
            difference = f"its {argument} is {actual}, and must be {wanted}"
        fix = "let it drain and delete it" if kind == "queue" else "delete it"
        other = "subscription name or namespace" if kind == "queue" else "namespace"
        return TopologyError(
            f"The {kind} {name!r} exists with other arguments: {difference}; "
            f"{fix} (rabbitmqadmin or the management UI) and run setup again, or choose another {other}"
        )
    if error.code in (PRECONDITION_FAILED, LOCKED):
        return TopologyError(
            f"RabbitMQ rejects the {kind} {name!r} ({error}); mend that, or use another name"
        )
    return BrokerUnavailable(f"RabbitMQ at {link.node} closed the channel for {kind} {name!r} ({error})")


def missing_queue(name: str, owned: bool) -> TopologyError:
    if owned:
        return TopologyError(f"The queue {name!r} does not exist; run `dostavka setup` to declare it")
    return TopologyError(
        f"The queue {name!r} does not exist. It belongs to another system, so it is never declared here; "
        "have its owner create it, or correct the name"
    )


def check_names(*names: str) -> None:
    for name in names:
        try:
            short(name, f"name {name[:60]!r}")
        except Unencodable as error:
            raise TopologyError(f"RabbitMQ cannot be given this topology: {error}; rename it") from None


class Topology:
    """Requests on one connection. A refusal closes the channel, so the next request opens another."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._channel: Channel | None = None

    def declare_exchange(self, name: str) -> None:
        try:
            self._call("exchange_declare", name, exchange_type="topic", durable=True)
        except ChannelError as error:
            # A user who may only publish can still use an exchange that somebody else has set up.
            if error.code != FORBIDDEN or not self._has_exchange(name):
                raise objection(self._link, error, "exchange", name) from None

    def declare_queue(self, name: str) -> None:
        try:
            self._call("queue_declare", name, durable=True, arguments=QUEUE_ARGUMENTS)
        except ChannelError as error:
            raise objection(self._link, error, "queue", name) from None

    def inspect(self, name: str) -> QueueState | None:
        try:
            reply = self._call("queue_declare", name, passive=True)
        except ChannelError as error:
            if is_missing(error, "queue"):
                return None
            raise objection(self._link, error, "queue", name) from None
        return QueueState(reply.message_count, reply.consumer_count)

    def bind(self, queue: str, binding: Binding) -> None:
        try:
            self._call("queue_bind", queue, binding.exchange, binding.routing_key)
        except ChannelError as error:
            if is_missing(error, "exchange"):
                raise TopologyError(
                    f"The exchange {binding.exchange!r}, which queue {queue!r} reads from, does not exist. "
                    "Another system's exchange is never declared here; "
                    "have its owner create it, or correct the name"
                ) from None
            raise objection(self._link, error, "queue", queue) from None

    def verify(self, namespace: str, queue: Queue | None) -> None:
        for name in {namespace, *(binding.exchange for binding in (queue.bindings if queue else ()))} - {""}:
            if not self._has_exchange(name):
                fix = "run `dostavka setup APP`" if name == namespace else "have its owner create it"
                raise TopologyError(f"The exchange {name!r} does not exist; {fix}")
        if queue and queue.owned and self.inspect(queue.name) is not None:
            self.declare_queue(queue.name)  # for a queue that exists, the broker only compares

    def unbind(self, queue: str, bindings: Sequence[Binding]) -> None:
        for binding in bindings:
            try:
                self._call("queue_unbind", queue, binding.exchange, binding.routing_key)
            except ChannelError as error:
                if not any(is_missing(error, kind) for kind in ("queue", "exchange", "binding")):
                    raise objection(self._link, error, "queue", queue) from None

    def _has_exchange(self, name: str) -> bool:
        try:
            self._call("exchange_declare", name, passive=True)
        except ChannelError as error:
            return error.code != NOT_FOUND  # 4.3.0 forbids even the question.
        return True

    def _call(self, method: str, *names: str, **options: Any) -> Any:
        check_names(*names)
        if not self._channel or self._channel.error:
            self._channel = self._link.channel()
        return self._channel.call(method, *names, **options)
