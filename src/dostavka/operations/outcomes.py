"""What has become of one message in one subscription."""

from typing import Literal

from dostavka.contracts import stored_key
from dostavka.declarations.declaration import Declaration
from dostavka.operations.common import queue_tables, run, subscription_name
from dostavka.store import holds, inbox
from dostavka.store.records import REFUSED_BY_HANDLER, State
from dostavka.store.reports import letters, search
from dostavka.store.reports.search import Receipt
from dostavka.store.sql import Sql

Outcome = Literal["handled", "refused", "waiting", "dead", "discarded", "unknown"]


def outcome(
    service: Declaration, message_id: str, *, subscription: str | None = None, source: str | None = None
) -> Outcome:
    """What has become of a message in one subscription. It does not wait.

    Args:
        service: The service that receives the message.
        message_id: What `publish` or `send` returned.
        subscription: By default, the one named after the service.
        source: The sender, in case several have used the id. Otherwise the first to arrive counts.

    Returns:
        "handled" once its effect is durable, and "refused" once its handler's `ctx.refuse` is. "waiting" while
        it is in the inbox, "dead" while it is a dead letter, and "discarded" if an operator has deleted it.
        "unknown" if it has not arrived, or its receipt has expired.
    """
    return next(iter(run(service, _outcomes, service, message_id, subscription, source)), "unknown")


def has_handled(
    service: Declaration, message_id: str, *, subscription: str | None = None, source: str | None = None
) -> bool:
    """Whether a subscription's handler has durably finished with a message.

    That includes a command that it refused, which `outcome` tells apart. The arguments are as for `outcome`.
    """
    found = run(service, _outcomes, service, message_id, subscription, source)
    return "handled" in found or "refused" in found


def _outcomes(
    sql: Sql, service: Declaration, message_id: str, subscription: str | None, source: str | None
) -> list[Outcome]:
    queue = queue_tables(sql, service)[subscription_name(sql, service, subscription or service.name)].name
    receipts = search.receipts(sql, [queue], [stored_key(message_id)])
    return [outcome_of(sql, receipt) for receipt in receipts if source in (None, receipt.source)]


def outcome_of(sql: Sql, receipt: Receipt) -> Outcome:
    """Looks in the order in which a message moves, so that one on the move is never taken for lost."""
    row = letters.pending(sql, holds.inbox_table(receipt.subscription), [receipt.seq]).get(receipt.seq)
    if row is not None:
        return "dead" if row.state == State.DEAD else "waiting"
    return "waiting" if inbox.is_unflushed(sql, receipt.seq) else ending_of(sql, receipt)[0]


def ending_of(sql: Sql, receipt: Receipt) -> tuple[Outcome, float | None]:
    """How a message left the inbox, and when its handler committed.

    Only the record that its handler's transaction wrote proves it handled.
    """
    entries = letters.journal(sql, receipt.seq, limit=1)
    last_event, last_error = entries[0][2:4] if entries else (None, None)
    if last_event == "discarded":
        return "discarded", None
    if (at := search.handled_at(sql, receipt)) is None:
        return "unknown", None
    return "refused" if last_event == REFUSED_BY_HANDLER and last_error is None else "handled", at
