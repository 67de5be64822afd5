"""What would break: a service against its exported contracts, and producers against consumers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from urllib.parse import unquote

from dostavka.contracts.catalog import DECLARATION, Catalog, Intake, document
from dostavka.contracts.message import Message, spec_of
from dostavka.contracts.routing import binds
from dostavka.contracts.subset import gaps

Document = dict[str, Any]
_DECLARED = {
    "kind": "running readers are bound to the old route",
    "owner": "commands already sent wait for the old owner",
    "exchange": "running services still use the old one",
    "routing_key": "running services still use the old one",
    "format": "running readers and stored messages have the old shape",
    "key": "new messages could overtake stored ones",
    "key_space": "new messages could overtake stored ones",
    "source": "a repeat of a stored message would count as new",
    "id": "a repeat of a stored message would count as new",
}


@dataclass(frozen=True, slots=True)
class Break:
    service: str
    type: str
    version: int
    field: str | None
    problem: str
    fix: str

    def __str__(self) -> str:
        field = f", field {self.field}" if self.field else ""
        return f"{self.service}: {self.type} version {self.version}{field}: {self.problem}. Fix: {self.fix}."


def against_export(catalog: Catalog, exported: Mapping[str, Document]) -> list[Break]:
    """`exported` stands for what runs and what is stored; its keys are those of `Catalog.documents`."""
    current = catalog.documents()
    found = []
    for path, old in exported.items():
        type, version = old[DECLARATION]["type"], old[DECLARATION]["version"]
        if path in current:
            known = [d[DECLARATION] for d in current.values() if d[DECLARATION]["type"] == type]
            fix = (
                f"leave version {version} as it was, and make the change in version "
                f"{max(d['version'] for d in known) + 1} with an upcaster"
            )
            changes = _changes(old, current[path], writes=path.startswith("publishes/"))
            found += [Break(catalog.service, type, version, *change, fix) for change in changes]
        elif path.startswith("handles/"):
            subscription = unquote(path.split("/")[1])
            problem = f"subscription {subscription} no longer reads it, so stored messages would be refused"
            fix = "keep its handler or add an upcaster; once none is left, export with --force"
            found.append(Break(catalog.service, type, version, None, problem, fix))
    return list(dict.fromkeys(found))


def _changes(old: Document, new: Document, *, writes: bool) -> Iterator[tuple[str | None, str]]:
    for name, harm in _DECLARED.items():
        before, after = old[DECLARATION].get(name), new[DECLARATION].get(name)
        if before != after:
            yield None, f"its {name} changed from {before or 'none'} to {after or 'none'}; {harm}"
    problems: dict[str, str] = {}
    for gap in gaps(new, old, writes_defaults=True):
        if gap.kind == "missing" and not writes:
            continue  # a reader may drop a field, if the next loop finds that it ignores it
        problems[gap.field] = {
            "unknown": "added, and running readers refuse unknown fields",
            "missing": "removed, and running readers require it",
            "mismatch": f"retyped from {gap.read} to {gap.written}, which running readers can refuse",
        }[gap.kind]
    for gap in gaps(old, new, writes_defaults=False):
        problems[gap.field] = {
            "unknown": "removed, so stored messages that have it would be refused",
            "missing": "newly required, so stored messages without it would be refused",
            "mismatch": f"retyped from {gap.written} to {gap.read}, so stored messages could be refused",
        }[gap.kind]
    yield from problems.items()


def between(catalogs: Sequence[Catalog]) -> list[Break]:
    """Each producer against each consumer, itself included."""
    found = []
    for producer, consumer in product(catalogs, repeat=2):
        for contract in producer.publishes:
            found += [
                Break(consumer.service, spec_of(contract).type, spec_of(contract).version, *problem)
                for problem in _received(producer, contract, consumer)
            ]
    return list(dict.fromkeys(found))


def _received(
    producer: Catalog, contract: type[Message], consumer: Catalog
) -> Iterator[tuple[str | None, str, str]]:
    spec = spec_of(contract)
    if spec.is_command and spec.owner != consumer.service:
        return
    if producer.namespace != consumer.namespace and spec.exchange is None and not spec.is_command:
        # Another namespace hears it only by naming this one's exchange.
        intakes = [
            intake
            for intake in consumer.subscriptions
            if any(consumer.exchange(read) == producer.namespace for read in intake.contracts)
        ]
    else:
        intakes = list(consumer.subscriptions)
    intakes = [intake for intake in intakes if any(spec_of(c).type == spec.type for c in intake.contracts)]
    if spec.is_command and not intakes:
        yield (
            None,
            f"{producer.service} sends this command, and its owner does not handle it",
            "add a handler",
        )
    for intake in intakes:
        yield from _read(producer, contract, consumer, intake)


def _read(
    producer: Catalog, contract: type[Message], consumer: Catalog, intake: Intake
) -> Iterator[tuple[str | None, str, str]]:
    spec, sender, reader = spec_of(contract), producer.service, f"subscription {intake.name}"
    same = [
        read
        for read in intake.contracts
        if (spec_of(read).type, spec_of(read).version) == (spec.type, spec.version)
    ]
    if not same:
        fix = f"add a handler or an upcaster for version {spec.version}"
        yield None, f"{sender} publishes it, and {reader} does not know this version", fix
        return
    exchange = producer.exchange(contract)
    keys = [
        key for c in intake.contracts if consumer.exchange(c) == exchange for key in spec_of(c).binding_keys
    ]
    if intake.owned and not any(binds(key, spec.routing_key) for key in keys):
        problem = (
            f"{sender} sends it to exchange {exchange} as {spec.routing_key}, where {reader} is not bound"
        )
        yield None, problem, "give both the same namespace, kind, exchange= and routing_key="
    written, read = document(contract), document(same[0])
    if written[DECLARATION]["format"] != read[DECLARATION]["format"]:
        yield None, f"{sender} and {reader} use different wire formats", "give both the same envelope="
        return
    for gap in gaps(written, read, writes_defaults=True):
        problem, fix = {
            "unknown": (
                f"{sender} sends it, and {reader} refuses unknown fields",
                'add it to the reader\'s contract, or declare unknown_fields="ignore" there',
            ),
            "missing": (
                f"{reader} requires it, and {sender} does not send it",
                "give it a default in the reader's contract, or send it in a new version",
            ),
            "mismatch": (
                f"{sender} sends {gap.written}, and {reader} takes {gap.read}",
                "give the reader's field the sender's type",
            ),
        }[gap.kind]
        yield gap.field, problem, fix
