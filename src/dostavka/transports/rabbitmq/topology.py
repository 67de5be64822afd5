"""Exchanges, queues and bindings, and what to tell the user when the broker objects."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from dostavka.errors import BrokerUnavailable, DostavkaError, TopologyError
from dostavka.transports.port import Binding, Owner, Queue, QueueState
from dostavka.transports.rabbitmq.connection import (
    FORBIDDEN,
    LOCKED,
    NOT_FOUND,
    PRECONDITION_FAILED,
    Channel,
    ChannelError,
    Connection,
)
from dostavka.transports.rabbitmq.frames import Unencodable, short

QUEUE_ARGUMENTS = {
    "x-queue-type": "quorum",
    "x-single-active-consumer": True,
    # RabbitMQ 4 deletes a message after 20 redeliveries, and 3 reads "unlimited" (-1) as "none allowed".
    # With no limit at all, 3 puts returned messages behind newer ones.
    "x-delivery-limit": 2_000_000_000,
}
# AMQP can list nothing, so what must be known about the topology is kept in objects of its own.
# The broker deletes this exchange when the namespace's exchange, to which it is bound, is deleted.
WATCH = "{queue}.dostavka-watch"
# The same for another system's exchange. The second, which stays, says that the first should exist.
FOREIGN_WATCH = "{queue}.dostavka-watch.{digest}"
FOREIGN_WATCHED = "{queue}.dostavka-watched.{digest}"
# Nothing tells that one binding has been deleted, so that must lose nothing: each has a twin that leads to
# the queue through this exchange. A message that takes both routes is queued once. The broker deletes the
# exchange along with its binding to the queue, which shows that all of the queue's bindings may have gone.
SPARE = "{queue}.dostavka-spare"
# This exchange names the queue's owner as its alternate exchange: the one argument of an exchange that
# the broker compares on every declaration, and quotes when it differs. Nothing is ever published to it.
OWNER = "{queue}.dostavka-owner"
# This exclusive queue exists for as long as the connection that reads another system's queue.
READER_LOCK = "{namespace}.dostavka-reader.{digest}"
CURRENT_OWNER = re.compile(r"but current is (?:the value )?'([\w.-]+)\.\d+'")
DIFFERENCE = re.compile(r"inequivalent arg '(.+?)' for .*: received (.+) but current is (.+)")


def is_missing(error: ChannelError, kind: str) -> bool:
    """A queue whose node is down is a 404 as well, in other words."""
    return error.code == NOT_FOUND and error.text.startswith(f"NOT_FOUND - no {kind} ")


def is_about_a_topic(error: ChannelError) -> bool:
    """Whether a refusal comes from a topic permission, and so concerns one routing key."""
    return "access to topic " in error.text


def objection(connection: Connection, error: ChannelError, kind: str, name: str) -> DostavkaError:
    if error.code == FORBIDDEN:
        return TopologyError(
            f"RabbitMQ refuses user {connection.node.user!r} the use of {kind} {name!r} ({error}); "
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
    return BrokerUnavailable(
        f"RabbitMQ at {connection.node} closed the channel for {kind} {name!r} ({error})"
    )


def missing_queue(name: str, owned: bool) -> TopologyError:
    if owned:
        return TopologyError(f"The queue {name!r} does not exist; run `dostavka setup` to declare it")
    return TopologyError(
        f"The queue {name!r} does not exist. It belongs to another system, so it is never declared here; "
        "have its owner create it, or correct the name"
    )


def owned_by_another(queue: str, other: str, owner: Owner, is_running: bool) -> TopologyError:
    who = f"the service {other} on another database" if other == owner.service else f"the service {other}"
    stop = "stop its processes and " if is_running else ""
    return TopologyError(
        f"The queue {queue!r} belongs to {who}, and {owner.service} would take part of its messages;"
        " choose another subscription= name or namespace=, or if this database replaces that one,"
        f" {stop}run `dostavka setup APP --take-over`"
    )


def digest_of(name: str) -> str:
    """Stands for another system's name within one of ours, which has no room for two long ones."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def check_names(*names: str) -> None:
    for name in names:
        try:
            short(name, f"name {name[:60]!r}")
        except Unencodable as error:
            raise TopologyError(f"RabbitMQ cannot be given this topology: {error}; rename it") from None


def _foreign_watches(exchange: str, queue: str) -> tuple[str, str]:
    names = {"queue": queue, "digest": digest_of(exchange)}
    return FOREIGN_WATCH.format(**names), FOREIGN_WATCHED.format(**names)


class Topology:
    """Requests on one connection. A refusal closes the channel, so the next request opens another."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel: Channel | None = None

    def declare_exchange(self, name: str) -> None:
        try:
            self._call("exchange_declare", name, exchange_type="topic", durable=True)
        except ChannelError as error:
            # A user who may only publish can still use an exchange that somebody else has set up.
            if error.code != FORBIDDEN or not self._has_exchange(name):
                raise objection(self._connection, error, "exchange", name) from None

    def declare_queue(self, name: str) -> None:
        try:
            self._call("queue_declare", name, durable=True, arguments=QUEUE_ARGUMENTS)
        except ChannelError as error:
            raise objection(self._connection, error, "queue", name) from None

    def inspect(self, name: str) -> QueueState | None:
        try:
            reply = self._call("queue_declare", name, passive=True)
        except ChannelError as error:
            if is_missing(error, "queue"):
                return None
            raise objection(self._connection, error, "queue", name) from None
        return QueueState(reply.message_count, reply.consumer_count)

    def bind(self, queue: str, binding: Binding) -> None:
        try:
            self._call("queue_bind", queue, binding.exchange, binding.routing_key)
            self._call("exchange_bind", SPARE.format(queue=queue), binding.exchange, binding.routing_key)
        except ChannelError as error:
            if is_missing(error, "exchange"):
                raise TopologyError(
                    f"The exchange {binding.exchange!r}, which queue {queue!r} reads from, does not exist. "
                    "Another system's exchange is never declared here; "
                    "have its owner create it, or correct the name"
                ) from None
            raise objection(self._connection, error, "queue", queue) from None

    def claim(self, queue: str, owner: Owner, state: QueueState | None, take_over: bool) -> None:
        """Record a queue's owner, or raise `TopologyError` if it has another."""
        marker = OWNER.format(queue=queue)
        other = self._mark(marker, owner)
        if other is None:
            return
        if state is not None and (state.consumers or not take_over):
            raise owned_by_another(queue, other, owner, is_running=bool(state.consumers))
        # Its queue has been deleted, or the operator asks for it.
        try:
            self._call("exchange_delete", marker)
        except ChannelError as error:
            raise objection(self._connection, error, "exchange", marker) from None
        if other := self._mark(marker, owner):
            raise owned_by_another(queue, other, owner, is_running=False)

    def has_owner(self, queue: str) -> bool:
        return self._has_exchange(OWNER.format(queue=queue))

    def is_owner(self, queue: str, owner: Owner) -> bool:
        return self._mark(OWNER.format(queue=queue), owner) is None

    def delete_queue(self, name: str) -> None:
        try:
            self._call("queue_delete", name)
        except ChannelError as error:
            raise objection(self._connection, error, "queue", name) from None

    def delete_markers(self, queue: str) -> None:
        """Of a deleted queue. The owner's goes last, so that nobody else takes the name meanwhile."""
        for marker in (SPARE, WATCH, OWNER):
            name = marker.format(queue=queue)
            try:
                self._call("exchange_delete", name)
            except ChannelError as error:
                raise objection(self._connection, error, "exchange", name) from None

    def _mark(self, marker: str, owner: Owner) -> str | None:
        """Declare the marker. If it names another owner, return that one's service."""
        arguments = {"alternate-exchange": f"{owner.service}.{owner.database}"}
        try:
            self._call(
                "exchange_declare",
                marker,
                exchange_type="fanout",
                durable=True,
                internal=True,
                arguments=arguments,
            )
        except ChannelError as error:
            if error.code != PRECONDITION_FAILED:
                raise objection(self._connection, error, "exchange", marker) from None
            # The broker cuts its text at 255 bytes, so with long names the owner's may be missing.
            found = CURRENT_OWNER.search(error.text)
            return found[1] if found else "(unknown)"
        return None

    def watch_exchange(self, namespace: str, queue: str) -> None:
        """Have a deletion of the exchange leave a trace, even if a publisher declares it again at once."""
        watch = WATCH.format(queue=queue)
        try:
            self._declare_internal(watch, auto_delete=True)
            self._call("exchange_bind", namespace, watch)
        except ChannelError as error:
            raise objection(self._connection, error, "exchange", watch) from None

    def is_watching(self, queue: str) -> bool:
        return self._has_exchange(WATCH.format(queue=queue))

    def watch_foreign_exchange(self, exchange: str, queue: str) -> None:
        """As `watch_exchange`. It takes write permission on that exchange, which a reader need not have."""
        watch, watched = _foreign_watches(exchange, queue)
        try:
            if not self._has_exchange(watch):
                self._declare_internal(watch, auto_delete=True)
                self._call("exchange_bind", exchange, watch)
            self._declare_internal(watched, auto_delete=False)
        except ChannelError as error:
            if error.code != FORBIDDEN:
                self.forget_foreign_exchange(exchange, queue)
                raise objection(self._connection, error, "exchange", watch) from None

    def has_lost_foreign_exchange(self, exchange: str, queue: str) -> bool:
        watch, watched = _foreign_watches(exchange, queue)
        return not self._has_exchange(watch) and self._has_exchange(watched)

    def forget_foreign_exchange(self, exchange: str, queue: str) -> None:
        for name in reversed(_foreign_watches(exchange, queue)):
            try:
                self._call("exchange_delete", name)
            except ChannelError as error:
                raise objection(self._connection, error, "exchange", name) from None

    def declare_spare(self, queue: str) -> None:
        spare = SPARE.format(queue=queue)
        try:
            self._declare_internal(spare, auto_delete=True)
            self._call("queue_bind", queue, spare, "")
        except ChannelError as error:
            raise objection(self._connection, error, "exchange", spare) from None

    def has_spare(self, queue: str) -> bool:
        return self._has_exchange(SPARE.format(queue=queue))

    def lock_for_reading(self, namespace: str, queue: str) -> None:
        """A frozen reader keeps its deliveries until the broker drops it. A new one would overtake them."""
        lock = READER_LOCK.format(namespace=namespace, digest=digest_of(queue))
        try:
            self._call("queue_declare", lock, exclusive=True, arguments={"x-queue-type": "classic"})
        except ChannelError as error:
            if error.code == LOCKED:
                raise BrokerUnavailable(
                    f"Another process is still connected as the reader of the queue {queue!r};"
                    " this one starts once that one has stopped, or the broker has dropped it"
                ) from None
            raise objection(self._connection, error, "queue", lock) from None

    def verify(self, namespace: str, queue: Queue | None) -> None:
        for name in {namespace, *(binding.exchange for binding in (queue.bindings if queue else ()))} - {""}:
            if not self._has_exchange(name):
                fix = "run `dostavka setup APP`" if name == namespace else "have its owner create it"
                raise TopologyError(f"The exchange {name!r} does not exist; {fix}")
        if queue and queue.owned and self.inspect(queue.name) is not None:
            self.declare_queue(queue.name)  # for a queue that exists, the broker only compares

    def unbind(self, queue: str, bindings: Sequence[Binding]) -> None:
        for binding in bindings:
            for method, target in (("exchange_unbind", SPARE.format(queue=queue)), ("queue_unbind", queue)):
                try:
                    self._call(method, target, binding.exchange, binding.routing_key)
                except ChannelError as error:
                    if not any(is_missing(error, kind) for kind in ("queue", "exchange", "binding")):
                        raise objection(self._connection, error, "queue", queue) from None

    def _declare_internal(self, name: str, auto_delete: bool) -> None:
        self._call(
            "exchange_declare",
            name,
            exchange_type="fanout",
            durable=True,
            auto_delete=auto_delete,
            internal=True,
        )

    def _has_exchange(self, name: str) -> bool:
        try:
            self._call("exchange_declare", name, passive=True)
        except ChannelError as error:
            return error.code != NOT_FOUND  # 4.3.0 forbids even the question.
        return True

    def _call(self, method: str, *names: str, **options: Any) -> Any:
        check_names(*names)
        return self._open_channel().call(method, *names, **options)

    def _open_channel(self) -> Channel:
        if not self._channel or self._channel.error:
            self._channel = self._connection.channel()
        return self._channel
