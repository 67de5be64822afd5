"""A message's bytes and headers, from wherever a service still keeps them."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from dostavka.contracts import bounded
from dostavka.declarations.declaration import Declaration
from dostavka.operations.common import run
from dostavka.store import holds
from dostavka.store.reports import counts, letters, search
from dostavka.store.sql import Sql


@dataclass(frozen=True)
class Content:
    """What a message carries.

    Attributes:
        body: Its exact bytes.
        headers: Its AMQP headers.
    """

    body: bytes
    headers: dict[str, Any]


def content(service: Declaration, message_id: str, source: str) -> Content | None:
    """Read a message's body and headers. None if the service no longer has them.

    A producer keeps a message as long as its history; a subscriber, only until it is handled.

    Args:
        service: Its producer, or one of its subscribers.
        message_id: Its id.
        source: Who sent it: the producer's name, or an envelope's `source`.
    """
    message_id = bounded(message_id)

    def read(sql: Sql) -> Content | None:
        queues = [row[0] for row in counts.subscriptions(sql, service.full_name)]
        for receipt in search.receipts(sql, queues, [message_id]):
            queue_table = holds.inbox_table(receipt.subscription)
            if receipt.source == source and (found := letters.content(sql, queue_table, receipt.seq)):
                return Content(found[0], from_json(found[1]).get("headers") or {})
        for origin, body, headers in search.written_content(sql, service.full_name, message_id):
            if (origin or service.stored_name) == source:
                return Content(letters.as_bytes(body), written_headers(headers))
        return None

    return run(service, read)


def written_headers(stored: str | bytes | None) -> dict[str, Any]:
    """A hand-written row may be a dead letter for the very reason that its headers are no JSON object."""
    try:
        headers = from_json(stored or "{}")
    except ValueError:
        headers = None
    return headers if isinstance(headers, dict) else {"(unreadable)": str(stored)}
