"""Turns a delivery into an inbox row. Only its identity and key are read here; the worker decodes the rest."""

import hashlib
from typing import Any

from pydantic_core import to_json

from dostavka.declarations.subscription import Subscription
from dostavka.errors import ContractError, clean
from dostavka.store.records import Arrival, Reason


def identify(subscription: Subscription, body: bytes, properties: dict[str, Any]) -> Arrival:
    stored = to_json(properties)
    try:
        if "undecodable" in properties:
            raise ContractError(f"its AMQP properties cannot be read: {properties['undecodable']}")
        found = subscription.reader.identify(body, properties)
    except ContractError as error:
        # Named by its content, so that a redelivery is the same dead letter.
        name = "sha256:" + hashlib.sha256(body + stored).hexdigest()[:32]
        return Arrival(name, "", "", None, None, body, stored, Reason.UNREADABLE, clean(str(error)))
    return Arrival(found.id, found.source, found.type, found.key, found.correlation_id, body, stored)
