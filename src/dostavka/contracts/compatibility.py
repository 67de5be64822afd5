"""What would break: a service against its exported contracts, and producers against consumers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from urllib.parse import unquote

from dostavka.contracts.catalog import DECLARATION, Catalog, CatalogSubscription, document
from dostavka.contracts.message import Message, spec_of
from dostavka.contracts.routing import binds
from dostavka.contracts.subset import differences

Document = dict[str, Any]
_HARM_OF_CHANGING = {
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
    """One incompatibility, with its fix, as `dostavka contracts check` prints it."""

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
    """What a deploy of this code would break, in the processes that still run and the messages that are stored.

    `exported` describes those. Its keys are the paths of `Catalog.documents`.
    """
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
    """Each field and problem between two editions of one version. `writes` is whether the service publishes it."""
    for name, harm in _HARM_OF_CHANGING.items():
        before, after = old[DECLARATION].get(name), new[DECLARATION].get(name)
        if before != after:
            yield None, f"its {name} changed from {before or 'none'} to {after or 'none'}; {harm}"
    problems: dict[str, str] = {}
    for difference in differences(new, old, writes_defaults=True):
        if difference.kind == "missing" and not writes:
            continue  # a reader may drop a field, if the next loop finds that it ignores it
        problems[difference.field] = {
            "unknown": "added, and running readers refuse unknown fields",
            "missing": "removed, and running readers require it",
            "mismatch": f"retyped from {difference.read} to {difference.written}, which running readers can refuse",
        }[difference.kind]
    for difference in differences(old, new, writes_defaults=False):
        problems[difference.field] = {
            "unknown": "removed, so stored messages that have it would be refused",
            "missing": "newly required, so stored messages without it would be refused",
            "mismatch": f"retyped from {difference.written} to {difference.read}, so stored messages could be refused",
        }[difference.kind]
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
    """Each field, problem and fix, for a contract in all of the consumer's subscriptions that take its type."""
    spec = spec_of(contract)
    if spec.is_command and spec.owner != consumer.service:
        return
    if producer.namespace != consumer.namespace and spec.exchange is None and not spec.is_command:
        # Another namespace hears it only by naming this one's exchange.
        subscriptions = [
            subscription
            for subscription in consumer.subscriptions
            if any(consumer.exchange(read) == producer.namespace for read in subscription.contracts)
        ]
    else:
        subscriptions = list(consumer.subscriptions)
    subscriptions = [
        subscription
        for subscription in subscriptions
        if any(spec_of(c).type == spec.type for c in subscription.contracts)
    ]
    if spec.is_command and not subscriptions:
        yield (
            None,
            f"{producer.service} sends this command, and its owner does not handle it",
            "add a handler",
        )
    for subscription in subscriptions:
        yield from _read(producer, contract, consumer, subscription)


def _read(
    producer: Catalog, contract: type[Message], consumer: Catalog, subscription: CatalogSubscription
) -> Iterator[tuple[str | None, str, str]]:
    """Each field, problem and fix, for a contract in one subscription."""
    spec, sender, reader = spec_of(contract), producer.service, f"subscription {subscription.name}"
    same = [
        read
        for read in subscription.contracts
        if (spec_of(read).type, spec_of(read).version) == (spec.type, spec.version)
    ]
    if not same:
        fix = f"add a handler or an upcaster for version {spec.version}"
        yield None, f"{sender} publishes it, and {reader} does not know this version", fix
        return
    exchange = producer.exchange(contract)
    keys = [
        key
        for c in subscription.contracts
        if consumer.exchange(c) == exchange
        for key in spec_of(c).binding_keys
    ]
    if subscription.owned and not any(binds(key, spec.routing_key) for key in keys):
        problem = (
            f"{sender} sends it to exchange {exchange} as {spec.routing_key}, where {reader} is not bound"
        )
        yield None, problem, "give both the same namespace, kind, exchange= and routing_key="
    written, read = document(contract), document(same[0])
    if written[DECLARATION]["format"] != read[DECLARATION]["format"]:
        yield None, f"{sender} and {reader} use different wire formats", "give both the same envelope="
        return
    for difference in differences(written, read, writes_defaults=True):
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
                f"{sender} sends {difference.written}, and {reader} takes {difference.read}",
                "give the reader's field the sender's type",
            ),
        }[difference.kind]
        yield difference.field, problem, fix
