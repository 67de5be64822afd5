"""The ways to write a message. Each gives a coroutine for an async session, and its result for any other."""
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Coroutine, Iterable
from datetime import datetime, timedelta
from typing import Any, Protocol, TypedDict, TypeVar, Unpack, overload

from dostavka.contracts import Command, Event
from dostavka.declarations.declaration import Declaration
from dostavka.publishing.drafts import draft
from dostavka.store import outbox
from dostavka.store.sql import Sql

T = TypeVar("T")
Later = Coroutine[Any, Any, T]
Delay = float | timedelta | None


class Async(Protocol):
    """An async session or connection, of SQLAlchemy or psycopg."""

    async def commit(self) -> None: ...


class Timing(TypedDict, total=False):
    delay: Delay
    at: datetime | None


class Options(Timing, total=False):
    id: str | None
    correlation_id: str | None


class PublishingService(Declaration):
    @overload
    def publish(self, session: Async, event: Event, **options: Unpack[Options]) -> Later[str]: ...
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
    ) -> Any:
        """Write an event in the session's transaction and return its id."""
        messages = draft(self, [event], id=id, correlation_id=correlation_id, delay=delay, at=at)
        return self._write(session, lambda sql: messages.write(sql)[0])

    @overload
    def send(self, session: Async, command: Command, **options: Unpack[Options]) -> Later[str]: ...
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
    ) -> Any:
        """Write a command for its owner and return its id. The same id twice is one command."""
        messages = draft(
            self, [command], command=True, id=id, correlation_id=correlation_id, delay=delay, at=at
        )
        return self._write(session, lambda sql: messages.write(sql)[0])

    @overload
    def publish_many(
        self, session: Async, events: Iterable[Event], **timing: Unpack[Timing]
    ) -> Later[list[str]]: ...
    @overload
    def publish_many(
        self, session: object, events: Iterable[Event], **timing: Unpack[Timing]
    ) -> list[str]: ...
    def publish_many(
        self, session: object, events: Iterable[Event], *, delay: Delay = None, at: datetime | None = None
    ) -> Any:
        """Write several events, in order, and return their ids. If one is refused, none is written."""
        return self._write(session, draft(self, events, delay=delay, at=at).write)

    @overload
    def cancel(self, session: Async, message_id: str) -> Later[bool]: ...
    @overload
    def cancel(self, session: object, message_id: str) -> bool: ...
    def cancel(self, session: object, message_id: str) -> Any:
        """Withdraw a delayed message, in the session's transaction. False if it has fallen due, or never was."""
        return self._write(session, lambda sql: outbox.cancel(sql, self.full_name, message_id))

    def _write(self, session: object, work: Callable[[Sql], object]) -> Any:
        return self.database.write(session, work, self.full_name, self.wake_relay)
