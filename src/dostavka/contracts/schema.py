"""JSON Schemas that describe what a reader really accepts."""

from copy import deepcopy
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from dostavka.contracts.layout import Path
from dostavka.contracts.message import Message, spec_of


def data_schema(cls: type[Message]) -> dict[str, Any]:
    """The schema of a contract's fields, with its rule on unknown fields applied at every depth."""
    closed = spec_of(cls).unknown_fields == "refuse"

    class Generator(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

        def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
            return {}

        def datetime_schema(self, schema: Any) -> JsonSchemaValue:
            zone = {"x-timezone": schema["tz_constraint"]} if "tz_constraint" in schema else {}
            return super().datetime_schema(schema) | zone

        def encode_default(self, dft: Any) -> Any:
            # A set's order differs from process to process.
            return super().encode_default(sorted(dft, key=repr) if isinstance(dft, set | frozenset) else dft)

    schema = cls.model_json_schema(schema_generator=Generator)
    for node in subschemas(schema):
        if "properties" in node:
            node["additionalProperties"] = not closed
    return schema


def wire_schema(cls: type[Message]) -> dict[str, Any]:
    """What differs between contracts on the wire: a CloudEvent's data, an Envelope's body, or its data function's."""
    spec, schema = spec_of(cls), data_schema(cls)
    if "$ref" in schema:  # a recursive contract
        schema = deepcopy(schema["$defs"][schema.pop("$ref").rpartition("/")[2]]) | schema
    if spec.layout is None or callable(spec.layout.envelope.data):
        return schema
    fields, required = schema["properties"], schema.pop("required", ())
    schema["properties"] = {}

    def place(path: Path, leaf: dict[str, Any], needed: bool) -> None:
        node = schema
        for depth, name in enumerate(path, 1):
            if needed and name not in node.setdefault("required", []):
                node["required"].append(name)
            node = node["properties"].setdefault(name, leaf if depth == len(path) else empty())

    def empty() -> dict[str, Any]:
        return {"type": "object", "properties": {}, "additionalProperties": schema["additionalProperties"]}

    uuid = {"format": "uuid"} if spec.layout.envelope.id_format == "uuid" else {}
    attributes: dict[str, dict[str, Any]] = {
        "version": {"type": "integer", "const": spec.version},
        "id": {"type": "string", **uuid},
        "time": {"type": "string", "format": "date-time", "x-timezone": "aware"},
        "type": {"type": "string", "const": spec.type},
    }
    if spec.layout.envelope.time_unit:
        attributes["time"] = {"type": "integer"}
    exposed = {path: fields.get(name, {}) for name, path in spec.layout.fields.items()}
    for name, path in spec.layout.attributes.items():
        own = {} if name == "time" and spec.layout.envelope.time_unit else exposed.get(path, {})
        place(path, attributes[name] | (own if "type" in own else {}), True)
    for name, path in spec.layout.fields.items():
        place(path, fields.get(name, {}), name in required)
    place(spec.layout.data, empty(), False)
    return schema


def subschemas(schema: Any) -> list[dict[str, Any]]:
    """A schema and all those inside it. Defaults and examples are values, so they are not entered."""
    if not isinstance(schema, dict):
        return []
    inner = [schema.get(name) for name in ("items", "additionalProperties", "propertyNames", "contentSchema")]
    for name in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inner += schema.get(name, ())
    for name in ("properties", "patternProperties", "$defs"):
        inner += schema.get(name, {}).values()
    return [schema, *(node for child in inner for node in subschemas(child))]
