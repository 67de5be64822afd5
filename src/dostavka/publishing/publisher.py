"""The ways to write a message. Each gives a coroutine for an async session, and its result for any other."""
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, TypedDict, TypeVar, Unpack, overload

from dostavka.contracts import Command, Event
from dostavka.declarations.context import AsyncSessionLike
from dostavka.declarations.declaration import Declaration
from dostavka.publishing.drafts import draft, follow_up_ids
from dostavka.store import outbox
from dostavka.store.sql import Sql

T = TypeVar("T")
Later = Coroutine[Any, Any, T]
Delay = float | timedelta | None


class Common(TypedDict, total=False):
    """The options of every way to write a message."""

    delay: Delay
    at: datetime | None
    headers: Mapping[str, str] | None


class Options(Common, total=False):
    """The options for writing a single message."""

    id: str | None
    correlation_id: str | None


class PublishingService(Declaration):
    """The methods that write messages, which `Service` inherits."""

    @overload
    def publish(self, session: AsyncSessionLike, event: Event, **options: Unpack[Options]) -> Later[str]: ...
    @overload
    def publish(self, session: object, event: Event, **options: Unpack[Options]) -> str: ...
    def publish(
        self,
        session: object,
        event: Event,
        *,
        id: str | None = None,
        correlation_id: str | None = None,
        delay: Delay = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """Write an event in the session's transaction. It is sent if that commits, and never if it rolls back.

        Args:
            session: The session or connection of your open transaction. With an async one, await the call.
            event: What happened.
            id: Its id, by default a new one. A subscription takes each id of a service once.
            correlation_id: Names the chain that it begins; by default its own id.
            delay: The seconds to wait before it is sent.
            at: The time at which to send it, with a time zone.
            headers: Text for the receiver's `ctx.headers`, up to 8 KB in all.

        Returns:
            The event's id.
        """
        messages = draft(
            self,
            [event],
            id=id,
            make_id=follow_up_ids(session),
            correlation_id=correlation_id,
            delay=delay,
            at=at,
            headers=headers,
        )
        return self._write(session, lambda sql: messages.write(sql)[0])

    @overload
    def send(self, session: AsyncSessionLike, command: Command, **options: Unpack[Options]) -> Later[str]: ...
    @overload
    def send(self, session: object, command: Command, **options: Unpack[Options]) -> str: ...
    def send(
        self,
        session: object,
        command: Command,
        *,
        id: str | None = None,
        correlation_id: str | None = None,
        delay: Delay = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """Write a command in the session's transaction. It is sent if that commits, and never if it rolls back.

        Args:
            session: The session or connection of your open transaction. With an async one, await the call.
            command: What its owner is to do.
            id: Its id, by default a new one. The same id twice is one command.
            correlation_id: Names the chain that it begins; by default its own id.
            delay: The seconds to wait before it is sent.
            at: The time at which to send it, with a time zone.
            headers: Text for the receiver's `ctx.headers`, up to 8 KB in all.

        Returns:
            The command's id, which `answer` takes.
        """
        messages = draft(
            self,
            [command],
            command=True,
            id=id,
            make_id=follow_up_ids(session),
            correlation_id=correlation_id,
            delay=delay,
            at=at,
            headers=headers,
        )
        return self._write(session, lambda sql: messages.write(sql)[0])

    @overload
    def publish_many(
        self, session: AsyncSessionLike, events: Iterable[Event], **options: Unpack[Common]
    ) -> Later[list[str]]: ...
    @overload
    def publish_many(
        self, session: object, events: Iterable[Event], **options: Unpack[Common]
    ) -> list[str]: ...
    def publish_many(
        self,
        session: object,
        events: Iterable[Event],
        *,
        delay: Delay = None,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """Write several events in the session's transaction. They are sent if that commits.

        Args:
            session: As for `publish`.
            events: What happened, in order. If one is refused, none is written.
            delay: The seconds to wait before they are sent.
            at: The time at which to send them, with a time zone.
            headers: As for `publish`, for each of them.

        Returns:
            Their ids.
        """
        messages = draft(self, events, make_id=follow_up_ids(session), delay=delay, at=at, headers=headers)
        return self._write(session, messages.write)

    @overload
    def cancel(self, session: AsyncSessionLike, message_id: str) -> Later[bool]: ...
    @overload
    def cancel(self, session: object, message_id: str) -> bool: ...
    def cancel(self, session: object, message_id: str) -> Any:
        """Withdraw a delayed message, in the session's transaction. If that rolls back, the message stays.

        Args:
            session: As for `publish`.
            message_id: What `publish` or `send` returned.

        Returns:
            False if the message has fallen due, or never was.
        """
        return self._write(session, lambda sql: outbox.cancel(sql, self.full_name, message_id))

    def _write(self, session: object, work: Callable[[Sql], object]) -> Any:
        return self.database.write(session, work, self.full_name, self.wake_relay)
