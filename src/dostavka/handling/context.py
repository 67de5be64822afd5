"""The `Context` that handlers get, joined to their message and their transaction."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from types import MappingProxyType
from typing import Any, NoReturn

from dostavka.contracts import ANYONE, Command, Decoded, Event, Message, Refusal, spec_of
from dostavka.contracts.arrival import label
from dostavka.contracts.headers import received_headers
from dostavka.contracts.keys import new_id
from dostavka.declarations.context import Context, MessageId, MessageIds
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError, ContractError
from dostavka.handling.headers import BatchHeaders
from dostavka.handling.steps import StepCall
from dostavka.handling.transaction import HandlerTransaction
from dostavka.publishing import answers
from dostavka.publishing.drafts import Draft, MakeId, draft, with_propagated
from dostavka.store import outbox
from dostavka.store.records import REBUILT, SEPARATOR, Delivery, route_to, split_key

_KEYS = uuid.UUID("6f1f0c5e-6d0b-4b53-9f0e-0d05ad0a7ca1")


class Refused(BaseException):
    """Carries `ctx.refuse` out of the handler, past any `except Exception`."""

    def __init__(self, context: HandlerContext, answer: Draft) -> None:
        self.context = context
        self.answer = answer


class HandlerContext(Context):
    """`Context` says what its public names mean. The others are the engine's."""

    __slots__ = (
        "_each",
        "_headers",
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
        each: Sequence[HandlerContext] | None = None,
    ) -> None:
        self.service = service
        self.subscription = subscription
        self.transaction = transaction
        self.delivery = delivery
        self.decoded = decoded
        self.body = body
        self.properties = properties
        self.handler_number = 0
        """Which of the subscription's handlers of this contract is running."""
        self._each = each
        self._headers: Mapping[str, str] | None = None

    @staticmethod
    def of(context: Context) -> HandlerContext:
        """The engine's side of a context that has passed through a public interface."""
        assert isinstance(context, HandlerContext)
        return context

    def for_batch(self, each: Sequence[HandlerContext]) -> HandlerContext:
        return HandlerContext(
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
        return self.transaction.session

    @property
    def each(self) -> Sequence[HandlerContext]:
        return self._each or (self,)

    @property
    def message(self) -> Message:
        return self.decoded.message

    @property
    def id(self) -> str:
        return self.delivery.id

    @property
    def source(self) -> str:
        return self.delivery.source

    @property
    def type(self) -> str:
        return self.decoded.type

    @property
    def key(self) -> str | None:
        return split_key(self.delivery.key)[0]

    @property
    def time(self) -> datetime | None:
        return self.decoded.time

    @property
    def headers(self) -> Mapping[str, str]:
        if self._headers is None:
            if self._each is None:
                self._headers = MappingProxyType(received_headers(self.properties))
            else:
                self._headers = BatchHeaders(self.propagated_headers, self._each)
        return self._headers

    @property
    def propagated_headers(self) -> dict[str, str]:
        """Those of its headers that pass on to all that its handler writes."""
        if not (names := self.service.propagate_headers):
            return {}
        headers = self.each[0].headers
        return {name: headers[name] for name in names if name in headers}

    @property
    def subscription_name(self) -> str:
        return self.subscription.name

    @property
    def attempt(self) -> int:
        return self.delivery.attempts + 1

    @property
    def correlation_id(self) -> str:
        return self.decoded.correlation_id or self.id

    @property
    def causation_id(self) -> str | None:
        return self.decoded.causation_id

    @property
    def command_id(self) -> str | None:
        addressee = self.decoded.reply_to
        is_ours = addressee in (self.service.name, ANYONE) or addressee in self.service.other_names
        return self.causation_id if is_ours else None

    @property
    def idempotency_key(self) -> str:
        self._one_message("idempotency_key")
        return self._key_for(str(self.handler_number)) if self.handler_number else self._key_for()

    def _key_for(self, *effect: str) -> str:
        parts = [self.subscription.lasting_name, self.source, self.id, *effect]
        return str(uuid.uuid5(_KEYS, SEPARATOR.join(parts)))

    def step(self, name: str, function: Callable[[str], Any], *, returns: Any = Any) -> Any:
        self._one_message("step")
        steps = self.transaction.begin_steps(self.service.max_size)
        with steps.own_errors():
            call = StepCall(self.subscription.queue_name, self.delivery, name, function, returns)
        # Not the handler's number, which changes when another handler is declared before it.
        key = self._key_for("step", name)
        return steps.run_async(call, key) if self.transaction.can_await else steps.run(call, key)

    def on_commit(self, callback: Callable[[], object]) -> None:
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
        headers: Mapping[str, str] | None = None,
    ) -> MessageId:
        messages = self._draft([event], id=id, delay=delay, at=at, headers=headers)
        return MessageId(self._write(messages)[0])

    def publish_many(
        self,
        events: Iterable[Event],
        *,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> MessageIds:
        return self._write(self._draft(events, delay=delay, at=at, headers=headers))

    def send(
        self,
        command: Command,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> MessageId:
        messages = self._draft([command], command=True, id=id, delay=delay, at=at, headers=headers)
        return MessageId(self._write(messages)[0])

    def cancel(self, message_id: str) -> Any:
        return self.service.database.write(
            self.session,
            lambda sql: outbox.cancel(sql, self.service.full_name, message_id),
            self.service.full_name,
            None,
        )

    def reply(self, event: Event) -> MessageId:
        self._command("reply")
        return MessageId(self._write(self._draft_answer(event))[0])

    def _draft_answer(self, event: Event) -> Draft:
        # An envelope's ids are shared by all its senders. Any other id is unique only within its source.
        sender = self.source if self.decoded.envelope is None else ANYONE
        answer = self._draft([event], reply_to=sender)
        queue = self.properties.get("reply_to")
        if queue and self.subscription.may_answer_in(queue):
            # An AMQP caller waits in a queue of its own, and knows its answer by the correlation id it chose.
            correlation_id = label(self.properties.get("correlation_id")) or self.id
            answer.rows[0] |= {"route": route_to("", queue), "correlation_id": correlation_id}
        answers.address(answer, self.delivery, self.properties.get("headers") or {}, self.service.namespace)
        return answer

    def refuse(self, reason: str) -> NoReturn:
        self._command("refuse")
        answer = Refusal(command_id=self.id, command_type=self.type, reason=reason, owner=self.service.name)
        # Drafted here, where publish hooks see the context variables that the handler's middleware has set.
        raise Refused(self, self._draft_answer(answer))

    @property
    def cause(self) -> HandlerContext | None:
        """What its messages are caused by. A whole batch is no one message's cause."""
        return self if self._each is None else None

    def follow_up_id(self, content: bytes) -> str:
        """The id of a message that is written in the handler's transaction."""
        # Another run would make other batches. And a rebuild is meant to publish everything anew: if only
        # what its new code has changed got through, a subscriber could end on an outdated value.
        if self._each is not None or REBUILT in self.properties:
            return new_id()
        ids = self.transaction.follow_up_ids
        return ids.next(self.subscription.lasting_name, self.delivery, self.decoded.time, content)

    def follow_up_ids(self, session: object) -> MakeId | None:
        # In a transaction of its own a message can commit with each attempt, and each of those counts.
        transaction = self.transaction
        is_open = not transaction.has_ended and not transaction.has_sent_commit
        return self.follow_up_id if is_open and transaction.includes(session) else None

    def _draft(
        self, messages: Iterable[Message], headers: Mapping[str, str] | None = None, **options: Any
    ) -> Draft:
        # Not left to the context variable, which a thread that the handler has started does not have.
        if self.service.propagate_headers:
            headers = with_propagated(self.propagated_headers, headers)
        return draft(
            self.service, messages, make_id=self.follow_up_id, headers=headers, cause=self.cause, **options
        )

    def _write(self, messages: Draft) -> MessageIds:
        self.transaction.write_messages(messages)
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
