"""What a handler knows of its message, and what it can do in its transaction.

This is the public face. `handling/context.py` implements it, and holds what only the engine needs.
"""
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Generic, Never, NoReturn, Protocol, Self, overload

from typing_extensions import TypeVar

from dostavka.contracts import Command, Event, Message

SessionT = TypeVar("SessionT", default=Any, covariant=True)
T = TypeVar("T")


class AsyncSessionLike(Protocol):
    """An async session or connection, of SQLAlchemy or psycopg."""

    def commit(self) -> Awaitable[None]:
        """Its awaitable result is how a type checker tells it from a blocking one."""


class Written:
    """A result that an async handler may await, though it need not."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self


class MessageId(str, Written):
    """A written message's id."""

    __slots__ = ()


class MessageIds(list[str], Written):
    """The ids of several written messages, in order."""

    __slots__ = ()


class Context(ABC, Generic[SessionT]):
    """A handler's second argument: its message's identity, its session, and the ways to publish.

        @service.on(OrderPlaced)
        def charge(event: OrderPlaced, ctx: Context[Session]) -> None:
            ctx.session.add(Payment(order_id=event.order_id))
            ctx.publish(OrderPaid(order_id=event.order_id))

    All that is written through it commits with the message's receipt. If the handler raises, or the process
    crashes, none of it exists, and the next attempt gets a new context. It is valid only during its attempt.

    Name the session's class, as in `Context[Session]` or `Context[AsyncSession]`, and a type checker knows
    `ctx.session`. In a bare `Context` that is `Any`.

    A batch handler's context describes the batch's first message, and `each` has every message's own.
    """

    __slots__ = ()

    body: bytes
    """The message's bytes, as received."""
    properties: Mapping[str, Any]
    """Its AMQP properties, as received."""

    @property
    @abstractmethod
    def session(self) -> SessionT:
        """A new session from the application's factory, in the transaction that will hold the receipt.

        On Django it is the transaction's connection, which the models use by themselves.
        """

    @property
    @abstractmethod
    def each(self) -> Sequence[Context[SessionT]]:
        """In a batch, every message's own context. Otherwise only this one."""

    @property
    @abstractmethod
    def message(self) -> Message:
        """The decoded event or command."""

    @property
    @abstractmethod
    def id(self) -> str:
        """The message's id, which is the same on every attempt."""

    @property
    @abstractmethod
    def source(self) -> str:
        """The service or system that wrote the message."""

    @property
    @abstractmethod
    def type(self) -> str:
        """The message's type, such as `order.placed`."""

    @property
    @abstractmethod
    def key(self) -> str | None:
        """What the message is ordered within, if anything."""

    @property
    @abstractmethod
    def time(self) -> datetime | None:
        """When the message says that it happened."""

    @property
    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """The headers that its sender gave it. They are the same on every attempt, and after a replay.

        A batch has only those in the service's `propagate_headers`, which all of its messages share.
        """

    @property
    @abstractmethod
    def subscription_name(self) -> str:
        """The subscription that is handling the message."""

    @property
    @abstractmethod
    def attempt(self) -> int:
        """1 at first. A run that a crash or a deadlock undid does not count."""

    @property
    @abstractmethod
    def correlation_id(self) -> str:
        """The id of the message that began the chain, unless its sender chose another."""

    @property
    @abstractmethod
    def causation_id(self) -> str | None:
        """The id of the message whose handler wrote this one: for a reply, the command's."""

    @property
    @abstractmethod
    def command_id(self) -> str | None:
        """The id of the command that this message answers. None if it answers none, or another service's."""

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """The same on every attempt and different for every handler, for effects outside the database."""

    @overload
    def step(
        self: Context[AsyncSessionLike],
        name: str,
        function: Callable[[str], Awaitable[T]],
        *,
        returns: Any = ...,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self: Context[AsyncSessionLike], name: str, function: Callable[[str], T], *, returns: Any = ...
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(self, name: str, function: Callable[[str], T], *, returns: Any = ...) -> T: ...
    @abstractmethod
    def step(self, name: str, function: Callable[[str], Any], *, returns: Any = Any) -> Any:
        """Make an outside call once for this message, and return its result. In an async handler, await it.

            payment_id = ctx.step("charge", lambda key: provider.charge(total, idempotency_key=key).id)

        The result is stored in a commit of its own, which no rollback undoes. After a failure, a crash or a
        replay the handler starts again from its top, and this returns the stored result without calling.
        If `function` raises, nothing is stored. If the process dies between the call and that commit, the
        call is made again with the same key.

        Args:
            name: What the result is found by, so steps may be added and moved between attempts. It must be
                unique among the message's steps in this subscription.
            function: Makes the call. It gets the step's idempotency key, which never changes, and in an async
                handler it may be async. Keep database writes out of it: a later attempt skips it.
            returns: The result's type, if that is not plain JSON: a pydantic model, a dataclass, or a type
                such as `list[datetime]`.

        Raises:
            StepError: The name has been used in this attempt, or the result would not be read back equal
                or is over `max_size`. The message becomes a dead letter.
        """

    @abstractmethod
    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` once this attempt's commit is durable, in the handler's own context.

        It is not called if the attempt fails, or a savepoint around this call rolls back. Its error is
        logged and changes nothing else, and a crash loses it.

        Args:
            callback: A function of no arguments. With an async engine it may be async.
        """

    @abstractmethod
    def publish(
        self,
        event: Event,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> MessageId:
        """Write an event, which exists only if this attempt commits. An async handler need not await it.

        Args:
            event: What happened.
            id: Its id, by default one that a repeat of this run would give it again.
                A subscription takes each id of a service once.
            delay: The seconds to wait before it is sent.
            at: The time at which to send it, with a time zone.
            headers: Text for the receiver's `ctx.headers`. They are added to the propagated ones, and outrank them.

        Returns:
            The event's id.
        """

    @abstractmethod
    def publish_many(
        self,
        events: Iterable[Event],
        *,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> MessageIds:
        """Write several events, in order, which exist only if this attempt commits. Returns their ids.

        Args:
            events: What happened.
            delay: The seconds to wait before they are sent.
            at: The time at which to send them, with a time zone.
            headers: As for `publish`, for each of them.
        """

    @abstractmethod
    def send(
        self,
        command: Command,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> MessageId:
        """Write a command for its owner, which exists only if this attempt commits. Returns its id.

        Args:
            command: What to do.
            id: Its id, by default one that a repeat of this run would give it again.
                The same id twice is one command.
            delay: The seconds to wait before it is sent.
            at: The time at which to send it, with a time zone.
            headers: As for `publish`.
        """

    @overload
    def cancel(self: Context[Never], message_id: str) -> Any: ...  # a bare `Context` may be of either kind
    @overload
    def cancel(self: Context[AsyncSessionLike], message_id: str) -> Coroutine[Any, Any, bool]: ...
    @overload
    def cancel(self, message_id: str) -> bool: ...
    @abstractmethod
    def cancel(self, message_id: str) -> Any:
        """Withdraw a delayed message, if this attempt commits. In an async handler, await it.

        Args:
            message_id: What `publish` or `send` returned.

        Returns:
            False if the message has fallen due, or never was.
        """

    @abstractmethod
    def reply(self, event: Event) -> MessageId:
        """Answer a command, if this attempt commits. The sender finds the command's id in `ctx.command_id`.

        Args:
            event: The answer. Any other service may subscribe to it too.
        """

    @abstractmethod
    def refuse(self, reason: str) -> NoReturn:
        """End the handler, undo its writes, and answer the command with a `Refusal`. Nothing is retried.

        Args:
            reason: What the sender reads in `Refusal.reason`.
        """
