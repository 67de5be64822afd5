"""The bodies of webhooks. `dostavka.webhooks` checks their signatures and stores them."""

from collections.abc import Mapping
from typing import Any

from dostavka.contracts import Envelope, Parts

Properties = Mapping[str, Any]


def standard_webhooks(source: str) -> Envelope:
    """Standard Webhooks in the shape that they recommend: `type`, `timestamp`, and the fields in `data`.

    Args:
        source: A name for the sender.
    """
    return Envelope(
        source=source,
        id=_standard_id,
        type="type",
        time=_standard_time,
        time_unit="s",
        data=_standard_data,
        headers=_standard_headers,
        body=_standard_body,
        amqp=False,
    )


def _standard_id(body: Any, properties: Properties) -> Any:
    return properties["headers"].get("webhook-id")


def _standard_time(body: Any, properties: Properties) -> Any:
    """When it happened, or else when it was sent."""
    stated = body.get("timestamp")
    return stated if isinstance(stated, str) else properties["headers"].get("webhook-timestamp")


def _standard_data(body: Any, properties: Properties) -> Any:
    return body["data"]


def _standard_headers(parts: Parts) -> dict[str, str]:
    return {"webhook-id": parts.id}


def _standard_body(parts: Parts) -> dict[str, Any]:
    return {"type": parts.type, "timestamp": parts.time, "data": parts.data}


def stripe(source: str = "stripe") -> Envelope:
    """Stripe's snapshot events. A contract's type is the event's, and its fields are those of `data.object`.

    Args:
        source: A name for the Stripe account.
    """
    return Envelope(
        source=source,
        id="id",
        type="type",
        time="created",
        time_unit="s",
        data=_stripe_object,
        body=_stripe_body,
        amqp=False,
    )


def _stripe_object(body: Any, properties: Properties) -> Any:
    return body["data"]["object"]


def _stripe_body(parts: Parts) -> dict[str, Any]:
    created = int(parts.time.timestamp())
    return {"id": parts.id, "type": parts.type, "created": created, "data": {"object": parts.data}}


def github(source: str = "github", *, fields: Mapping[str, str] | None = None) -> Envelope:
    """GitHub's deliveries. A contract's type is the event, as in "issues", or with its action, "issues.opened".

    Args:
        source: A name for the GitHub app or hook.
        fields: The places of nested fields, as in `{"issue_id": "issue.id"}`.
    """
    return Envelope(
        source=source,
        id=_github_id,
        type=_github_types,
        fields=fields or {},
        skip=_is_github_ping,
        headers=_github_headers,
        amqp=False,
    )


def _github_id(body: Any, properties: Properties) -> Any:
    return properties["headers"].get("x-github-delivery")


def _github_types(body: Any, properties: Properties) -> list[str]:
    event = properties["headers"]["x-github-event"]
    return [f"{event}.{body['action']}", event] if "action" in body else [event]


def _is_github_ping(body: Any, properties: Properties) -> bool:
    return bool(properties["headers"].get("x-github-event") == "ping")


def _github_headers(parts: Parts) -> dict[str, str]:
    # The action needs a field to travel in the body. Without one, the whole type stands for the event.
    event = parts.type.partition(".")[0] if "action" in parts.data else parts.type
    return {"x-github-delivery": parts.id, "x-github-event": event}
