"""A service's AsyncAPI 3 document, with AMQP bindings."""

import re
from typing import Any

from dostavka.contracts.catalog import DECLARATION, Catalog, document
from dostavka.contracts.cloudevents import CONTENT_TYPE
from dostavka.contracts.message import Message, Spec, spec_of
from dostavka.contracts.schema import subschemas

Json = dict[str, Any]


def asyncapi(catalog: Catalog, version: str = "1.0.0") -> Json:
    """Names no server: the broker's URL differs between deployments, and holds a password."""
    messages: Json = {}
    schemas: Json = {}
    channels: Json = {}
    operations: Json = {}
    names: dict[type[Message], str] = {}
    for _, contract in catalog.uses():
        if contract not in names:
            spec = spec_of(contract)
            names[contract] = name = _unique(f"{spec.type}.v{spec.version}", messages)
            messages[name] = _message(contract, name, schemas)

    def add(action: str, name: str, channel: Json, contracts: list[type[Message]], binding: Json) -> None:
        name = _unique(name, channels)
        carried = [names[contract] for contract in contracts]
        channels[name] = channel | {"messages": {m: {"$ref": f"#/components/messages/{m}"} for m in carried}}
        operations[f"{action}.{name}"] = {
            "action": action,
            "channel": {"$ref": f"#/channels/{name}"},
            "messages": [{"$ref": f"#/channels/{name}/messages/{message}"} for message in carried],
            "bindings": _amqp(binding),
        }

    routes: dict[tuple[str, str], list[type[Message]]] = {}
    for contract in dict.fromkeys(catalog.publishes):
        routes.setdefault((catalog.exchange(contract), spec_of(contract).routing_key), []).append(contract)
    for (exchange, key), contracts in routes.items():
        # Of another system's exchange only the name is known.
        ours = (
            {"type": "topic", "durable": True, "autoDelete": False} if exchange == catalog.namespace else {}
        )
        channel = {
            "address": key,
            "bindings": _amqp({"is": "routingKey", "exchange": {"name": exchange, **ours}}),
        }
        add("send", key or exchange, channel, contracts, {"cc": [key], "deliveryMode": 2, "mandatory": True})

    for subscription in catalog.subscriptions:
        bound = sorted(
            {(catalog.exchange(c), key) for c in subscription.contracts for key in spec_of(c).binding_keys}
        )
        owned = subscription.owned
        traits = {"durable": True, "exclusive": False, "autoDelete": False} if owned else {}
        channel = {
            "address": subscription.queue,
            "bindings": _amqp({"is": "queue", "queue": {"name": subscription.queue, **traits}}),
        }
        binding: Json = {"ack": True}
        if owned:
            channel["description"] = (
                "Bound to " + ", ".join(f"`{key}` on `{name}`" for name, key in bound) + "."
            )
            binding["cc"] = sorted({key for _, key in bound})
        add("receive", subscription.queue, channel, list(subscription.contracts), binding)

    return {
        "asyncapi": "3.0.0",
        "info": {"title": catalog.service, "version": version},
        "defaultContentType": CONTENT_TYPE,
        "channels": channels,
        "operations": operations,
        "components": {"messages": messages, "schemas": schemas},
    }


def _amqp(binding: Json) -> Json:
    return {"amqp": binding | {"bindingVersion": "0.3.0"}}


def _unique(name: str, taken: Json) -> str:
    name = re.sub(r"[^A-Za-z0-9._-]", "_", name) or "_"
    while name in taken:
        name += "_"
    return name


def _message(contract: type[Message], name: str, schemas: Json) -> Json:
    spec, schema = spec_of(contract), document(contract)
    del schema["$schema"]
    declaration, nodes = schema.pop(DECLARATION), subschemas(schema)
    homes = {}
    for model, definition in schema.pop("$defs", {}).items():
        homes[f"#/$defs/{model}"] = home = _unique(f"{name}.{model}", schemas)
        schemas[home] = definition
    for node in nodes:  # AsyncAPI's schemas are draft 7, with a discriminator of their own
        if node.get("$ref") in homes:
            node["$ref"] = f"#/components/schemas/{homes[node['$ref']]}"
        if "prefixItems" in node:
            node["additionalItems"] = node.pop("items", True)
            node["items"] = node.pop("prefixItems")
        node.pop("discriminator", None)
    message = {
        "name": spec.type,
        "title": contract.__name__,
        "contentType": spec.envelope.content_type if spec.envelope else CONTENT_TYPE,
        "payload": schema if spec.envelope else _cloudevent(spec, schema),
        "correlationId": {
            "location": "$message.header#/x-dostavka-correlation-id"
            if spec.envelope
            else "$message.payload#/correlationid"
        },
        "bindings": _amqp({"messageType": spec.type}),
        DECLARATION: declaration,
    }
    if spec.envelope and callable(spec.envelope.data):  # only the function knows where the fields are
        message |= {"payload": {}, "x-dostavka-fields": schema}
    return message | ({"description": schema["description"]} if "description" in schema else {})


def _cloudevent(spec: Spec, data: Json) -> Json:
    texts = ("id", "source", "datacontenttype", "partitionkey", "keyspace", "correlationid", "causationid")
    return {
        "type": "object",
        "required": ["specversion", "id", "source", "type", "data", *["schemaversion"] * (spec.version > 1)],
        "properties": {
            "specversion": {"type": "string", "const": "1.0"},
            "type": {"type": "string", "const": spec.type},
            "schemaversion": {"type": "integer", "const": spec.version},
            "time": {"type": "string", "format": "date-time"},
            **{name: {"type": "string", "minLength": 1} for name in texts},
            "data": data,
        },
    }
