"""For a subscription with `start="now"`: tells the events that were written before it was set up."""

from contextlib import suppress

from dostavka.contracts import spec_of
from dostavka.handling.context import HandlerContext
from dostavka.store import registry
from dostavka.store.records import RESENT


class Beginning:
    """One subscription's. Thread-safe."""

    def __init__(self) -> None:
        self._created_at: float | None = None

    def is_after(self, context: HandlerContext) -> bool:
        """Whether the subscription began after this message was written, and so passes it over."""
        subscription = context.subscription
        # Somebody relies on a command being carried out, however long it has waited for its owner.
        if spec_of(type(context.message)).is_command or context.type in subscription.internal:
            return False
        if self._created_at is None:
            self._created_at = registry.created_at(context.transaction.sql, subscription.queue_name)
        return _written_at(context) < self._created_at


def _written_at(context: HandlerContext) -> float:
    """When a message was written, or fell due. In doubt it is the later time, so that nothing new is lost."""
    headers = context.properties.get("headers") or {}
    with suppress(ValueError):
        return float(str(headers.get(RESENT, "")).partition(" ")[0])
    # AMQP gives only the second. The message's own time says where within it, unless it is some other time.
    # It is taken just before the row is written, and so may lie in the second before.
    second = context.properties.get("timestamp")
    if second and context.time is not None and abs(context.time.timestamp() - second) < 1:
        return float(max(context.time.timestamp(), second))
    return context.delivery.written_at
