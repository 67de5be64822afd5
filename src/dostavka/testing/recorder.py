"""Records what a service writes and what fails in it, for the test to look at."""

from collections.abc import Sequence
from dataclasses import dataclass

from dostavka.contracts import Message, spec_of
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.hooks import Publication
from dostavka.errors import ContractError
from dostavka.operations.common import short_name
from dostavka.store.records import Delivery, Failure, Outgoing, split_key
from dostavka.transports.port import Outcome


@dataclass(frozen=True)
class Failed:
    """A failed attempt, as `Harness.failures` and `Harness.dead_letters` list them.

    Attributes:
        service: The service's name.
        subscription: The subscription's name.
        id: The message's id.
        type: Its type, if that could be read.
        key: Its key, if it has one.
        attempt: The attempt's number, from 1. It is 0 for a message that could not be read.
        reason: The kind of failure, as `dostavka dead list` shows it.
        error: What the handler raised, or a `ContractError` for a message that could not be read.
        dead: Whether this failure made the message a dead letter.
    """

    service: str
    subscription: str
    id: str
    type: str
    key: str | None
    attempt: int
    reason: str
    error: BaseException
    dead: bool


class Recorder:
    """An observer that passes everything on to the service's own, so that telemetry can be tested too."""

    def __init__(self, service: Declaration, failures: list[Failed]) -> None:
        self.contracts: dict[tuple[str, int], type[Message]] = {}
        """By type and version, since nothing else leads from a message's bytes back to its class."""
        self._service = service
        self._failures = failures
        self.observer = service.observer

    def note_contract(self, publication: Publication) -> None:
        """A publish hook."""
        contract = type(publication.message)
        spec = spec_of(contract)
        self.contracts[spec.type, spec.version] = contract

    def sent(self, messages: Sequence[Outgoing], outcomes: Sequence[Outcome], seconds: float) -> None:
        """Only passed on, since the exchange keeps what is sent."""
        if self.observer is not None:
            self.observer.sent(messages, outcomes, seconds)

    def received(self, queue: str, count: int) -> None:
        """Only passed on."""
        if self.observer is not None:
            self.observer.received(queue, count)

    def schedule_failed(self, name: str, message_id: str, error: Exception) -> None:
        """Record the error of a schedule's function, so that it fails the test as a handler's does."""
        place = f"the schedule {name}"
        self._failures.append(
            Failed(self._service.name, place, message_id, "", None, 0, "failed", error, False)
        )

    def finished(
        self, queue: str, handled: Sequence[Delivery], failed: Sequence[tuple[Delivery, Failure]]
    ) -> None:
        """Record the failed attempts."""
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
