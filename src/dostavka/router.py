"""Declaring handlers: on a service, or on a router that a service includes later."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any, TypeVar, Unpack, overload
from weakref import WeakKeyDictionary

from dostavka.contracts import Envelope, Message, Raw, Upcaster, spec_of
from dostavka.declarations.declaration import Declaration, check_name
from dostavka.declarations.decorators import HandlerDecorator, HandlerOptions
from dostavka.declarations.hooks import Middleware
from dostavka.declarations.limit import Limit, check_agrees
from dostavka.declarations.retry import Retry
from dostavka.declarations.schedule import Missed, Schedule, timing_of
from dostavka.declarations.signatures import is_async, name_of, require_arguments, require_manager_factory
from dostavka.declarations.subscription import BATCH, GROUP, TIMEOUT, Handler
from dostavka.errors import ConfigurationError

A = TypeVar("A", bound=Message)
B = TypeVar("B", bound=Message)
C = TypeVar("C", bound=Message)
M = TypeVar("M", bound=Middleware)
S = TypeVar("S", bound=Callable[[datetime], Message])
F = TypeVar("F", bound=Callable[..., Any])

Addition = Callable[[Declaration, tuple["Router", ...]], None]
"""Adds one declared thing to a service. It is told through which routers it came, outermost first."""


class Declarer(ABC):
    """The decorators that `Service` and `Router` share.

    Each checks what it can without a service, and passes an `Addition` to `_add`. A service applies that
    at once, and a router keeps it for the services that include it.
    """

    @abstractmethod
    def _add(self, addition: Addition) -> None: ...

    @property
    @abstractmethod
    def _own_middleware(self) -> list[Middleware]: ...

    @overload
    def on(self, a: type[A], /, **options: Unpack[HandlerOptions]) -> HandlerDecorator[A]: ...
    @overload
    def on(self, a: type[A], b: type[B], /, **options: Unpack[HandlerOptions]) -> HandlerDecorator[A | B]: ...
    @overload
    def on(
        self, a: type[A], b: type[B], c: type[C], /, **options: Unpack[HandlerOptions]
    ) -> HandlerDecorator[A | B | C]: ...
    @overload
    def on(self, *contracts: type[Message], **options: Unpack[HandlerOptions]) -> HandlerDecorator[Any]: ...
    def on(
        self,
        *contracts: type[Message],
        subscription: str | None = None,
        retry: Retry = Retry(),  # noqa: B008
        group: int = GROUP,
        timeout: float = TIMEOUT,
        hold_key: bool = True,
        revision: str | None = None,
        limit: Limit | None = None,
    ) -> HandlerDecorator[Any]:
        """Declare `handler(message, ctx)`, called for each message in a transaction of its own.

        If it raises, or the process crashes, its writes and messages are undone and it runs again.

        Args:
            contracts: The events or commands that it takes.
            subscription: Its unit of queueing and ordering; by default the one named after the service.
            retry: When a failed message is tried again.
            group: The most messages committed between two waits for the disk, 60 by default. With 1, every commit waits.
            timeout: The seconds for one call, with its decoding, commit and commit hooks; 300 by default.
            hold_key: Whether a dead letter holds back its key until it is replayed or discarded. A
                schedule's run never does.
            revision: An integer field. An event whose value is not above its key's highest so far is skipped.
            limit: How often it may start and how many calls may run at once, across all processes.
        """
        return self._declare_handler(
            subscription,
            contracts,
            retry=retry,
            group=group,
            timeout=timeout,
            hold_key=hold_key,
            revision=revision,
            limit=limit,
        )

    @overload
    def on_batch(self, a: type[A], /, **options: Unpack[HandlerOptions]) -> HandlerDecorator[list[A]]: ...
    @overload
    def on_batch(
        self, a: type[A], b: type[B], /, **options: Unpack[HandlerOptions]
    ) -> HandlerDecorator[list[A | B]]: ...
    @overload
    def on_batch(
        self, a: type[A], b: type[B], c: type[C], /, **options: Unpack[HandlerOptions]
    ) -> HandlerDecorator[list[A | B | C]]: ...
    @overload
    def on_batch(
        self, *contracts: type[Message], **options: Unpack[HandlerOptions]
    ) -> HandlerDecorator[list[Any]]: ...
    def on_batch(
        self,
        *contracts: type[Message],
        subscription: str | None = None,
        retry: Retry = Retry(),  # noqa: B008
        group: int = BATCH,
        timeout: float = TIMEOUT,
        hold_key: bool = True,
        revision: str | None = None,
        limit: Limit | None = None,
    ) -> HandlerDecorator[Any]:
        """Declare `handler(messages, ctx)`, called with a list of messages, in order per key.

        They share one transaction, so a crash undoes them all and they run again. If the call fails, the list
        is split until the message that causes it stands alone.

        Args:
            contracts: The events or commands that it takes.
            subscription: As for `on`.
            retry: When a failed message is tried again.
            group: The most messages in one call, 500 by default.
            timeout: The seconds for one call, with its decoding, commit and commit hooks; 300 by default.
            hold_key: As for `on`.
            revision: As for `on`.
            limit: As for `on`.
        """
        return self._declare_handler(
            subscription,
            contracts,
            batch=True,
            retry=retry,
            group=group,
            timeout=timeout,
            hold_key=hold_key,
            revision=revision,
            limit=limit,
        )

    def on_any(
        self,
        *patterns: str,
        exchange: str | None = None,
        envelope: Envelope | None = None,
        key: str | None = None,
        subscription: str | None = None,
        retry: Retry = Retry(),  # noqa: B008
        timeout: float = TIMEOUT,
        hold_key: bool = True,
        limit: Limit | None = None,
    ) -> HandlerDecorator[Raw]:
        """Declare `handler(message, ctx)` for types that have no contract here. The message is a `Raw`.

        Args:
            patterns: The types, as in "order.*". `*` is any one word, and `#` any number of words.
            exchange: Another system's exchange to bind the patterns to, in place of the namespace's.
            envelope: The shape of the messages, if they are no CloudEvents.
            key: A dotted path in the JSON body, such as "data.order_id". It orders the messages of another
                system, which states no key of its own.
            subscription: As for `on`.
            retry: As for `on`.
            timeout: As for `on`.
            hold_key: As for `on`.
            limit: As for `on`.
        """
        if not patterns or inspect.isfunction(patterns[0]):
            raise ConfigurationError(
                'name the types that the handler takes, as in @service.on_any("order.*")'
            )
        contracts = [
            Raw.matching(pattern, exchange=exchange, envelope=envelope, key=key) for pattern in patterns
        ]
        return self.on(
            *contracts,
            subscription=subscription,
            retry=retry,
            timeout=timeout,
            hold_key=hold_key,
            limit=limit,
        )

    def _declare_handler(
        self, subscription: str | None, contracts: tuple[type[Message], ...], **options: Any
    ) -> HandlerDecorator[Any]:
        if not contracts or inspect.isfunction(contracts[0]):
            raise ConfigurationError(
                "name the contract that the handler takes, as in @service.on(OrderPlaced)"
            )
        for contract in contracts:
            spec_of(contract)
        if subscription is not None:
            check_name("a subscription's name", subscription)
        self._add(partial(_require_own_commands, contracts))

        def declare(function: F, /) -> F:
            self._add(partial(_add_handler, Handler(function, contracts, **options), subscription))
            return function

        return declare

    def use(self, middleware: M) -> M:
        """Declare a middleware, which runs around each attempt of every handler that is declared or included here.

            @service.use
            @contextmanager
            def tenant(ctx: Context) -> Iterator[None]:
                with use_tenant(ctx.headers["tenant"]):
                    yield

        It is entered in the handler's own thread and context variables, and may use `ctx.session` then. It
        exits after the commit and its hooks, or after the rollback with the error. It may raise another error
        in that one's place, but cannot suppress it. An error after the commit leaves the message handled.

        The first one declared is the outermost, and a service's are outside a router's.

        Args:
            middleware: Takes the context and returns a context manager, which on an async engine may be async.
        """
        require_arguments(middleware, "ctx")
        require_manager_factory(middleware)
        if inspect.iscoroutinefunction(middleware):
            raise ConfigurationError(
                f"{name_of(middleware)} must return a context manager; give it a yield and @asynccontextmanager"
            )
        self._add(lambda service, routers: service.database.check_handler(middleware))
        self._own_middleware.append(middleware)
        self._add(lambda service, routers: service.apply_middleware())
        return middleware

    def upcast(self, source: type[A], target: type[B]) -> Callable[[Callable[[A], B]], Callable[[A], B]]:
        """Declare a function that turns a message of an older contract into a newer one.

        Args:
            source: The older contract, which the function takes.
            target: The newer one, which it returns.
        """

        def declare(function: F) -> F:
            self._add(partial(_add_upcaster, Upcaster(source, target, function)))
            return function

        return declare

    def schedule(
        self,
        when: str | timedelta,
        *,
        tz: str | tzinfo | None = None,
        missed: Missed = "latest",
        name: str | None = None,
    ) -> Callable[[S], S]:
        """Declare `function(at)`, which returns the event or command to write at each occurrence.

            @service.schedule("0 3 * * *", tz="Europe/Berlin")
            def close_day(at: datetime) -> CloseDay:
                return CloseDay(day=at.date() - timedelta(days=1))

        Each occurrence gives exactly one message, however many processes run and whichever of them crash.
        The function may be called more than once for it, so leave the work to the message's handler. It gets
        the occurrence's time in the schedule's zone, and has five seconds. If it raises, it is called again.

        Args:
            when: A cron expression of five fields, or an interval of whole seconds, counted from 1970.
            tz: The cron expression's time zone, by name or as a `ZoneInfo`. The default is UTC.
            missed: Which occurrences fire after downtime: the "latest", "all" or "none".
            name: What it is known by, across deploys too. The default is the function's name.
        """
        timing = timing_of(when, tz)

        def declare(function: S) -> S:
            require_arguments(function, "at")
            if is_async(function):
                raise ConfigurationError(
                    f"{name_of(function)} only builds a message, so declare it with plain def; its handler may be async"
                )
            chosen = name_of(function).lstrip("_") if name is None else name
            check_name("a schedule's name=, by default its function's,", chosen)
            self._add(partial(_add_schedule, Schedule(chosen, function, timing, missed)))
            return function

        return declare

    def include(self, router: Router) -> None:
        """Take on all that a router declares, now or later.

        Args:
            router: It may be included in several services, and once in each.
        """
        if not isinstance(router, Router):
            raise ConfigurationError(f"include takes a dostavka.Router, not {type(router).__name__}")
        self._add(router._add_to)  # noqa: SLF001


class Router(Declarer):
    """Declares handlers with no `Service` at hand, so that a module of them needs no settings to be imported.

        router = Router()

        @router.on(OrderPlaced)
        def charge(event: OrderPlaced, ctx: Context[Session]) -> None: ...

        service.include(router)

    It has the decorators of `Service`, and may include other routers. Its middleware applies only to its own
    handlers and theirs. What depends on the service, such as whether its engine can run an async handler, is
    checked by `include`.
    """

    def __init__(self) -> None:
        self.middleware: list[Middleware] = []
        self._additions: list[Addition] = []
        self._places: WeakKeyDictionary[Declaration, tuple[Router, ...]] = WeakKeyDictionary()
        """The services that include it, each with the routers that lead here."""

    @property
    def _own_middleware(self) -> list[Middleware]:
        return self.middleware

    def _add(self, addition: Addition) -> None:
        # A module that is imported after `include` must not lose its handlers.
        for service, routers in list(self._places.items()):
            addition(service, routers)
        self._additions.append(addition)

    def _add_to(self, service: Declaration, outer: tuple[Router, ...]) -> None:
        if service in self._places:
            raise ConfigurationError(
                f"{service.name} includes this router already, directly or through another; include it once"
            )
        routers = self._places[service] = (*outer, self)
        for addition in list(self._additions):
            addition(service, routers)


def _require_own_commands(
    contracts: tuple[type[Message], ...], service: Declaration, routers: tuple[Router, ...]
) -> None:
    for spec in map(spec_of, contracts):
        if spec.is_command and spec.owner not in (service.name, service.renamed_from):
            raise ConfigurationError(
                f"the command {spec.type} belongs to {spec.owner}, so {service.name} cannot handle it"
            )


def _add_handler(
    handler: Handler, subscription: str | None, service: Declaration, routers: tuple[Router, ...]
) -> None:
    service.database.check_handler(handler.function)
    target = service.subscription_named(subscription)
    for spec in map(spec_of, handler.contracts):
        if not spec.is_command:
            continue
        for other in service.handled:
            if other is not target and spec.type in other.reader.types:
                raise ConfigurationError(
                    f"the command {spec.type} is handled in {other.name} already; a command has one subscription"
                )
    if handler.limit is not None and handler.limit.name is not None:
        for other in service.handled:
            check_agrees(handler.limit, other.limits.get(handler.limit.name, handler.limit))
    target.add(replace(handler, routers=routers), service.upcasters)
    target.apply_middleware(service.hooks.middleware)


def _add_schedule(schedule: Schedule, service: Declaration, routers: tuple[Router, ...]) -> None:
    if service.schedules.setdefault(schedule.name, schedule) is not schedule:
        raise ConfigurationError(
            f"{service.name} has a schedule named {schedule.name} already; give this one another name="
        )


def _add_upcaster(upcaster: Upcaster, service: Declaration, routers: tuple[Router, ...]) -> None:
    service.upcasters.append(upcaster)
    for subscription in service.handled:
        subscription.use(service.upcasters)
