"""The messages that a processor writes: which chain they continue, and where their answers return."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from pydantic_core import from_json, to_json

from dostavka.contracts import Command, Message
from dostavka.handling.context import HandlerContext
from dostavka.processors.triggers import Trigger
from dostavka.publishing.drafts import Draft, current_headers, draft
from dostavka.transports.answers import RETURN_KEY, ReturnKey

Row = dict[str, Any]


class StepContext(HandlerContext):
    """A message's context, as it applies to what one call of a step produces.

    Args:
        context: That of the message at hand.
        trigger: If the call is for a timer or a value that has waited, the chain that it continues instead.
        sender: The stage and the stored key to which a command's answer returns.
    """

    __slots__ = ("_trigger", "sender")

    def __init__(
        self, context: HandlerContext, trigger: Trigger | None, sender: tuple[int, str] | None
    ) -> None:
        super().__init__(
            context.service,
            context.subscription,
            context.transaction,
            context.delivery,
            context.decoded,
            context.body,
            context.properties,
        )
        self._trigger = trigger
        self.sender = sender

    @property
    def correlation_id(self) -> str:
        return (self._trigger and self._trigger.correlation_id) or super().correlation_id

    @property
    def headers(self) -> Mapping[str, str]:
        if self._trigger is None or self._trigger.headers is None:
            return super().headers
        return MappingProxyType(self._trigger.headers)


def row_for(
    context: HandlerContext,
    message: Message,
    command: bool | None = None,
    id: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Row:
    """A message's outbox row, as caused by a context. The arguments are as for `draft`."""
    # The worker has set the batch's headers here, which need not be those of a timer's chain.
    token = current_headers.set(context.propagated_headers)
    try:
        [row] = draft(
            context.service,
            [message],
            command=command,
            id=id,
            make_id=context.follow_up_id,
            headers=headers,
            cause=context,
        ).rows
    finally:
        current_headers.reset(token)
    if isinstance(message, Command) and isinstance(context, StepContext) and context.sender is not None:
        return_key = ReturnKey(context.subscription.lasting_name, *context.sender)
        row["headers"] = to_json(from_json(row["headers"] or "{}") | {RETURN_KEY: return_key.text}).decode()
    return row


def write_rows(context: HandlerContext, rows: Sequence[Row]) -> None:
    """Write them in the context's transaction, in one statement."""
    if rows:
        context.transaction.write(Draft(list(rows), None, None).write)
