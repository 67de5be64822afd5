"""Notes what a service writes and what fails in it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from dostavka.contracts import Encoded, Message, spec_of
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ContractError
from dostavka.handling.context import HandlerContext
from dostavka.operations.common import short_name, split_key
from dostavka.store.records import Delivery, Failure, Outgoing
from dostavka.transports.port import Outcome


@dataclass(frozen=True)
class Failed:
    """A failed attempt. A message that could not be read has attempt 0, and a `ContractError`."""

    service: str
    subscription: str
    id: str
    type: str
    key: str | None
    attempt: int
    reason: str
    error: BaseException
    dead: bool


class Witness:
    """An observer that passes everything on to the service's own, so that telemetry can be tested too."""

    def __init__(self, service: Declaration, failures: list[Failed]) -> None:
        self.contracts: dict[tuple[str, int], type[Message]] = {}
        """By type and version, since nothing else leads from a message's bytes back to its class."""
        self._service = service
        self._failures = failures
        self.observer = service.observer

    @contextmanager
    def creating(self, message: Message, cause: object = None) -> Iterator[dict[str, str]]:
        spec = spec_of(type(message))
        self.contracts[spec.type, spec.version] = type(message)
        with (
            nullcontext({}) if self.observer is None else self.observer.creating(message, cause) as extensions
        ):
            yield extensions

    def created(self, message: Encoded) -> None:
        if self.observer is not None:
            self.observer.created(message)

    def sent(self, messages: Sequence[Outgoing], outcomes: Sequence[Outcome], seconds: float) -> None:
        if self.observer is not None:
            self.observer.sent(messages, outcomes, seconds)

    def received(self, queue: str, count: int) -> None:
        if self.observer is not None:
            self.observer.received(queue, count)

    def handling(self, queue: str, contexts: Sequence[HandlerContext]) -> AbstractContextManager[object]:
        return nullcontext() if self.observer is None else self.observer.handling(queue, contexts)

    def finished(
        self, queue: str, handled: Sequence[Delivery], failed: Sequence[tuple[Delivery, Failure]]
    ) -> None:
        self._failures += [
            Failed(
                self._service.name,
                short_name(self._service, queue),
                delivery.id,
                delivery.type,
                split_key(delivery.key)[0],
                failure.attempts,
                str(failure.reason),
                ContractError(failure.error) if failure.exception is None else failure.exception,
                failure.delay is None,
            )
            for delivery, failure in failed
        ]
        if self.observer is not None:
            self.observer.finished(queue, handled, failed)
