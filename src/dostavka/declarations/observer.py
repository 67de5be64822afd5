"""What telemetry and tests count, beside the middleware and hooks that they share with applications.

A service without an observer pays nothing for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from dostavka.store.records import Delivery, Failure, Outgoing
    from dostavka.transports.port import Outcome


class Observer(Protocol):
    """Called on the engine's and the application's threads. It must raise nothing of its own."""

    def sent(self, messages: Sequence[Outgoing], outcomes: Sequence[Outcome], seconds: float) -> None:
        """After the transport has answered for these messages."""

    def received(self, queue: str, count: int) -> None:
        """After intake has stored these deliveries."""

    def finished(
        self, queue: str, handled: Sequence[Delivery], failed: Sequence[tuple[Delivery, Failure]]
    ) -> None:
        """After a transaction has ended, with only what was committed."""
