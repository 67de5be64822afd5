"""What a user declares: a service, its handlers, and the messages that it writes."""

import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Literal, TypeVar, overload
from uuid import UUID

from dostavka import topology
from dostavka.contracts import Event, Message, Refusal, spec_of
from dostavka.contracts.headers import check_header_name
from dostavka.declarations.declaration import Retention, check_name
from dostavka.declarations.hooks import Middleware
from dostavka.declarations.retry import require_number
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError, require
from dostavka.hooking import HookedService
from dostavka.integrations.databases import DatabaseArgument, database_for
from dostavka.integrations.no_database import NoDatabase
from dostavka.operations import answers
from dostavka.publishing.publisher import PublishingService
from dostavka.publishing.recording import SERVICES
from dostavka.router import Addition, Declarer
from dostavka.runtime import asgi
from dostavka.runtime.process import run_until_signal
from dostavka.runtime.runtime import Only, Runtime
from dostavka.transports.port import Broker

Reply = TypeVar("Reply", bound=Event)


class Service(PublishingService, HookedService, Declarer):
    """One application's end of the messaging: what it publishes, and the handlers for what it receives.

        service = Service("billing", database=Session, broker="amqp://...")

        @service.on(OrderPlaced)
        def charge(event: OrderPlaced, ctx: Context[Session]) -> None: ...

        with Session.begin() as session:
            service.publish(session, OrderPlaced(order_id=42))

    Creating one does no I/O, so it is safe at import time. `setup` makes its tables and queues. Messages are
    sent and handled while some process runs it, through `run`, `start`, `lifespan` or `dostavka run`.

    A message exists only if the transaction that writes it commits. A handler's effect commits once, with the
    message's receipt, and in order for each key; after a rollback or a crash the handler runs again.

    Handlers can also be declared on a `Router`, and taken on with `include`. `use` adds middleware, and
    `on_publish`, `on_dead_letter`, `on_startup` and `on_shutdown` add hooks.

    Args:
        name: The source of its messages, and the name of its default subscription.
        database: A `sessionmaker` or `async_sessionmaker`, whose sessions its handlers get, or a Django
            connection. Given only an engine or a URL, handlers get a plain session with
            `expire_on_commit=False`, which has none of your own factory's listeners or filters. With None it
            can be declared and its contracts checked, but it can neither publish nor run.
        broker: A RabbitMQ URL, or one for each node. With None, services share one database as their transport.
        namespace: Names the exchange, and starts each queue's name.
        publishes: The contracts that it sends, for contract checks and the console's map.
        propagate_headers: The headers, such as a tenant, that pass from a message to all that its handler
            writes. A batch holds only messages that agree in them.
        concurrency: The most handlers running at once, for each subscription in a process.
        connections: The most connections that a process's handlers hold, all subscriptions together.
        max_size: The largest message, in bytes.
        backlog: How many runnable messages an inbox takes before it leaves the rest at the broker.
        retention: How long history is kept.
        schema: The PostgreSQL schema of the library's tables.
        renamed_from: Its former name. Its rows, its default subscription's queue and the source of its messages
            keep that name, so old and new processes can run side by side. Commands may name either as owner.
    """

    def __init__(
        self,
        name: str,
        *,
        database: DatabaseArgument,
        broker: str | Sequence[str] | None = None,
        namespace: str = "dostavka",
        publishes: Iterable[type[Message]] = (),
        propagate_headers: Iterable[str] = (),
        concurrency: int = 32,
        connections: int = 8,
        max_size: int = 1 << 20,
        backlog: int = 20_000,
        retention: Retention = Retention(),  # noqa: B008
        schema: str | None = None,
        renamed_from: str | None = None,
    ) -> None:
        check_name("a service's name", name)
        check_name("namespace=", namespace)
        for option, value in (
            ("concurrency=", concurrency),
            ("connections=", connections),
            ("max_size=", max_size),
            ("backlog=", backlog),
        ):
            require_number(option, value, 1, whole=True)
        adapter, transport = database_for(database, schema), _broker_for(broker, namespace, name)
        super().__init__(
            name=name,
            namespace=namespace,
            database=adapter,
            broker=transport,
            publishes=tuple(publishes),
            max_size=max_size,
            backlog=backlog,
            retention=retention,
            connections=connections,
            concurrency=concurrency,
            propagate_headers=_header_names(propagate_headers),
        )
        for contract in self.publishes:
            spec_of(contract)
        if renamed_from is not None:
            _check_former_name(name, renamed_from)
            self.renamed_from = renamed_from
            self.other_names.add(renamed_from)
        if database is not None:
            SERVICES.add(self)

    def _add(self, addition: Addition) -> None:
        addition(self, ())

    @property
    def _own_middleware(self) -> list[Middleware]:
        return self.hooks.middleware

    def subscription(
        self,
        name: str | None = None,
        *,
        concurrency: int | None = None,
        queue: str | None = None,
        other_types: Literal["keep", "skip"] | None = None,
        reply_to: str | Sequence[str] | None = None,
        stalled_after: float | None = None,
        renamed_from: str | None = None,
        wait_for_history: bool | None = None,
        start: Literal["earliest", "now"] | None = None,
    ) -> Subscription:
        """Set a subscription's options. Those that are not given stay as they are.

        Args:
            name: The subscription; by default the one named after the service.
            concurrency: The most handlers that it runs at once, in each process.
            queue: An existing queue of another system, which it reads in place of its own.
            other_types: "skip" counts and drops the types that it has no handler for. By default they are
                kept as dead letters, and hold their keys.
            reply_to: The queues in which AMQP callers may ask for their answers, as shell-style patterns.
            stalled_after: The seconds for which it may have work and finish none, before health, `status` and
                `doctor` call it stalled. The default is 60; raise it if a handler rightly takes longer.
            renamed_from: Its former name. Its queue, receipts and state keep that name, so old and new
                processes can run side by side.
            wait_for_history: When it is first set up, and whenever it finds a gap, it handles nothing until
                `dostavka fill` has put the history ahead of its live messages.
            start: With "now" it passes over the events that were written before it was first set up. By
                default it gets those that have been waiting for a first subscriber. Commands are never passed over.
        """
        found = self.subscription_named(name)
        if renamed_from is not None:
            # The default subscription of a renamed service may have had this very name before.
            if renamed_from != self.name or self.renamed_from is None:
                _check_former_name(found.name, renamed_from)
            found.store_as(renamed_from)
        if start is not None:
            if start not in ("earliest", "now"):
                raise ConfigurationError(f'start= must be "earliest" or "now", not {start!r}')
            found.starts_now = start == "now"
        if wait_for_history is not None:
            found.waits_for_history = wait_for_history
        if concurrency is not None:
            require_number("concurrency=", concurrency, 1, whole=True)
            found.concurrency = concurrency
        if queue is not None:
            if self.broker is None and not isinstance(self.database, NoDatabase):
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
        if stalled_after is not None:
            require_number("stalled_after=", stalled_after, 0.1)
            found.stalled_after = stalled_after
        return found

    @overload
    def answer(self, command_id: str | UUID, /, *, timeout: float = 5) -> Event: ...
    @overload
    def answer(
        self, command_id: str | UUID, /, *replies: type[Reply], timeout: float = 5
    ) -> Reply | Refusal: ...
    def answer(self, command_id: str | UUID, *replies: type[Event], timeout: float = 5) -> Message:
        """Wait for the reply to a command that this service has sent, or for its `Refusal`.

            with Session.begin() as session:
                command_id = shop.send(session, ReserveStock(sku="A-1"))
            answer = shop.answer(command_id, timeout=5)

        It works in any process that has the service's database, with or without a handler for the reply,
        provided that the service's relay runs somewhere. An answer comes only after the owner's commit is
        durable. It is kept, so it can be asked for again, also after a crash. Of several, the first counts.

        Args:
            command_id: What `send` returned, outside a handler. Commit that transaction first.
            *replies: The classes that the reply may have, which a type checker then knows. By default it is
                the imported class that declares the reply's type.
            timeout: The most seconds to wait. With 0 it looks once.

        Raises:
            NoAnswer: The time is up. It is a `TimeoutError`. The command may still be carried out.
            ContractError: The reply does not fit its class.
            ConfigurationError: It was called in a handler, or on a running event loop.
        """
        return answers.answer(self, command_id, replies, timeout)

    @overload
    async def answer_async(self, command_id: str | UUID, /, *, timeout: float = 5) -> Event: ...
    @overload
    async def answer_async(
        self, command_id: str | UUID, /, *replies: type[Reply], timeout: float = 5
    ) -> Reply | Refusal: ...
    async def answer_async(
        self, command_id: str | UUID, *replies: type[Event], timeout: float = 5
    ) -> Message:
        """As `answer`, on an event loop. It takes no thread or connection of its own, and may be cancelled."""
        return await answers.answer_async(self, command_id, replies, timeout)

    def setup(self, *, take_over: bool = False) -> None:
        """Create or upgrade the tables and declare the topology, as `dostavka setup` does. It is safe to repeat.

        A binding with no handler is not removed at once: it retires.

        Args:
            take_over: Claim queues that another database has set up, because this database replaces that one.

        Raises:
            TopologyError: A queue belongs to another service or database.
        """
        for bound in topology.setup(self, take_over).retiring:
            logging.getLogger("dostavka").warning("%s", topology.retiring_advice(bound))

    def start(self, only: Only = None) -> Runtime:
        """Run in background threads of this process. Stop the result, or use it in a `with` block.

        If the process ends without that, no message is lost: what had not committed runs again.

        Args:
            only: "relay" or "handlers", to run just that part here. By default it runs both.
        """
        return Runtime(self, only).start()

    def running(self, only: Only = None) -> AbstractAsyncContextManager[Runtime]:
        """Run for the length of an `async with` block. Async handlers run on the block's event loop.

        Args:
            only: "relay" or "handlers", to run just that part here. By default it runs both.
        """
        return asgi.running(self, only)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run within an ASGI application, as in `FastAPI(lifespan=service.lifespan)`.

        Args:
            app: The application, which the framework passes. It is not used.
        """
        async with self.running():
            yield

    def run(self, only: Only = None) -> None:
        """Run until SIGTERM or SIGINT, as `dostavka run` does.

        Args:
            only: "relay" or "handlers", to run just that part here. By default it runs both.
        """
        run_until_signal([Runtime(self, only)])


def _header_names(given: Iterable[str]) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in names:
        check_header_name(name)
    return names


def _check_former_name(name: str, former: object) -> None:
    check_name("renamed_from=", former)
    if former == name:
        raise ConfigurationError(f"renamed_from= takes the name that {name} had before, not its own")


def _broker_for(urls: str | Sequence[str] | None, namespace: str, name: str) -> Broker | None:
    if urls is None:
        return None
    require("pika", "rabbitmq")
    from dostavka.transports.rabbitmq import RabbitMQ

    return RabbitMQ([urls] if isinstance(urls, str) else list(urls), namespace, name=name)
