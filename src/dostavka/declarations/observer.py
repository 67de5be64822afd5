"""The points at which telemetry and tests see the engine. A service without an observer pays nothing for them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from dostavka.contracts import Encoded, Message
    from dostavka.store.records import Delivery, Failure, Outgoing
    from dostavka.transports.port import Outcome


class Observer(Protocol):
    """Called on the engine's and the application's threads. It must raise nothing of its own."""

    def creating(self, message: Message, cause: object = None) -> AbstractContextManager[dict[str, str]]:
        """Around the encoding of a message. Gives the extension attributes that it should carry.

        `cause` is the `Context` of the message that leads to it, if there is one.
        """

    def created(self, message: Encoded) -> None:
        """Within `creating`, once the message has its id."""

    def sent(self, messages: Sequence[Outgoing], outcomes: Sequence[Outcome], seconds: float) -> None:
        """After the transport has answered for these messages."""

    def received(self, queue: str, count: int) -> None:
        """After intake has stored these deliveries."""

    def handling(self, queue: str, contexts: Sequence[Any]) -> AbstractContextManager[object]:
        """Around one call of a handler, with each message's `Context`. Its exception passes through."""

    def finished(
        self, queue: str, handled: Sequence[Delivery], failed: Sequence[tuple[Delivery, Failure]]
    ) -> None:
        """After a transaction has ended, with only what was committed."""
