"""MassTransit, NServiceBus and Spring AMQP, in their JSON forms over RabbitMQ."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from dostavka.contracts import Command, Envelope, Parts

Properties = Mapping[str, Any]

_NSERVICEBUS_TIME = "%Y-%m-%d %H:%M:%S:%f Z"


def masstransit(source: str) -> Envelope:
    """MassTransit's JSON envelope. A contract's type is the message's URN, such as "urn:message:Shop:OrderPaid".

    Args:
        source: A name for the other system.
    """
    return Envelope(
        source=source,
        id="messageId",
        id_format="uuid",
        type="messageType",
        time=_masstransit_time,
        data=_masstransit_data,
        content_type="application/vnd.masstransit+json",
        body=_masstransit_body,
    )


def _masstransit_time(body: Any, properties: Properties) -> Any:
    return body.get("sentTime")


def _masstransit_data(body: Any, properties: Properties) -> Any:
    return body["message"]


def _masstransit_body(parts: Parts) -> dict[str, Any]:
    return {"messageId": parts.id, "messageType": [parts.type], "sentTime": parts.time, "message": parts.data}


def nservicebus(source: str) -> Envelope:
    """NServiceBus with a JSON serializer. A contract's type is the class's full name, such as "Shop.OrderPaid".

    Args:
        source: A name for the other system.
    """
    return Envelope(
        source=source,
        id=_nservicebus_id,
        type=_nservicebus_types,
        time=_nservicebus_time,
        headers=_nservicebus_headers,
    )


def _nservicebus_id(body: Any, properties: Properties) -> Any:
    return properties["headers"].get("NServiceBus.MessageId") or properties.get("message_id")


def _nservicebus_types(body: Any, properties: Properties) -> list[str]:
    # As in "Shop.OrderPaid, Shop, Version=1.0.0.0;Shop.IOrderEvent, Shop, Version=1.0.0.0".
    names = properties["headers"].get("NServiceBus.EnclosedMessageTypes", "").split(";")
    return [name.partition(",")[0].strip() for name in names]


def _nservicebus_time(body: Any, properties: Properties) -> datetime | None:
    sent = properties["headers"].get("NServiceBus.TimeSent")
    return None if sent is None else datetime.strptime(sent, _NSERVICEBUS_TIME).replace(tzinfo=UTC)


def _nservicebus_headers(parts: Parts) -> dict[str, str]:
    return {
        "NServiceBus.MessageId": parts.id,
        "NServiceBus.EnclosedMessageTypes": parts.type,
        "NServiceBus.MessageIntent": "Send" if isinstance(parts.message, Command) else "Publish",
        "NServiceBus.ContentType": "application/json",
        "NServiceBus.TimeSent": parts.time.strftime(_NSERVICEBUS_TIME),
    }


def spring(source: str) -> Envelope:
    """Spring AMQP with a Jackson converter. A contract's type is the class's name, or its mapped type id.

    The sender must set message ids, which Spring's converters do after `setCreateMessageIds(true)`.

    Args:
        source: A name for the other system.
    """
    return Envelope(source=source, id=Envelope.MESSAGE_ID, type=_spring_type, headers=_spring_headers)


def _spring_type(body: Any, properties: Properties) -> Any:
    return properties["headers"].get("__TypeId__")


def _spring_headers(parts: Parts) -> dict[str, str]:
    return {"__TypeId__": parts.type}
