"""A subscription: the unit of queueing, ordering and receipts, with its handlers."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from types import FunctionType
from typing import Any

from dostavka.contracts import Message, Reader, Spec, Upcaster, spec_of
from dostavka.contracts.routing import binds, command_key, could_bind_commands
from dostavka.declarations.hooks import HasMiddleware, Middleware
from dostavka.declarations.limit import Limit, check_fits
from dostavka.declarations.retry import Retry, require_number
from dostavka.declarations.signatures import is_async, name_of, require_arguments
from dostavka.errors import ConfigurationError
from dostavka.store.database import LibraryConnection
from dostavka.store.records import route_to
from dostavka.transports.port import Binding, Queue

GROUP = 60
"""The most messages that commit between two waits for the disk."""
BATCH = 500
TIMEOUT = 300.0
STALLED_AFTER = 60.0


@dataclass(frozen=True, eq=False)
class Handler:
    function: Callable[..., Any]
    contracts: tuple[type[Message], ...]
    batch: bool = False
    retry: Retry = Retry()  # noqa: RUF009
    group: int = GROUP
    timeout: float = TIMEOUT
    hold_key: bool = True
    revision: str | None = None
    limit: Limit | None = None
    routers: tuple[HasMiddleware, ...] = ()
    """The routers through which it came to its service, outermost first."""
    middleware: list[Middleware] = field(default_factory=list, init=False)
    """Its service's, and then its routers'."""

    def __post_init__(self) -> None:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise ConfigurationError(
                f"{self.name} yields, so calling it would run nothing; use ctx.publish for its results"
            )
        require_arguments(self.function, "event", "ctx")
        require_number("group=", self.group, 1, whole=True)
        require_number("timeout=", self.timeout, 0.001)
        if not isinstance(self.retry, Retry):
            raise ConfigurationError(f"retry= takes a policy such as Retry(attempts=5), not {self.retry!r}")
        if self.limit is not None:
            check_fits(self.limit, self.contracts)
        for contract in self.contracts if self.revision else ():
            declared = contract.model_fields.get(self.revision or "")
            if declared is None or declared.annotation is not int or spec_of(contract).key is None:
                raise ConfigurationError(
                    f"revision={self.revision!r} needs {contract.__name__} to have a key and an int field of that name"
                )

    @property
    def name(self) -> str:
        return name_of(self.function)

    @cached_property
    def is_async(self) -> bool:
        return is_async(self.function)

    def repeats(self, other: "Handler") -> bool:
        """Whether the two are one function: declared twice, or from a file that was imported under two names."""
        mine, theirs = inspect.unwrap(self.function), inspect.unwrap(other.function)
        if mine == theirs:
            return True
        if not (inspect.isfunction(mine) and inspect.isfunction(theirs)):
            return False
        # Closures that one factory has made share their code too, but also their module.
        return mine.__globals__ is not theirs.__globals__ and _place_of(mine) == _place_of(theirs)


def _place_of(function: FunctionType) -> tuple[str, int, str]:
    code = function.__code__
    return os.path.realpath(code.co_filename), code.co_firstlineno, code.co_qualname


Task = Callable[[LibraryConnection], float]
"""Background work beside a subscription's workers. It returns the seconds until it should run again."""


class Subscription:
    def __init__(self, name: str, namespace: str, concurrency: int, max_size: int) -> None:
        self.name = name
        self.namespace = namespace
        self.stored_name = name
        """Its `renamed_from=`, or else its name."""
        self.queue_name = f"{namespace}.{name}"
        """Its name in the database, and at the broker unless it reads a `foreign_queue`."""
        self.first_name = name
        """What it was called before any rename. Idempotency keys are made from this, so they never change."""
        self.former_owner: str | None = None
        """Its service's `renamed_from=`, to which senders may still address commands."""
        self.waits_for_history = False
        self.starts_now = False
        """Whether it passes over the events that were written before it was first set up."""
        self.concurrency = concurrency
        self.foreign_queue: str | None = None
        self.skips_other_types = False
        self.stalled_after = STALLED_AFTER
        """The seconds for which it may have work and finish none, before it is reported as stalled."""
        self.reply_queues: tuple[str, ...] = ()
        """Shell-style patterns of the queues that an AMQP caller may name in `reply_to`."""
        self.handlers: list[Handler] = []
        self.tasks: list[Task] = []
        self.internal: set[str] = set()
        """Types that the subscription sends to itself: never bound, and no part of its contracts."""
        self.graces: dict[int, int] = {}
        """For each stage of a processor, the microseconds that its timers wait for late events."""
        self.by_contract: dict[type[Message], tuple[Handler, ...]] = {}
        self.limits: dict[str, Limit] = {}
        """By name. One that was declared without a name has its subscription's and its handler's."""
        self.limited: dict[type[Message], tuple[str, Limit]] = {}
        """For each contract whose handler has a limit, that and its name."""
        self.batch_sizes: dict[str, int] = {}
        """By a limit's name, the most messages that one start can take."""
        self.reader = Reader([], (), max_size, namespace)
        self._by_type: dict[str, Handler] = {}

    @property
    def contracts(self) -> tuple[type[Message], ...]:
        return tuple(self.by_contract)

    @property
    def lasting_name(self) -> str:
        """Its `first_name` with its namespace, for what must outlast a rename."""
        return f"{self.namespace}.{self.first_name}"

    @property
    def leases_signal(self) -> str:
        """The wake-up that tells its other processes to look at the leases."""
        return f"{self.queue_name} leases"

    @property
    def types(self) -> list[str]:
        """The types that it takes from other services."""
        return sorted(self.reader.types - self.internal)

    def store_as(self, name: str) -> None:
        self.stored_name = self.first_name = name
        self.queue_name = f"{self.namespace}.{name}"

    def add(self, handler: Handler, upcasters: Sequence[Upcaster]) -> None:
        for contract in handler.contracts:
            self._check_spares_commands(spec_of(contract))
            for other in self.by_contract.get(contract, ()):
                are_both_limited = handler.limit is not None and other.limit is not None
                if handler.batch or other.batch or handler.revision != other.revision or are_both_limited:
                    raise ConfigurationError(
                        f"{other.name} and {handler.name} both handle {spec_of(contract)} in the subscription"
                        f" {self.name}, and cannot run as one; give one of them another subscription="
                    )
                if handler.repeats(other):
                    raise ConfigurationError(
                        f"{handler.name} is declared twice for {spec_of(contract)}, so each message would take"
                        f" effect twice; declare it once, and import its file under one name"
                        f" (it is in {other.function.__module__} and {handler.function.__module__})"
                    )
        self.reader = self._reader_of([*self.by_contract, *handler.contracts], upcasters)
        self.handlers.append(handler)
        if handler.limit is not None:
            self._add_limit(handler, handler.limit)
        for contract in handler.contracts:
            self.by_contract[contract] = (*self.by_contract.get(contract, ()), handler)
            name = spec_of(contract).type
            self._by_type[name] = min(handler, self._by_type.get(name, handler), key=lambda one: one.group)

    def _add_limit(self, handler: Handler, limit: Limit) -> None:
        name = limit.name or self._name_for_limit_of(handler)
        self.limits[name] = limit
        self.limited |= dict.fromkeys(handler.contracts, (name, limit))
        self.batch_sizes[name] = max(self.batch_sizes.get(name, 1), handler.group if handler.batch else 1)

    def _name_for_limit_of(self, handler: Handler) -> str:
        """The same in every process. Handlers that one factory has made have one name, and so are numbered."""
        # A callable without a name of its own is shown with its address, which differs in each process.
        own = getattr(handler.function, "__name__", type(handler.function).__name__)
        name = f"{self.name}/{own.encode()[:100].decode(errors='ignore')}"
        namesakes = sum(other.partition("#")[0] == name for other in self.limits)
        return f"{name}#{namesakes + 1}" if namesakes else name

    def apply_middleware(self, of_service: Sequence[Middleware]) -> None:
        """Work out each handler's middleware. Call it when a handler or a middleware has been added."""
        for handler in self.handlers:
            of_routers = [one for router in handler.routers for one in router.middleware]
            handler.middleware[:] = [*of_service, *of_routers]
        for contract, (first, *others) in self.by_contract.items():
            for other in others:
                # They share one transaction, so each would run under the other's middleware.
                if other.middleware != first.middleware:
                    raise ConfigurationError(
                        f"{first.name} and {other.name} both handle {spec_of(contract)} in the subscription"
                        f" {self.name}, with different middleware; give one of them another subscription="
                    )

    def use(self, upcasters: Sequence[Upcaster]) -> None:
        self.reader = self._reader_of(self.contracts, upcasters)

    def _reader_of(self, contracts: Sequence[type[Message]], upcasters: Sequence[Upcaster]) -> Reader:
        return Reader(contracts, upcasters, self.reader.max_size, self.namespace)

    def _check_spares_commands(self, spec: Spec) -> None:
        """A command waits in the outbox until some queue takes it, so no queue but its owner's may."""
        is_bound = (
            self.foreign_queue is None and spec.binding_keys and spec.exchange in (None, self.namespace)
        )
        if spec.is_pattern and is_bound and could_bind_commands(spec.type):
            raise ConfigurationError(
                f"the pattern {spec.type!r} also fits the routing keys of commands, so it could take one that"
                ' should wait for its owner; start it with a word, as in "order.#", and give several if need be'
            )

    def skips(self, type: str) -> bool:
        return self.skips_other_types and not self.reader.takes(type)

    def may_answer_in(self, queue: str) -> bool:
        is_name = queue.isprintable()  # the outbox's column could not hold every other
        return is_name and any(fnmatchcase(queue, pattern) for pattern in self.reply_queues)

    def handler_of(self, type: str) -> Handler:
        """The handler whose settings stand for a message that has not been decoded yet."""
        if handler := self._by_type.get(type):
            return handler
        for spec in self.reader.specs:
            if spec.is_pattern and binds(spec.type, type):
                return self._by_type[spec.type]
        return min(self.handlers, key=lambda handler: handler.group)

    @property
    def queue(self) -> Queue:
        if self.foreign_queue is not None:
            return Queue(self.foreign_queue, owned=False)
        bindings = {
            Binding(self.namespace if spec.exchange is None else spec.exchange, key): None
            for spec in self.reader.specs
            if spec.type not in self.internal
            for key in self._binding_keys(spec)
        }
        return Queue(self.queue_name, tuple(bindings))

    def _binding_keys(self, spec: Spec) -> tuple[str, ...]:
        if self.former_owner is None or command_key(spec.owner, spec.type) not in spec.binding_keys:
            return spec.binding_keys
        return (*spec.binding_keys, command_key(self.former_owner, spec.type))

    @property
    def routes(self) -> set[str]:
        return {route_to(binding.exchange, binding.routing_key) for binding in self.queue.bindings}
