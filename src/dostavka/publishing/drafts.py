"""Turns events and commands into outbox rows, in the caller's transaction."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Protocol

from pydantic_core import to_json

from dostavka.contracts import Encoded, Message, Spec, bounded, encode, spec_of
from dostavka.contracts.headers import checked_own_headers
from dostavka.contracts.writer import check_attribute
from dostavka.declarations.context import Context
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.hooks import Publication, PublishHook
from dostavka.declarations.retry import require_number
from dostavka.errors import ConfigurationError, ContractError, MessageTooLarge
from dostavka.store import outbox
from dostavka.store.records import SCHEDULE, route_to
from dostavka.store.sql import Sql
from dostavka.transports.answers import COPY_TO

_TRACE_HEADERS = {"traceparent", "tracestate", "baggage"}
"""Telemetry writes these as an envelope's headers, and its values are the newer ones."""


class Cause(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def correlation_id(self) -> str: ...


MakeId = Callable[[bytes], str]
"""Gives a new message its id. It is called with all that tells the message from another."""


class Handled(Cause, Protocol):
    def follow_up_ids(self, session: object) -> MakeId | None:
        """What names the messages that are written in this session, if it is in the handler's transaction."""


current_cause: ContextVar[Handled | None] = ContextVar("dostavka_cause", default=None)
"""The message being handled, so that every way of publishing within its handler continues its chain."""
current_service: ContextVar[Declaration | None] = ContextVar("dostavka_service", default=None)
"""The service whose handler is running."""
current_headers: ContextVar[Mapping[str, str] | None] = ContextVar("dostavka_headers", default=None)
"""The propagated headers of the message or batch being handled."""


@dataclass(slots=True)
class Draft:
    """Messages that are checked and encoded, ready to be written. Their bytes never change again."""

    rows: list[dict[str, Any]]
    delay: float | None
    at: float | None

    @property
    def ids(self) -> list[str]:
        return [row["id"] for row in self.rows]

    def write(self, sql: Sql) -> list[str]:
        if self.delay is None and self.at is None:
            outbox.add(sql, self.rows)
        else:
            outbox.schedule(sql, self.rows, self.delay, self.at)
        return self.ids


def draft(
    service: Declaration,
    messages: Iterable[Message],
    *,
    command: bool | None = False,
    id: str | None = None,
    make_id: MakeId | None = None,
    correlation_id: str | None = None,
    delay: float | timedelta | None = None,
    at: datetime | None = None,
    headers: Mapping[str, str] | None = None,
    cause: Cause | None = None,
    reply_to: str | None = None,
    schedule: str | None = None,
    is_internal: bool = False,
) -> Draft:
    """`command` says which kind the caller means; None takes either.

    A message that `is_internal` is written outside any handler or request, so publish hooks do not see it.
    """
    if delay is not None:
        if at is not None:
            raise ConfigurationError("give either delay= or at=, not both")
        delay = delay.total_seconds() if isinstance(delay, timedelta) else delay
        require_number("delay=", delay, 0)
    if at is not None and (not isinstance(at, datetime) or at.utcoffset() is None):
        raise ConfigurationError(
            f"at= needs a datetime with a time zone, such as datetime.now(UTC), not {at!r}"
        )
    if isinstance(messages, Message):
        raise ContractError("publish_many takes a list of events; use publish for one")
    if correlation_id:
        check_attribute("correlation_id=", correlation_id)
    causation_id = None
    if cause := cause or current_cause.get():
        causation_id, correlation_id = cause.id, correlation_id or cause.correlation_id
    correlation_id = bounded(correlation_id) if correlation_id else None
    headers = with_propagated(current_headers.get(), headers)

    def encoded(message: Message, extensions: dict[str, str] | None) -> Encoded:
        return encode(
            message,
            source=service.stored_name,
            id=id,
            make_id=make_id and with_content(make_id, spec_of(type(message)), delay, at, headers),
            correlation_id=correlation_id,
            causation_id=causation_id,
            reply_to=reply_to,
            extensions=extensions,
            max_size=service.max_size,
        )

    rows = []
    for message in messages:
        spec = spec_for(message, command)
        if service.hooks.publish and not is_internal:
            publication = Publication(message, cause if isinstance(cause, Context) else None, dict(headers))
            result = _encode_within_hooks(service.hooks.publish, publication, encoded)
        else:
            result = encoded(message, None)
            if headers:
                _add_headers(result, headers)
        # A handler cannot wait for an answer, so its commands ask for no copy of one.
        if spec.is_command and service.retention.answers and current_service.get() is None:
            result.headers = {**(result.headers or {}), COPY_TO: service.full_name}
        if schedule is not None:
            result.headers = {**(result.headers or {}), SCHEDULE: schedule}
        route = route_to(spec.exchange, spec.routing_key)
        rows.append(
            {
                "service": service.full_name,
                "id": result.id,
                "source": None if result.source == service.stored_name else result.source,
                "type": result.type,
                "message_key": result.key,
                "route": None if route == result.type else route,
                "content_type": None if result.content_type == outbox.CLOUDEVENTS else result.content_type,
                "correlation_id": correlation_id,
                "causation_id": causation_id,
                "headers": to_json(result.headers).decode() if result.headers else None,
                "body": result.body,
                "command": int(spec.is_command),
            }
        )
    return Draft(rows, None if delay is None else float(delay), None if at is None else at.timestamp())


def follow_up_ids(session: object) -> MakeId | None:
    """What names a message that is written in this session, if that is a running handler's."""
    handled = current_cause.get()
    return None if handled is None else handled.follow_up_ids(session)


def with_content(
    make_id: MakeId, spec: Spec, delay: object, at: datetime | None, headers: Mapping[str, str]
) -> MakeId:
    """For `encode`, which knows only a message's data."""
    others = to_json([spec.type, spec.version, spec.exchange, spec.routing_key, delay, at, headers])
    return lambda data: make_id(others + data)


def with_propagated(propagated: Mapping[str, str] | None, given: Mapping[str, str] | None) -> dict[str, str]:
    """The headers of a new message, checked. What its writer gives outranks what is propagated."""
    headers = {} if given is None or given == {} else checked_own_headers(given)
    return checked_own_headers({**propagated, **headers}) if propagated else headers


def _encode_within_hooks(
    hooks: list[PublishHook],
    publication: Publication,
    encoded: Callable[[Message, dict[str, str] | None], Encoded],
) -> Encoded:
    errors: list[BaseException] = []
    with ExitStack() as held:
        try:
            for hook in hooks:
                if isinstance(manager := hook(publication), AbstractContextManager):
                    held.enter_context(manager)
            try:
                result = encoded(publication.message, publication.extensions)
            except MessageTooLarge:  # a message that fits must not be refused for its trace context
                result = encoded(publication.message, None)
            _add_headers(result, checked_own_headers(publication.headers))
            publication.id = result.id
            return result
        except BaseException as error:
            errors.append(error)
            raise
    raise errors[0]  # a hook has swallowed it, and there is still no message


def _add_headers(message: Encoded, headers: Mapping[str, str]) -> None:
    """A contract with an envelope has headers of its own, by which its readers know the message."""
    own = message.headers or {}
    for name in (headers.keys() & own.keys()) - _TRACE_HEADERS:
        raise ContractError(f"the envelope of {message.type} writes the header {name}; choose another name")
    message.headers = {**headers, **own}


def spec_for(message: Message, command: bool | None) -> Spec:
    if isinstance(message, type):
        raise ContractError(f"{message.__name__} is a class; pass an instance, as in {message.__name__}(...)")
    spec = spec_of(type(message))
    if spec.is_command and command is False:
        raise ContractError(f"{spec.type} is a command, which has one owner; use send, not publish")
    if command and not spec.is_command:
        raise ContractError(f"{spec.type} is an event, which any service may hear; use publish, not send")
    return spec
