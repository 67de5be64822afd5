"""What every save hook shares: a message that waits on an entity, and the choice of its service."""

import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID
from weakref import WeakSet

from dostavka.contracts import Message, encode
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError
from dostavka.publishing.drafts import (
    Draft,
    current_cause,
    current_headers,
    current_service,
    draft,
    follow_up_ids,
    spec_for,
    with_content,
    with_propagated,
)

SERVICES: WeakSet[Declaration] = WeakSet()
"""Where the save hook looks for the service of a session's database."""

_order = itertools.count()
_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None), Decimal, UUID, date, datetime})


def next_order() -> int:
    """A number above all earlier ones. Messages that are written later than they were made are sorted by it."""
    return next(_order)


@dataclass(frozen=True)
class _Cause:
    id: str
    correlation_id: str


class Recorded:
    """A message that is checked and has its id. `service` is None while nothing shows whose it will be."""

    _headers: Mapping[str, str] = {}
    """The default is for an entity that an older release has pickled."""

    def __init__(
        self,
        message: Message,
        service: Declaration | None,
        headers: Mapping[str, str] | None,
        session: object,
    ) -> None:
        """`session` is the one that will write it, if that is known."""
        self.order = next_order()
        self.written = False
        """Whether a transaction that has not rolled back holds it."""
        cause = current_cause.get()
        self._cause = None if cause is None else _Cause(cause.id, cause.correlation_id)
        self._headers = with_propagated(current_headers.get(), headers)
        self._drafted: tuple[Declaration, Draft] | None = None
        make_id = follow_up_ids(session)
        service = service or _likely_service()
        if service is None:
            spec = spec_for(message, None)
            make_id = make_id and with_content(make_id, spec, None, None, self._headers)
            limit = max((one.max_size for one in SERVICES), default=sys.maxsize)
            self.id = encode(message, source="-", make_id=make_id, max_size=limit).id
        else:
            self._drafted = (
                service,
                draft(
                    service,
                    [message],
                    command=None,
                    make_id=make_id,
                    headers=self._headers,
                    cause=self._cause,
                ),
            )
            self.id = self._drafted[1].ids[0]
        self._message = _snapshot(message)

    def rows(self, service: Declaration) -> list[dict[str, Any]]:
        if self._drafted is None or self._drafted[0] is not service:
            made = draft(
                service, [self._message], command=None, id=self.id, headers=self._headers, cause=self._cause
            )
            self._drafted = service, made
        return self._drafted[1].rows

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_drafted": None}  # an entity may be pickled, and a service cannot be


def _likely_service() -> Declaration | None:
    """The process's only service, so that a message is encoded once and not again when its entity is saved.

    A wrong guess must leave no trace, so a service with publish hooks is never guessed.
    """
    if len(SERVICES) != 1:
        return None
    return next((service for service in list(SERVICES) if not service.hooks.publish), None)


def _snapshot(message: Message) -> Message:
    """The message as it is now. A frozen model can still hold a list that the entity goes on changing."""
    if message.__pydantic_private__ or not _IMMUTABLE.issuperset(map(type, vars(message).values())):
        return message.model_copy(deep=True)
    return message if message.model_config.get("frozen") else message.model_copy()


def drafted(service: Declaration, recorded: Iterable[Recorded]) -> Draft:
    return Draft([row for one in recorded for row in one.rows(service)], None, None)


def named_service(entity_class: type) -> Declaration | None:
    """The class's own `__service__`, if it has one."""
    service = getattr(entity_class, "__service__", None)
    if service is not None and not isinstance(service, Declaration):
        raise ConfigurationError(
            f"{entity_class.__name__}.__service__ must be a dostavka.Service, not {type(service).__name__}"
        )
    return service


def service_for(
    entity_class: type, is_here: Callable[[Declaration], bool], place: Callable[[], str]
) -> Declaration:
    """The class's own service, else the running handler's, else the only one on the entity's database.

    `place` names that database, and is called only for an error.
    """
    if service := named_service(entity_class):
        return service
    if (service := current_service.get()) and is_here(service):
        return service
    found = {one.full_name: one for one in list(SERVICES) if is_here(one)}
    if len(found) == 1:
        return found.popitem()[1]
    name = entity_class.__name__
    if found:
        raise ConfigurationError(
            f"{name} records messages in {place()}, which {' and '.join(sorted(found))} share;"
            f" say whose they are with `{name}.__service__ = service`"
        )
    raise ConfigurationError(
        f"{name} records messages in {place()}, and no service is declared on that database;"
        f" import the module that creates the Service, or set `{name}.__service__ = service`"
    )
