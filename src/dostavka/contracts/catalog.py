"""What a service publishes and handles, and the JSON Schema documents that record it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from dostavka.contracts.envelope import IdFrom
from dostavka.contracts.message import Message, json_names, spec_of
from dostavka.contracts.schema import wire_schema

DECLARATION = "x-dostavka"


@dataclass(frozen=True, slots=True)
class CatalogSubscription:
    """A subscription. `contracts` includes those that it reads through upcasters."""

    name: str
    queue: str
    contracts: tuple[type[Message], ...]
    owned: bool = True
    """False for another system's queue, whose bindings are unknown."""


@dataclass(frozen=True, slots=True)
class Catalog:
    """One service's contracts. It needs no database, so that CI can check them."""

    service: str
    namespace: str
    publishes: tuple[type[Message], ...] = ()
    subscriptions: tuple[CatalogSubscription, ...] = ()

    @property
    def folder(self) -> str:
        return _file_name(self.service)

    def uses(self) -> Iterator[tuple[str | None, type[Message]]]:
        """Each contract, with the subscription that handles it, or None where it is published."""
        yield from ((None, contract) for contract in self.publishes)
        for subscription in self.subscriptions:
            yield from ((subscription.name, contract) for contract in subscription.contracts)

    def exchange(self, contract: type[Message]) -> str:
        exchange = spec_of(contract).exchange
        return self.namespace if exchange is None else exchange

    def documents(self) -> dict[str, dict[str, Any]]:
        """What `export` writes, by path within the service's folder."""
        documents = {}
        for subscription, contract in self.uses():
            spec = spec_of(contract)
            folder = "publishes" if subscription is None else f"handles/{_file_name(subscription)}"
            documents[f"{folder}/{_file_name(spec.type)}.v{spec.version}.json"] = document(contract)
        return documents


def document(contract: type[Message]) -> dict[str, Any]:
    """A contract's JSON Schema, with all else that its writers and readers must agree on."""
    spec = spec_of(contract)
    key = spec.key and json_names(contract)[spec.key]
    declaration: dict[str, Any] = {
        "type": spec.type,
        "version": spec.version,
        "kind": "command" if spec.is_command else "event",
        "owner": spec.owner,
        "format": "cloudevents" if spec.envelope is None else "envelope",
        "key": ".".join(spec.layout.fields[key]) if key and spec.layout else key,
        "key_space": spec.key_space,
        "exchange": spec.exchange,
        "routing_key": spec.routing_key,
    }
    if spec.envelope is not None:
        id = spec.envelope.id
        declaration["source"] = spec.envelope.source
        declaration["id"] = (
            id if isinstance(id, str) else id.value if isinstance(id, IdFrom) else "a function"
        )
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        DECLARATION: {name: value for name, value in declaration.items() if value is not None},
        **wire_schema(contract),
    }


def _file_name(name: str) -> str:
    escaped = quote(name, safe="")
    return "%2E" + escaped[1:] if escaped.startswith(".") else escaped
