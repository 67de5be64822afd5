"""Moves one contract's fields into and out of an Envelope's shape."""

from collections.abc import Mapping, Set
from functools import cache
from itertools import permutations
from typing import Any

from dostavka.contracts.envelope import Envelope
from dostavka.contracts.times import as_number, parse_time
from dostavka.errors import ContractError

Path = tuple[str, ...]
ABSENT: Any = object()


@cache  # places come from declarations, never from messages
def path_of(place: str) -> Path:
    return tuple(place.split("."))


def pick(document: Any, path: Path, default: Any = None) -> Any:
    """The value at a path in parsed JSON, or `default` if there is none."""
    try:
        for name in path:
            document = document[name]
    except (KeyError, TypeError):  # a name is missing, or what should hold it is no object
        return default
    return document


def put(document: dict[str, Any], path: Path, value: Any) -> None:
    """Set the value at a path, and make the objects that lead to it."""
    for name in path[:-1]:
        document = document.setdefault(name, {})
    document[path[-1]] = value


class Layout:
    """Describes the body, or what the envelope's data function returns if it has one.

    `names` maps the contract's field names to their names in its own JSON, which aliases change.
    `times` has the JSON names of its datetime fields.
    """

    def __init__(self, contract: str, envelope: Envelope, names: Mapping[str, str], times: Set[str]) -> None:
        self.envelope = envelope
        places = {} if callable(envelope.data) else envelope.attributes
        self.attributes = {name: path_of(place) for name, place in places.items()}
        self.data = path_of(envelope.data) if isinstance(envelope.data, str) else ()
        self.fields = {
            alias: path_of(envelope.fields[name]) if name in envelope.fields else (*self.data, alias)
            for name, alias in names.items()
        }
        numeric_time = self.attributes.get("time") if envelope.time_unit else None
        self._numeric_times = [name for name in times if self.fields[name] == numeric_time]
        self._leaves = {*self.attributes.values(), *self.fields.values()}
        self._objects = {path[:end] for path in self._leaves for end in range(len(path))}
        self._objects.update(self.data[:end] for end in range(len(self.data) + 1))
        self._known_names = {
            path: {place[-1] for place in self._leaves if place[:-1] == path} for path in self._objects
        }
        """For each object of the document, the names of the values in it."""
        for (one, path), (other, other_path) in permutations(self.fields.items(), 2):
            if path == other_path:
                raise ContractError(f"{contract}: the envelope puts {one} and {other} in one place; move one")
        if clash := self._leaves & self._objects:
            raise ContractError(
                f"{contract}: the envelope uses {'.'.join(min(clash))} both as a value and as an object "
                "of other fields; give the field another place in Envelope(fields=...)"
            )

    def pack(self, attributes: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
        """The body for a message's attributes and fields.

        A field may share its place with an attribute, such as the id. The field's value wins, unless it is None.
        """
        document: dict[str, Any] = {}
        if unit := self.envelope.time_unit:
            stated = [name for name in self._numeric_times if data.get(name) is not None]
            data = {**data, **{name: as_number(parse_time(data[name], name), unit) for name in stated}}
        for name, path in self.attributes.items():
            put(document, path, attributes[name])
        for name, path in self.fields.items():
            if name in data and (data[name] is not None or path not in self.attributes.values()):
                put(document, path, data[name])
        if pick(document, self.data) is None:
            put(document, self.data, {})
        return document

    def unpack(self, document: dict[str, Any]) -> dict[str, Any]:
        """The contract's fields in a body, under their JSON names."""
        data = {}
        for name, path in self.fields.items():
            if (value := pick(document, path, ABSENT)) is not ABSENT:
                data[name] = value
        for name in self._numeric_times:
            if data.get(name) is not None:
                data[name] = parse_time(data[name], name, self.envelope.time_unit).isoformat()
        return data

    def by_name(self, found: Mapping[Any, Any]) -> dict[str, Any]:
        """A data function's result, with each position replaced by the name of the contract's field there."""
        names = dict(enumerate(self.fields))
        named: dict[str, Any] = {}
        for key, value in found.items():
            name = names.get(key, f"argument {key + 1}") if type(key) is int else str(key)
            if name in named:
                raise ContractError(f"{name} is given both by position and by name; the sender must give one")
            named[name] = value
        return named

    def unknown_places(self, node: Any, path: Path = ()) -> list[str]:
        """The places in a document that neither the envelope nor the contract knows."""
        if not isinstance(node, dict):
            raise ContractError(f"{'.'.join(path)} must be a JSON object")
        known = self._known_names[path]
        unknown: list[str] = []
        for name in node:
            if name not in known:
                place = (*path, name)
                unknown += (
                    self.unknown_places(node[name], place) if place in self._objects else [".".join(place)]
                )
        return unknown
