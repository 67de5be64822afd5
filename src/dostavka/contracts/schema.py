"""JSON Schemas that describe what a reader really accepts."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from dostavka.contracts.message import Message, spec_of


def data_schema(cls: type[Message]) -> dict[str, Any]:
    """The schema of a contract's fields, with its rule on unknown fields applied at every depth."""
    closed = spec_of(cls).unknown_fields == "refuse"

    class Generator(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

        def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
            return {}

        def encode_default(self, dft: Any) -> Any:
            # A set's order differs from process to process.
            return super().encode_default(sorted(dft, key=repr) if isinstance(dft, set | frozenset) else dft)

    schema = cls.model_json_schema(schema_generator=Generator)
    for node in subschemas(schema):
        if "properties" in node:
            node["additionalProperties"] = not closed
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
