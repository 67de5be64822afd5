"""Debezium's change events and outbox router, as Debezium Server sends them to RabbitMQ in JSON."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dostavka.contracts import Envelope

Properties = Mapping[str, Any]

# A row read by a snapshot counts as created, unless the subscription handles reads.
_OPERATIONS = {
    "c": ["created"],
    "r": ["read", "created"],
    "u": ["updated"],
    "d": ["deleted"],
    "t": ["truncated"],
}
# What places a change in its database's log. The rest of `source` may differ when it is sent again.
_POSITION = (
    *("db", "schema", "table", "ts_ms"),
    "lsn",  # PostgreSQL
    *("file", "pos", "row"),  # MySQL and MariaDB
    *("commit_lsn", "change_lsn", "event_serial_no"),  # SQL Server
    *("scn", "rs_id", "ssn"),  # Oracle
)


def debezium(source: str) -> Envelope:
    """Change events, for reading. A contract's fields are the row's columns.

    Its type is the table's name and "created", "updated", "deleted", "truncated" or "read", as in
    "orders.deleted" or "public.orders.deleted". Tombstones and heartbeats are skipped.

    Args:
        source: A name for the captured database.
    """
    return Envelope(
        source=source, id=_position, type=_types, time=_time, time_unit="ms", data=_row, skip=_is_no_change
    )


def _payload(value: Any) -> Any:
    """Kafka Connect's JSON converter wraps every value with its schema, unless told not to."""
    return value["payload"] if isinstance(value, dict) and value.keys() == {"schema", "payload"} else value


def _is_no_change(body: Any, properties: Properties) -> bool:
    change = _payload(body)
    is_heartbeat = isinstance(change, dict) and change.keys() == {"ts_ms"}
    return change is None or is_heartbeat


def _position(body: Any, properties: Properties) -> str:
    """A change has no id. All rows of a snapshot share one position, so the row itself counts too."""
    change = _payload(body)
    position = {name: change["source"][name] for name in _POSITION if name in change["source"]}
    facts = [position, change.get("op"), change.get("before"), change.get("after")]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _types(body: Any, properties: Properties) -> list[str]:
    change = _payload(body)
    origin = change["source"]
    table, schema = origin.get("table"), origin.get("schema") or origin.get("db")
    operations = _OPERATIONS.get(change.get("op"), ["other"])  # such as a change of the schema
    names = [f"{schema}.{table}", table] if schema else [table]
    return [f"{name}.{operation}" for operation in operations for name in names]


def _time(body: Any, properties: Properties) -> Any:
    """When the database made the change, or else when Debezium saw it."""
    change = _payload(body)
    return change["source"].get("ts_ms") or change.get("ts_ms")


def _row(body: Any, properties: Properties) -> Any:
    change = _payload(body)
    return change.get("after") or change.get("before") or {}


def debezium_outbox(source: str) -> Envelope:
    """Events from the outbox event router, for reading. A contract's fields are those of the `payload` column.

    The connector must send the `type` column as the header `type` or `eventType`.

    Args:
        source: A name for the service that owns the outbox table.
    """
    return Envelope(source=source, id=_outbox_id, type=_outbox_type, data=_outbox_data, skip=_is_no_event)


def _header(properties: Properties, name: str) -> Any:
    """Debezium Server writes each header's value as JSON, quotes and all."""
    value = properties["headers"].get(name)
    with suppress(ValueError, TypeError):
        return _payload(json.loads(value))
    return value


def _is_no_event(body: Any, properties: Properties) -> bool:
    return _outbox_id(body, properties) is None and _is_no_change(body, properties)


def _outbox_id(body: Any, properties: Properties) -> Any:
    return _header(properties, "id")


def _outbox_type(body: Any, properties: Properties) -> Any:
    return _header(properties, "type") or _header(properties, "eventType")


def _outbox_data(body: Any, properties: Properties) -> Any:
    payload = _payload(body)
    if isinstance(payload, str):  # a JSON column travels as text, unless the router expands it
        return json.loads(payload)
    return {} if payload is None else payload
