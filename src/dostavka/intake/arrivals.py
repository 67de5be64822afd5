"""Turns a delivery into inbox rows. Only identity and key are read here; the worker decodes the rest."""

import hashlib
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from dostavka.declarations.subscription import Subscription
from dostavka.errors import ContractError, clean
from dostavka.store.records import Arrival, Reason
from dostavka.transports.answers import ReturnKey


def unpack(
    subscription: Subscription, body: bytes, properties: Mapping[str, Any]
) -> tuple[list[Arrival], int]:
    """The inbox rows that a delivery gives, and how many messages in it were skipped."""
    members = None if "undecodable" in properties else subscription.reader.split(body, properties)
    if members is None:
        arrivals = [identify(subscription, body, properties)]
    elif members:
        arrivals = [identify(subscription, *member) for member in members]
    else:
        return [], 1
    if not subscription.skips_other_types:
        return arrivals, 0
    kept = [arrival for arrival in arrivals if arrival.reason or not subscription.skips(arrival.type)]
    return kept, len(arrivals) - len(kept)


def identify(subscription: Subscription, body: bytes, properties: Mapping[str, Any]) -> Arrival:
    """One message's inbox row, which is a dead letter if the message has no identity."""
    stored = to_json(properties)
    try:
        if "undecodable" in properties:
            raise ContractError(f"its AMQP properties cannot be read: {properties['undecodable']}")
        found = subscription.reader.identify(body, properties)
    except ContractError as error:
        # Named by its content, so that a redelivery is the same dead letter.
        name = "sha256:" + hashlib.sha256(body + stored).hexdigest()[:32]
        return Arrival(name, "", "", None, None, body, stored, Reason.UNREADABLE, clean(str(error)))
    arrival = Arrival(found.id, found.source, found.type, found.key, found.correlation_id, body, stored)
    headers = properties.get("headers")
    if headers and (return_key := ReturnKey.in_answer(headers, subscription.lasting_name)):
        arrival.key = return_key.inbox_key(arrival.key)
    # AMQP counts in whole seconds. Taken at its start, the second would add up to 1 s to every lag.
    if second := properties.get("timestamp"):
        arrival.written_at = second + 1
    return arrival
