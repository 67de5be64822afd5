"""What a user declares: a service, its handlers, and the messages that it writes."""

import inspect
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Literal, TypeVar

from dostavka import topology
from dostavka.contracts import Envelope, Message, Raw, Upcaster, spec_of
from dostavka.declarations.declaration import Retention
from dostavka.declarations.retry import Retry, require_number
from dostavka.declarations.subscription import BATCH, GROUP, TIMEOUT, Handler, Subscription
from dostavka.errors import ConfigurationError, require
from dostavka.integrations.databases import database_for
from dostavka.publishing.publisher import PublishingService
from dostavka.publishing.recording import SERVICES
from dostavka.runtime import asgi
from dostavka.runtime.process import run_until_signal
from dostavka.runtime.runtime import Only, Runtime
from dostavka.transports.port import Broker

F = TypeVar("F", bound=Callable[..., Any])


class Service(PublishingService):
    """One application's end of the messaging: what it publishes, and the handlers for what it receives.

        service = Service("billing", database=Session, broker="amqp://...")

        @service.on(OrderPlaced)
        def charge(event: OrderPlaced, ctx: Context) -> None: ...

    Creating one does no I/O, so it is safe at import time.

    Args:
        name: The source of its messages, and the name of its default subscription.
        database: A `sessionmaker` or `async_sessionmaker`, whose sessions its handlers get, or a Django
            connection. Given only an engine or a URL, handlers get a plain session with
            `expire_on_commit=False`, which has none of your own factory's listeners or filters.
        broker: A RabbitMQ URL, or one for each node. With None, services share one database as their transport.
        namespace: Names the exchange, and starts each queue's name.
        publishes: The contracts that it sends, for contract checks and the console's map.
        concurrency: The most handlers running at once, for each subscription in a process.
        connections: The most connections that a process's handlers hold, all subscriptions together.
        max_size: The largest message, in bytes.
        backlog: How many runnable messages an inbox takes before it leaves the rest at the broker.
        retention: How long history is kept.
        schema: The PostgreSQL schema of the library's tables.
    """

    def __init__(
        self,
        name: str,
        *,
        database: object,
        broker: str | Sequence[str] | None = None,
        namespace: str = "dostavka",
        publishes: Iterable[type[Message]] = (),
        concurrency: int = 32,
        connections: int = 8,
        max_size: int = 1 << 20,
        backlog: int = 20_000,
        retention: Retention = Retention(),  # noqa: B008
        schema: str | None = None,
    ) -> None:
        _check_name("a service's name", name)
        _check_name("namespace=", namespace)
        for option, value in (
            ("concurrency=", concurrency),
            ("connections=", connections),
            ("max_size=", max_size),
            ("backlog=", backlog),
        ):
            require_number(option, value, 1, whole=True)
        adapter, transport = database_for(database, schema), _broker_for(broker, namespace, name)
        super().__init__(
            name, namespace, adapter, transport, tuple(publishes), max_size, backlog, retention, connections
        )
        for contract in self.publishes:
            spec_of(contract)
        self.concurrency = concurrency
        SERVICES.add(self)

    def on(
        self,
        *contracts: type[Message],
        subscription: str | None = None,
        retry: Retry = Retry(),  # noqa: B008
        group: int = GROUP,
        timeout: float = TIMEOUT,
        hold_key: bool = True,
        revision: str | None = None,
    ) -> Callable[[F], F]:
        """Declare `handler(message, ctx)`, called for each message in a transaction of its own.

        If it raises, or the process crashes, its writes and messages are undone and it runs again.

        Args:
            contracts: The events or commands that it takes.
            subscription: Its unit of queueing and ordering; by default the one named after the service.
            retry: When a failed message is tried again.
            group: The most messages committed between two waits for the disk. With 1, every commit waits.
            timeout: The seconds for one call, with its decoding, commit and commit hooks.
            hold_key: Whether a dead letter holds back its key until it is replayed or discarded.
            revision: An integer field. An event whose value is not above its key's highest so far is skipped.
        """
        return self._declare(subscription, contracts, False, retry, group, timeout, hold_key, revision)

    def on_batch(
        self,
        *contracts: type[Message],
        subscription: str | None = None,
        retry: Retry = Retry(),  # noqa: B008
        group: int = BATCH,
        timeout: float = TIMEOUT,
        hold_key: bool = True,
        revision: str | None = None,
    ) -> Callable[[F], F]:
        """Declare `handler(messages, ctx)`, called with up to `group` messages, in order per key.

        They share one transaction. If the call fails, the list is split until the guilty message stands alone.
        The other arguments are as for `on`.
        """
        return self._declare(subscription, contracts, True, retry, group, timeout, hold_key, revision)

    def on_any(
        self,
        *patterns: str,
        exchange: str | None = None,
        envelope: Envelope | None = None,
        subscription: str | None = None,
        retry: Retry = Retry(),  # noqa: B008
        timeout: float = TIMEOUT,
        hold_key: bool = True,
    ) -> Callable[[F], F]:
        """Declare `handler(message, ctx)` for types that have no contract here. The message is a `Raw`.

        Args:
            patterns: The types, as in "order.*". `*` is any one word, and `#` any number of words.
            exchange: Another system's exchange to bind the patterns to, in place of the namespace's.
            envelope: The shape of the messages, if they are no CloudEvents.
            subscription: As for `on`, like `retry`, `timeout` and `hold_key`.
        """
        if not patterns or inspect.isfunction(patterns[0]):
            raise ConfigurationError(
                'name the types that the handler takes, as in @service.on_any("order.*")'
            )
        contracts = [Raw.matching(pattern, exchange=exchange, envelope=envelope) for pattern in patterns]
        return self.on(*contracts, subscription=subscription, retry=retry, timeout=timeout, hold_key=hold_key)

    def _declare(
        self, subscription: str | None, contracts: tuple[type[Message], ...], *options: Any
    ) -> Callable[[F], F]:
        if not contracts or inspect.isfunction(contracts[0]):
            raise ConfigurationError(
                "name the contract that the handler takes, as in @service.on(OrderPlaced)"
            )
        for spec in map(spec_of, contracts):
            if spec.is_command and spec.owner != self.name:
                raise ConfigurationError(
                    f"the command {spec.type} belongs to {spec.owner}, so {self.name} cannot handle it"
                )

        def declare(function: F) -> F:
            self.database.check_handler(function)
            target = self.subscription(subscription)
            for spec in map(spec_of, contracts):
                for other in self.handled:
                    if spec.is_command and other is not target and spec.type in other.reader.types:
                        raise ConfigurationError(
                            f"the command {spec.type} is handled in {other.name} already; a command has one subscription"
                        )
            target.add(Handler(function, contracts, *options), self.upcasters)
            return function

        return declare

    def subscription(
        self,
        name: str | None = None,
        *,
        concurrency: int | None = None,
        queue: str | None = None,
        other_types: Literal["keep", "skip"] | None = None,
        reply_to: str | Sequence[str] | None = None,
    ) -> Subscription:
        """Set a subscription's options. Those that are not given stay as they are.

        Args:
            name: The subscription; by default the one named after the service.
            concurrency: The most handlers that it runs at once, in each process.
            queue: An existing queue of another system, which it reads in place of its own.
            other_types: "skip" counts and drops the types that it has no handler for. By default they are
                kept as dead letters, and hold their keys.
            reply_to: The queues in which AMQP callers may ask for their answers, as shell-style patterns.
        """
        name = self.name if name is None else name
        _check_name("a subscription's name", name)
        found = self.subscriptions.setdefault(
            name, Subscription(name, self.namespace, self.concurrency, self.max_size)
        )
        if concurrency is not None:
            require_number("concurrency=", concurrency, 1, whole=True)
            found.concurrency = concurrency
        if queue is not None:
            if self.broker is None:
                raise ConfigurationError(
                    f"queue={queue!r} is read from a broker; give the service a broker= URL"
                )
            found.foreign_queue = queue
        if other_types is not None:
            if other_types not in ("keep", "skip"):
                raise ConfigurationError(f'other_types= must be "keep" or "skip", not {other_types!r}')
            found.skips_other_types = other_types == "skip"
        if reply_to is not None:
            patterns = [reply_to] if isinstance(reply_to, str) else reply_to
            if not isinstance(patterns, Sequence) or not all(isinstance(one, str) for one in patterns):
                raise ConfigurationError('reply_to= takes patterns of queue names, such as "answers.*"')
            found.reply_queues = tuple(patterns)
        return found

    def upcast(self, source: type[Message], target: type[Message]) -> Callable[[F], F]:
        """Declare a function that turns a message of an older contract into a newer one."""

        def declare(function: F) -> F:
            self.upcasters.append(Upcaster(source, target, function))
            for subscription in self.handled:
                subscription.use(self.upcasters)
            return function

        return declare

    def setup(self, *, take_over: bool = False) -> None:
        """Create or upgrade the tables and declare the topology, as `dostavka setup` does.

        A queue that belongs to another service or database raises `TopologyError`. Pass `take_over=True`
        if this database replaces that one. A binding with no handler is not removed at once: it retires.
        """
        for bound in topology.setup(self, take_over).retiring:
            logging.getLogger("dostavka").warning("%s", topology.retiring_advice(bound))

    def start(self, only: Only = None) -> Runtime:
        """Run in background threads of this process. Stop the result, or use it in a `with` block."""
        return Runtime(self, only).start()

    def running(self, only: Only = None) -> AbstractAsyncContextManager[Runtime]:
        """Run for the length of an `async with` block. Async handlers run on the block's event loop."""
        return asgi.running(self, only)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run within an ASGI application, as in `FastAPI(lifespan=service.lifespan)`."""
        async with self.running():
            yield

    def run(self, only: Only = None) -> None:
        """Run until SIGTERM or SIGINT, as `dostavka run` does."""
        run_until_signal(Runtime(self, only))


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"(?!amq(\.|$))[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise ConfigurationError(
            f"{what} must be up to 100 letters, digits, dots, dashes and underscores, and not amq; got {name!r}"
        )


def _broker_for(urls: str | Sequence[str] | None, namespace: str, name: str) -> Broker | None:
    if urls is None:
        return None
    require("pika", "rabbitmq")
    from dostavka.transports.rabbitmq import RabbitMQ

    return RabbitMQ([urls] if isinstance(urls, str) else list(urls), namespace, name=name)
