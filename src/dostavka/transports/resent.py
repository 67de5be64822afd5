"""Which messages of a `resend` a subscription takes, whatever transport brings them."""

from collections.abc import Collection, Mapping
from typing import Any

from dostavka.store.records import FIRST_FILL, RESENT, Arrival, Reason
from dostavka.transports.routing import Address

EXPIRED = (
    "it was resent, and is older than this subscription's receipts, so it may have been handled before;"
    " replay it if it was not, or use `dostavka resend --first-fill` for a new subscription"
)


def admit_resent(
    arrival: Arrival, headers: Mapping[str, Any], namespace: str, routes: Collection[str], oldest: float
) -> Arrival | None:
    """A resend holds all of a service's history, so drop what the subscription is not bound to.

    `oldest` is the time from which its receipts are complete.
    """
    stamp, _, route = str(headers.get(RESENT, "")).partition(" ")
    try:
        written = float(stamp)
    except ValueError:
        return arrival
    if not Address.of(route, namespace).matches_any(routes):
        return None
    return expired(arrival) if written < oldest and FIRST_FILL not in headers else arrival


def expired(arrival: Arrival) -> Arrival:
    """Make a dead letter of a message that is too old for the receipts to tell whether it was handled."""
    arrival.reason, arrival.error = Reason.EXPIRED, EXPIRED
    return arrival
