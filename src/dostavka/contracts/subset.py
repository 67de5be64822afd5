"""Finds the values that one JSON Schema allows and another refuses. What it cannot prove safe, it reports."""

import json
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Schema = dict[str, Any]
_LIMITS: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(("minLength", "minItems", "minProperties"), operator.ge),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), operator.le),
    "multipleOf": lambda written, read: written % read == 0,
}
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
_EXACT = ("format", "pattern", "uniqueItems", "x-timezone", "allOf", "not", "contentMediaType")
_RULES = (*_LIMITS, *(name for bound in _BOUNDS for name in bound[:2]), *_EXACT)
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True, slots=True)
class Difference:
    """A field whose written values the reader might refuse.

    Attributes:
        field: Its dotted path.
        kind: "unknown" if only the writer has it, "missing" if the reader needs it and the writer may leave it
            out, and "mismatch" if their types or rules disagree.
        written: For a mismatch, what the writer allows.
        read: For a mismatch, what the reader allows.
    """

    field: str
    kind: Literal["unknown", "missing", "mismatch"]
    written: str = ""
    read: str = ""


def differences(writer: Schema, reader: Schema, *, writes_defaults: bool) -> list[Difference]:
    """Where `writer` allows what `reader` refuses. Our own writer sends optional fields too: `writes_defaults`."""
    return list(dict.fromkeys(_Comparison(writer, reader, writes_defaults).compare(writer, reader, "")))


class _Comparison:
    def __init__(self, writer: Schema, reader: Schema, writes_defaults: bool) -> None:
        self._writer, self._reader, self._writes_defaults = writer, reader, writes_defaults
        self._in_progress: set[tuple[int, int]] = set()

    def compare(self, writer: Any, reader: Any, field: str) -> list[Difference]:
        pair = (id(writer), id(reader))
        if pair in self._in_progress:  # a recursive model: the outer comparison decides
            return []
        self._in_progress.add(pair)
        written, read = _branches(writer, self._writer), _branches(reader, self._reader)
        found: list[Difference] = []
        for branch in written:
            attempts = [list(self._within(branch, other, field)) for other in read if _fits(branch, other)]
            if attempts:
                # Among a union's models, the one whose tag matches explains the difference best.
                found += min(attempts, key=lambda some: (sum(g.kind == "mismatch" for g in some), len(some)))
            else:
                found.append(Difference(field, "mismatch", _describe(written), _describe(read)))
        self._in_progress.discard(pair)
        return found

    def _within(self, writer: Schema, reader: Schema, field: str) -> Iterator[Difference]:
        if writer.get("type") == reader.get("type") == "array":
            first, second = writer.get("prefixItems", []), reader.get("prefixItems", [])
            for index in range(max(len(first), len(second)) + 1):
                if index < writer.get("maxItems", index + 1):
                    written = first[index] if index < len(first) else writer.get("items", True)
                    read = second[index] if index < len(second) else reader.get("items", True)
                    yield from self.compare(written, read, f"{field}[]")
        elif writer.get("type") == reader.get("type") == "object":
            yield from self._object(writer, reader, f"{field}." if field else "")

    def _object(self, writer: Schema, reader: Schema, prefix: str) -> Iterator[Difference]:
        written, read = writer.get("properties", {}), reader.get("properties", {})
        others = _other_values(reader)
        for name, schema in written.items():
            if name not in read and others is False:
                yield Difference(prefix + name, "unknown")
            else:
                yield from self.compare(schema, read.get(name, others), prefix + name)
        sent = written if self._writes_defaults else writer.get("required", ())
        yield from (
            Difference(prefix + name, "missing") for name in reader.get("required", ()) if name not in sent
        )
        if "properties" not in writer:  # a mapping; a model sends no field beyond its own
            for name, schema in {**read, "*": others}.items():
                yield from self.compare(_other_values(writer), schema, prefix + name)
            yield from self.compare(_names(writer), _names(reader), prefix + "(keys)")
        elif "properties" not in reader:
            yield from self.compare({"enum": list(written)}, _names(reader), prefix + "(keys)")


def _other_values(schema: Schema) -> Any:
    return next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties", True))


def _names(schema: Schema) -> Schema:
    pattern = "|".join(schema.get("patternProperties", ()))
    return {"type": "string", **({"pattern": pattern} if pattern else {}), **schema.get("propertyNames", {})}


def _branches(schema: Any, root: Schema) -> list[Schema]:
    """A schema as alternatives, each with at most one type and one constant."""
    if isinstance(schema, bool):
        return [{}] if schema else []
    parts: list[Any]
    if "$ref" in schema:
        keyword, parts = "$ref", [root["$defs"][schema["$ref"].rpartition("/")[2]]]
    elif keyword := next((name for name in ("anyOf", "oneOf") if name in schema), ""):
        parts = schema[keyword]
    elif "enum" in schema:
        keyword, parts = "enum", [{"const": value} for value in schema["enum"]]
    elif "const" in schema:
        return [schema | {"type": _TYPES.get(type(schema["const"]), "null")}]
    elif isinstance(schema.get("type"), list):
        keyword, parts = "type", [{"type": name} for name in schema["type"]]
    else:
        return [schema]
    rest = {name: value for name, value in schema.items() if name != keyword}
    return [rest | branch for part in parts for branch in _branches(part, root)]


def _fits(writer: Schema, reader: Schema) -> bool:
    """Whether the type and the rules on the value itself agree, leaving aside what it contains."""
    types = (writer.get("type"), reader.get("type"))
    if types[1] is not None and types[0] != types[1] and types != ("integer", "number"):
        return False
    if "const" in reader:
        return types[0] == "null" or ("const" in writer and bool(writer["const"] == reader["const"]))
    if isinstance(value := writer.get("const"), str):
        writer = writer | {"minLength": len(value), "maxLength": len(value)}
    elif value is not None:
        writer = writer | {"minimum": value, "maximum": value}
    for name, holds in _LIMITS.items():
        if name in reader and not (name in writer and holds(writer[name], reader[name])):
            return False
    for inclusive, exclusive, sign in _BOUNDS:
        if _bound(writer, inclusive, exclusive, sign) < _bound(reader, inclusive, exclusive, sign):
            return False
    return all(writer.get(name) == reader[name] for name in _EXACT if name in reader)


def _bound(schema: Schema, inclusive: str, exclusive: str, sign: int) -> tuple[float, bool]:
    """Greater is tighter."""
    bounds = [(sign * schema[name], name == exclusive) for name in (inclusive, exclusive) if name in schema]
    if schema.get("type") == "integer":
        bounds = [(limit // 1 + 1 if strict else limit, False) for limit, strict in bounds]
    return max(bounds, default=(float("-inf"), False))


def _describe(branches: list[Schema]) -> str:
    def one(schema: Schema) -> str:
        if "const" in schema:
            return json.dumps(schema["const"], ensure_ascii=False)
        rules = ", ".join(f"{name} {schema[name]}" for name in _RULES if name in schema)
        return f"{schema.get('type', 'any value')}{f' ({rules})' if rules else ''}"

    return " or ".join(dict.fromkeys(map(one, branches))) or "nothing"
