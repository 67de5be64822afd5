"""What a handler knows of its message, and what it can do in its transaction."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NoReturn, Self

from dostavka.contracts import ANYONE, Command, Decoded, Event, Message, Refusal, spec_of
from dostavka.contracts.arrival import label
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError, ContractError
from dostavka.handling.transaction import HandlerTransaction
from dostavka.publishing.drafts import Draft, draft
from dostavka.store import outbox
from dostavka.store.records import SEPARATOR, Delivery, route_to

_KEYS = uuid.UUID("6f1f0c5e-6d0b-4b53-9f0e-0d05ad0a7ca1")


class Refused(BaseException):
    """Carries `ctx.refuse` out of the handler, past any `except Exception`."""

    def __init__(self, context: Context, answer: Refusal) -> None:
        self.context = context
        self.answer = answer


class Written:
    """A result that an async handler may await, though it need not."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self


class MessageId(str, Written):
    __slots__ = ()


class MessageIds(list[str], Written):
    __slots__ = ()


class Context:
    """A handler's second argument: its message's identity, its session, and the ways to publish in its transaction.

    It is valid only while its handler runs. In a batch, `each` has every message's own context.
    """

    __slots__ = (
        "_each",
        "body",
        "decoded",
        "delivery",
        "handler_number",
        "properties",
        "service",
        "subscription",
        "transaction",
    )

    def __init__(
        self,
        service: Declaration,
        subscription: Subscription,
        transaction: HandlerTransaction,
        delivery: Delivery,
        decoded: Decoded,
        body: bytes,
        properties: Mapping[str, Any],
        each: Sequence[Context] | None = None,
    ) -> None:
        self.service = service
        self.subscription = subscription
        self.transaction = transaction
        self.delivery = delivery
        self.decoded = decoded
        self.body = body
        """The message's bytes, as received."""
        self.properties = properties
        """Its AMQP properties, with `headers` among them."""
        self.handler_number = 0
        """Which of the subscription's handlers of this contract is running."""
        self._each = each

    def for_batch(self, each: Sequence[Context]) -> Context:
        return Context(
            self.service,
            self.subscription,
            self.transaction,
            self.delivery,
            self.decoded,
            self.body,
            self.properties,
            each,
        )

    @property
    def session(self) -> Any:
        """A new session from the application's factory, in the transaction that will hold the receipt."""
        return self.transaction.session

    @property
    def each(self) -> Sequence[Context]:
        """In a batch, every message's own context. Otherwise only this one."""
        return self._each or (self,)

    @property
    def message(self) -> Message:
        """The decoded event or command."""
        return self.decoded.message

    @property
    def id(self) -> str:
        """The message's id, which is the same on every attempt."""
        return self.delivery.id

    @property
    def source(self) -> str:
        """The service or system that wrote the message."""
        return self.delivery.source

    @property
    def type(self) -> str:
        """The message's type, such as `order.placed`."""
        return self.decoded.type

    @property
    def key(self) -> str | None:
        """What the message is ordered within, if anything."""
        return None if self.delivery.key is None else self.delivery.key.partition(SEPARATOR)[0]

    @property
    def time(self) -> datetime | None:
        """When the message says that it happened."""
        return self.decoded.time

    @property
    def attempt(self) -> int:
        """1 at first. A run that a crash or a deadlock undid does not count."""
        return self.delivery.attempts + 1

    @property
    def correlation_id(self) -> str:
        """The id of the message that began the chain, unless its sender chose another."""
        return self.decoded.correlation_id or self.id

    @property
    def causation_id(self) -> str | None:
        """The id of the message whose handler wrote this one: for a reply, the command's."""
        return self.decoded.causation_id

    @property
    def command_id(self) -> str | None:
        """The id of the command that this message answers. None if it answers none, or another service's."""
        return self.causation_id if self.decoded.reply_to in (self.service.name, ANYONE) else None

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt and different for every handler, for effects outside the database."""
        self._one_message("idempotency_key")
        parts = [self.subscription.queue_name, self.source, self.id]
        if self.handler_number:
            parts.append(str(self.handler_number))
        return str(uuid.uuid5(_KEYS, SEPARATOR.join(parts)))

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` once this attempt's commit is durable, in the handler's own context.

        It is not called if the attempt fails, or a savepoint around this call rolls back. Its error is
        logged and changes nothing else, and a crash loses it. With an async engine it may be async.
        """
        if not callable(callback):
            raise ConfigurationError(
                f"on_commit takes a function to call later, not {type(callback).__name__}"
            )
        self.service.database.check_handler(callback)
        self.transaction.on_commit(callback)

    def publish(
        self,
        event: Event,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> MessageId:
        """Write an event, which exists only if this attempt commits. The arguments are as for `Service.publish`."""
        messages = draft(self.service, [event], id=id, delay=delay, at=at, cause=self.cause)
        return MessageId(self._write(messages)[0])

    def publish_many(
        self, events: Iterable[Event], *, delay: float | timedelta | None = None, at: datetime | None = None
    ) -> MessageIds:
        """As `publish`, for several events in order."""
        return self._write(draft(self.service, events, delay=delay, at=at, cause=self.cause))

    def send(
        self,
        command: Command,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> MessageId:
        """As `publish`, for a command."""
        messages = draft(self.service, [command], command=True, id=id, delay=delay, at=at, cause=self.cause)
        return MessageId(self._write(messages)[0])

    def cancel(self, message_id: str) -> Any:
        """Withdraw a delayed message. False if it has fallen due, or never was. In an async handler, await it."""
        return self.service.database.write(
            self.session,
            lambda sql: outbox.cancel(sql, self.service.full_name, message_id),
            self.service.full_name,
            None,
        )

    def reply(self, event: Event) -> MessageId:
        """Answer a command. The sender finds the command's id in its own `ctx.command_id`."""
        self._command("reply")
        # An envelope's ids are shared by all its senders. Any other id is unique only within its source.
        sender = self.source if self.decoded.envelope is None else ANYONE
        answer = draft(self.service, [event], cause=self, reply_to=sender)
        queue = self.properties.get("reply_to")
        if queue and self.subscription.may_answer_in(queue):
            # An AMQP caller waits in a queue of its own, and knows its answer by the correlation id it chose.
            correlation_id = label(self.properties.get("correlation_id")) or self.id
            answer.rows[0] |= {"route": route_to("", queue), "correlation_id": correlation_id}
        return MessageId(self._write(answer)[0])

    def refuse(self, reason: str) -> NoReturn:
        """End the handler, undo its writes, and answer the command with a `Refusal`."""
        self._command("refuse")
        answer = Refusal(command_id=self.id, command_type=self.type, reason=reason, owner=self.service.name)
        raise Refused(self, answer)

    @property
    def cause(self) -> Context | None:
        """What its messages are caused by. A whole batch is no one message's cause."""
        return self if self._each is None else None

    def _write(self, messages: Draft) -> MessageIds:
        self.transaction.write(messages.write)
        return MessageIds(messages.ids)

    def _command(self, verb: str) -> None:
        self._one_message(verb)
        if not spec_of(type(self.message)).is_command:
            raise ContractError(
                f"ctx.{verb} answers a command, and {self.type} is an event; use publish or Reject"
            )

    def _one_message(self, name: str) -> None:
        if self._each is not None:
            raise ContractError(
                f"a batch has no single {name}; use that of a message's own context, in ctx.each"
            )
