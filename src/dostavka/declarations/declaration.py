"""All that the engine and the operations need to know of a service."""

import re
from dataclasses import dataclass, field
from typing import Any

from dostavka.contracts import Message, Upcaster, spec_of
from dostavka.declarations.hooks import Hooks
from dostavka.declarations.observer import Observer
from dostavka.declarations.retry import require_number
from dostavka.declarations.schedule import Schedule
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError
from dostavka.store.database import Database
from dostavka.transports.port import Broker
from dostavka.waiting.waiters import Parts, Waiters
from dostavka.wakeups import Wakeups

DAY = 86_400.0


@dataclass(frozen=True)
class Retention:
    """How long history is kept, in seconds. Pending messages and dead letters are kept for ever.

    Args:
        sent: Messages that the service has sent, for `resend` and `trace`.
        unrouted: Events that no subscription has taken yet.
        receipts: The record of what it has received, which turns repeats away.
        answers: The answers to its commands, for `Service.answer`. With 0 it asks for none, which saves that work.
    """

    sent: float = 7 * DAY
    unrouted: float = 7 * DAY
    receipts: float = 30 * DAY
    answers: float = 7 * DAY

    def __post_init__(self) -> None:
        for name in ("sent", "unrouted", "receipts", "answers"):
            require_number(f"Retention({name}=), in seconds,", getattr(self, name), 0)


@dataclass(eq=False, repr=False)
class Declaration:
    """A service's settings and all that is declared on it. The layers below `Service` take this in its place."""

    name: str
    namespace: str
    database: Database
    broker: Broker | None
    publishes: tuple[type[Message], ...]
    max_size: int
    backlog: int
    retention: Retention
    connections: int
    concurrency: int
    propagate_headers: tuple[str, ...] = ()
    hooks: Hooks = field(default_factory=Hooks)
    observer: Observer | None = None
    subscriptions: dict[str, Subscription] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    upcasters: list[Upcaster] = field(default_factory=list)
    wakeups: Wakeups = field(default_factory=Wakeups)
    waiters: Waiters = field(default_factory=Waiters)
    renamed_from: str | None = None
    other_names: set[str] = field(default_factory=set)
    """The names that it has had, as far as it knows. A reply to any of them is a reply to it."""

    def __repr__(self) -> str:
        return f"<Service {self.full_name}>"

    @property
    def stored_name(self) -> str:
        """The source of its messages. Old and new processes must agree on it, so a rename does not change it."""
        return self.renamed_from or self.name

    @property
    def full_name(self) -> str:
        """Its name in the database, which services of several namespaces may share."""
        return f"{self.namespace}.{self.stored_name}"

    @property
    def relay_signal(self) -> str:
        """The wake-up of its relay. A subscription's wake-up is its queue's name."""
        return f">{self.full_name}"

    @property
    def waiting(self) -> Parts:
        """What serves the callers that wait for an answer or a chain in this process."""
        return self.waiters.parts(self.full_name, self.database, self.wakeups)

    def wake_relay(self) -> None:
        """Tell the relay, in whichever process it runs, that a transaction with messages has committed."""
        self.wakeups.signal(self.database, self.relay_signal)

    @property
    def handled(self) -> list[Subscription]:
        """The subscriptions that have handlers."""
        return [subscription for subscription in self.subscriptions.values() if subscription.handlers]

    @property
    def has_async_handlers(self) -> bool:
        """Whether any handler needs an event loop."""
        return any(handler.is_async for one in self.handled for handler in one.handlers)

    def subscription_named(self, name: str | None) -> Subscription:
        """Made on first use. With None, the one named after the service."""
        name = self.name if name is None else name
        check_name("a subscription's name", name)
        if name not in self.subscriptions:
            self.subscriptions[name] = new = Subscription(
                name, self.namespace, self.concurrency, self.max_size
            )
            new.former_owner = self.renamed_from
            if name == self.name:
                new.store_as(self.stored_name)
        return self.subscriptions[name]

    def apply_middleware(self) -> None:
        """Wrap every handler anew, after a middleware has been declared."""
        for subscription in self.handled:
            subscription.apply_middleware(self.hooks.middleware)

    def describe(self) -> dict[str, Any]:
        """What is stored about the service, for the processes that cannot import it."""
        return {
            "name": self.name,
            "namespace": self.namespace,
            "receipts": self.retention.receipts,
            "sent": self.retention.sent,
            "publishes": sorted({spec_of(contract).type for contract in self.publishes}),
            "subscriptions": {one.name: one.types for one in self.handled},
        }


def check_name(what: str, name: object) -> None:
    """Refuse a name that could not be part of a queue's. `what` names the option in the error."""
    if not isinstance(name, str) or not re.fullmatch(r"(?!amq(\.|$))[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise ConfigurationError(
            f"{what} must be up to 100 letters, digits, dots, dashes and underscores, and not amq; got {name!r}"
        )
