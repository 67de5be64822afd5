"""What the owner of a command adds to its answer, so that the answer reaches the sender."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

from dostavka.contracts.keys import new_id
from dostavka.publishing.drafts import Draft
from dostavka.store.records import ANSWER_COPY, Delivery
from dostavka.transports import answers


def address(answer: Draft, command: Delivery, headers: Mapping[str, Any], namespace: str) -> None:
    """Add to the draft of one answer whatever its command's headers ask for."""
    row = answer.rows[0]
    return_key = headers.get(answers.RETURN_KEY)
    if isinstance(return_key, str) and len(return_key) <= answers.MAX_RETURN_KEY:
        row["headers"] = to_json(
            from_json(row["headers"] or "{}") | {answers.RETURNED_KEY: return_key}
        ).decode()
    if sender := answers.wanted_by(headers, namespace):
        # The copy is in no chain and has no key, so it shows in no trace and never waits for another message.
        copy = {
            "id": new_id(),
            "type": ANSWER_COPY,
            "route": answers.routing_key(sender),
            "headers": answers.copy_headers(row, command.id, command.key),
            "message_key": None,
            "correlation_id": None,
            "causation_id": None,
        }
        answer.rows.append(row | copy)
