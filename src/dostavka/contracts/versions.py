"""Upcasters, and the route from each known version to a handled one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from dostavka.contracts.keys import key_text
from dostavka.contracts.layout import Path, path_of, pick
from dostavka.contracts.message import Message, json_names, spec_of
from dostavka.contracts.routing import binds
from dostavka.contracts.validation import describe
from dostavka.errors import ConfigurationError, ContractError


@dataclass(frozen=True, slots=True)
class Upcaster:
    """Turns a message of one contract into a later version, or into the type that replaced it."""

    source: type[Message]
    target: type[Message]
    function: Callable[[Any], Message]

    def __post_init__(self) -> None:
        old, new = spec_of(self.source), spec_of(self.target)
        if old.type == new.type and old.version >= new.version:
            raise ConfigurationError(
                f"cannot upcast {old} to version {new.version}; name the older one first"
            )
        if old.is_command != new.is_command:
            raise ConfigurationError(f"cannot upcast {old} to {new}: one is an event, the other a command")

    def __str__(self) -> str:
        return f"the upcaster from {spec_of(self.source)} to {spec_of(self.target)}"

    def apply(self, message: Message) -> Message:
        try:
            result = self.function(message)
        except Exception as error:
            values = message.model_dump(round_trip=True, warnings=False)
            raise ContractError(f"{self} raised {describe(error, values)}") from None
        if type(result) is not self.target:
            raise ContractError(f"{self} returned {type(result).__name__}, not {self.target.__name__}")
        return result


class Route:
    """A contract that a reader knows, and the upcasters that lead from it to a handled one."""

    def __init__(self, contract: type[Message], steps: tuple[Upcaster, ...] = ()) -> None:
        self.contract = contract
        self.spec = spec = spec_of(contract)
        self.steps = steps
        self._key_path: Path | None = None if spec.key_place is None else path_of(spec.key_place)
        if spec.key is not None:
            name = json_names(contract)[spec.key]
            self._key_path = spec.layout.fields[name] if spec.layout else (name,)

    @cached_property
    def _key_type(self) -> TypeAdapter[Any] | None:
        if self.spec.key is None:
            return None
        annotation: Any = self.contract.model_fields[self.spec.key].annotation
        return None if annotation in (str, int) else TypeAdapter(annotation)

    def key_in(self, document: Any) -> str | None:
        """The key's text from unvalidated JSON, spelt as the contract's own writer would spell it."""
        value = None if self._key_path is None else pick(document, self._key_path)
        if value is None or value == "":
            return None
        try:
            return key_text(self._key_type.validate_json(to_json(value)) if self._key_type else value)
        except Exception:  # an invalid message still holds whatever key it names
            return str(value) if isinstance(value, str | int | float) else None


def first_matching(patterns: Sequence[Route], type: str) -> Route | None:
    """The first of these `Raw.matching` contracts that takes a type."""
    return next((route for route in patterns if binds(route.spec.type, type)), None)


def plan(contracts: Sequence[type[Message]], upcasters: Sequence[Upcaster]) -> dict[tuple[str, int], Route]:
    """Walks back from the handled contracts, so an exact match wins, and then the shortest chain."""
    routes: dict[tuple[str, int], Route] = {}

    def known(contract: type[Message]) -> Route | None:
        spec = spec_of(contract)
        route = routes.get((spec.type, spec.version))
        if route is not None and route.contract is not contract:
            one, other = (f"{cls.__module__}.{cls.__qualname__}" for cls in (route.contract, contract))
            raise ConfigurationError(
                f"two classes, {one} and {other}, declare {spec} in one subscription; "
                "use one class, or give one of them another version"
            )
        return route

    functions: dict[object, object] = {}
    for upcaster in upcasters:
        if functions.setdefault((upcaster.source, upcaster.target), upcaster.function) != upcaster.function:
            raise ConfigurationError(f"{upcaster} is declared twice; remove one")
    found = [Route(contract) for contract in contracts]
    while found:
        for route in found:
            if known(route.contract) is None:
                routes[route.spec.type, route.spec.version] = route
        found = [
            Route(upcaster.source, (upcaster, *onward.steps))
            for upcaster in upcasters
            if (onward := known(upcaster.target)) and not known(upcaster.source)
        ]
    return routes
