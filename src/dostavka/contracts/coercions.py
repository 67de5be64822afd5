"""Finds the two coercions that pydantic makes even in strict mode, so that a reader can refuse them.

It reads the text "20261012" in a date field as a Unix time, and `true` in a `Literal[1, 2]` as 1. Neither is
what the sender meant. So we list the places in a contract where either can happen, once for each class, and
look at those places in each message's JSON.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from datetime import date
from functools import lru_cache
from typing import Any

from dostavka.contracts.message import Message

# A step is a field, a tuple's position, None for every item, or a "before" validator.
_Path = tuple[str | int | Callable[[Any], Any] | None, ...]
_NUMBER = re.compile(r"[+-]?[\d.]++([eE][+-]?\d+)?")
_TIME, _CHOICE = "Input should be a date or timestamp, not a number", "Input should be an integer"
_WRAPPERS = ("definitions", "model", "dataclass", "default", "nullable", "function-after")


def first_coercion(message: Message, data: Any) -> str | None:
    """The field and the cause, if `data` became `message` only through one of these coercions."""
    for path, cause, in_union in _places(type(message)):
        given = _at(data, path)
        if any(map(_is_number if cause is _TIME else _is_bool, given)) and (
            not in_union or _was_coerced(message, path, cause, given)
        ):
            steps = ("*" if step is None else str(step) for step in path if not callable(step))
            return f"{'.'.join(steps)}: {cause}"
    return None


def _is_number(value: object) -> bool:
    return type(value) is str and _NUMBER.fullmatch(value) is not None


def _is_bool(value: object) -> bool:
    return type(value) is bool


def _was_coerced(message: Message, path: _Path, cause: str, given: list[Any]) -> bool:
    """Another branch of a union may have taken the value as it was meant. The result tells."""
    fields = message.model_dump(by_alias=True, round_trip=True, warnings=False)
    read = _at(fields, tuple(step for step in path if not callable(step)))
    if cause is _CHOICE:
        return sum(map(_is_bool, read)) < sum(map(_is_bool, given))
    times = sum(isinstance(value, str | date) and not _is_number(value) for value in given)
    return sum(isinstance(value, date) for value in read) > times


def _at(data: Any, path: _Path) -> list[Any]:
    """Every value that a path leads to. There may be many, since a step can stand for all items of a list."""
    nodes = [data]
    for step in path:
        parents, nodes = nodes, []
        for node in parents:
            if type(node) is dict and type(step) is str:
                if step in node:
                    nodes.append(node[step])
            else:
                nodes += _children(node, step)
    return nodes


def _children(node: Any, step: Any) -> Any:
    """Where a step leads that is not a field of an object."""
    if callable(step):
        with suppress(Exception):  # it belongs to a union's other branch
            return [step(deepcopy(node))]
    elif type(node) is dict:
        return node.values() if step is None else ()
    elif isinstance(node, list | tuple | set | frozenset) and type(step) is not str:
        return node if step is None else list(node)[step : step + 1]
    return ()


@lru_cache(maxsize=1024)
def _places(cls: type[Message]) -> tuple[tuple[_Path, str, bool], ...]:
    """Each place in a contract where a coercion can happen: its path, the cause, and whether it is in a union."""
    root: Any = cls.__pydantic_core_schema__
    definitions = {schema["ref"]: schema for schema in root.get("definitions", ())}

    def walk(
        schema: Any, path: _Path, entered: tuple[str, ...], in_union: bool
    ) -> Iterator[tuple[_Path, str, bool]]:
        kind = schema["type"]
        if kind in ("datetime", "date"):
            yield path, _TIME, in_union
        elif kind in ("literal", "enum"):
            choices = [getattr(c, "value", c) for c in schema.get("expected") or schema["members"]]
            if any(type(c) is int for c in choices) and not any(type(c) is bool for c in choices):
                yield path, _CHOICE, in_union
        elif kind == "definition-ref" and (name := schema["schema_ref"]) in definitions.keys() - entered:
            yield from walk(definitions[name], path, (*entered, name), in_union)
        for steps, part in _parts(schema):
            yield from walk(part, (*path, *steps), entered, in_union or kind.endswith("union"))

    return tuple(dict.fromkeys(walk(root, (), (), False)))


def _parts(schema: Any) -> list[tuple[_Path, Any]]:
    """The schemas directly inside one, each with the way from its value to theirs."""
    kind = schema["type"]
    if kind in _WRAPPERS:
        return [((), schema["schema"])]
    if kind == "function-before" and schema["function"]["type"] == "no-info":
        # What it hands on is judged, so a validator can still turn digits into a time on purpose.
        return [((schema["function"]["function"],), schema["schema"])]
    if kind in ("union", "tagged-union"):
        choices = schema["choices"].values() if kind == "tagged-union" else schema["choices"]
        return [((), c[0] if type(c) is tuple else c) for c in choices if type(c) is not str]
    if kind in ("model-fields", "typed-dict", "dataclass-args"):
        fields = schema["fields"]
        named = fields.items() if type(fields) is dict else ((field["name"], field) for field in fields)
        return [((field.get("serialization_alias") or name,), field["schema"]) for name, field in named]
    if kind == "tuple":
        items = schema["items_schema"]
        return [((None if len(items) == 1 else index,), item) for index, item in enumerate(items)]
    if kind in ("list", "set", "frozenset", "dict"):
        items = schema.get("items_schema") or schema.get("values_schema")
        return [((None,), items)] if items else []
    return []
