"""Two guesses that even strict pydantic makes: "20261012" as a Unix time, and true as the choice 1."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from dostavka.contracts.message import Message

_Path = tuple[str | None, ...]  # None stands for every item
_NUMBER = re.compile(r"[+-]?[\d.]+([eE][+-]?\d+)?")
_TIME, _CHOICE = "Input should be a date or timestamp, not a number", "Input should be an integer"


def first_guess(cls: type[Message], data: Any) -> str | None:
    """The field and the cause, if valid `data` was valid only by a guess."""
    for path, cause in _places(cls):
        for value in _at(data, path):
            if (type(value) is str and _NUMBER.fullmatch(value)) if cause is _TIME else type(value) is bool:
                return f"{'.'.join(step or '*' for step in path)}: {cause}"
    return None


def _at(data: Any, path: _Path) -> list[Any]:
    nodes = [data]
    for step in path:
        if step is None:
            containers = (node for node in nodes if isinstance(node, dict | list))
            nodes = [item for node in containers for item in (node.values() if type(node) is dict else node)]
        else:
            nodes = [node.get(step) for node in nodes if type(node) is dict]
    return nodes


@lru_cache(maxsize=1024)
def _places(cls: type[Message]) -> tuple[tuple[_Path, str], ...]:
    root: Any = cls.__pydantic_core_schema__
    definitions = {schema["ref"]: schema for schema in root.get("definitions", ())}

    def walk(schema: Any, path: _Path, entered: tuple[str, ...]) -> Iterator[tuple[_Path, str]]:
        # Unions and "before" validators are not entered: there the value may be meant.
        kind = schema["type"]
        if kind in ("datetime", "date"):
            yield path, _TIME
        elif kind in ("literal", "enum"):
            choices = [getattr(c, "value", c) for c in schema.get("expected") or schema["members"]]
            if any(type(c) is int for c in choices) and not any(type(c) is bool for c in choices):
                yield path, _CHOICE
        elif kind in ("definitions", "model", "dataclass", "default", "nullable", "function-after"):
            yield from walk(schema["schema"], path, entered)
        elif kind == "definition-ref" and (name := schema["schema_ref"]) in definitions.keys() - entered:
            yield from walk(definitions[name], path, (*entered, name))
        elif kind in ("model-fields", "typed-dict", "dataclass-args"):
            fields = schema["fields"]
            for name, field in fields.items() if type(fields) is dict else ((f["name"], f) for f in fields):
                yield from walk(field["schema"], (*path, field.get("serialization_alias") or name), entered)
        elif kind in ("list", "set", "frozenset", "dict"):
            if items := schema.get("items_schema") or schema.get("values_schema"):
                yield from walk(items, (*path, None), entered)
        elif kind == "tuple" and len(schema["items_schema"]) == 1:
            yield from walk(schema["items_schema"][0], (*path, None), entered)

    return tuple(walk(root, (), ()))
