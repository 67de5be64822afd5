"""A finished processor: attach it to a service, and read its state."""

from typing import Any, Literal, Self, TypeVar

from dostavka.contracts import Message, spec_of, stored_key
from dostavka.declarations.context import Context
from dostavka.declarations.retry import Retry
from dostavka.declarations.subscription import BATCH, TIMEOUT
from dostavka.errors import ConfigurationError
from dostavka.handling.context import HandlerContext
from dostavka.processors import internal
from dostavka.processors.clock import Clock
from dostavka.processors.live import Batch
from dostavka.processors.plan import Plan
from dostavka.processors.state import Stateful
from dostavka.service import Service
from dostavka.store import processors

S = TypeVar("S")


class Processor:
    """A finished chain, as `Stream.to` returns it. It needs no service or server until it is attached.

    Attributes:
        name: The name that was given to `source`.
        service: The service that it was last attached to, or None.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.name = plan.name
        self.service: Service | None = None

    def __repr__(self) -> str:
        return f"<Processor {self.name}>"

    def attach(
        self,
        service: Service,
        *,
        retry: Retry = Retry(),  # noqa: B008
        group: int = BATCH,
        timeout: float = TIMEOUT,
        concurrency: int | None = None,
        start: Literal["earliest", "now"] | None = None,
    ) -> Self:
        """Make this a subscription of the service, under the processor's name.

        Call it where handlers are declared, before `setup`. It does no I/O.

        A batch of messages commits in one transaction with its state, timers, rows and outgoing messages.
        A batch that fails is undone and run again in halves, until the failing message stands alone.

        Args:
            service: The service whose database keeps the state, and whose processes run it.
            retry: How a failing message or timer is retried before it becomes a dead letter.
            group: The most messages in one batch.
            timeout: The seconds that one batch may take.
            concurrency: The most batches that one process runs at once. By default, the service's.
            start: With "now" it passes over the events that were written before it was first set up.

        Returns:
            This processor.

        Raises:
            ConfigurationError: The service has a subscription of this name already.
        """
        plan, subscription = self.plan, service.subscription(self.name, concurrency=concurrency, start=start)
        if subscription.handlers:
            raise ConfigurationError(
                f"{service.name} has a subscription named {self.name} already; give the processor another name"
            )
        clock = Clock(plan, service, subscription) if plan.timed else None

        def handle(_: list[Message], ctx: Context) -> None:
            batch = HandlerContext.of(ctx)
            Batch(plan, clock, batch).handle(batch.each)

        handle.__name__ = self.name
        declare = service.on_batch(
            *plan.contracts,
            internal.Forward,
            internal.Wake,
            subscription=self.name,
            retry=retry,
            group=group,
            timeout=timeout,
        )
        declare(handle)
        subscription.internal.update(internal.TYPES)
        subscription.graces = {
            index: stage.stateful.grace for index, stage in enumerate(plan.stages) if stage.stateful
        }
        if clock is not None:
            subscription.tasks.append(clock.step)
        self.service = service
        return self

    def state(self, model: type[S], key: Any) -> S | None:
        """Read a key's committed state, from the service that this was last attached to. It blocks.

        Args:
            model: The type that was given to `Stream.stateful`. It picks the first step with that type.
            key: The key, as a message's field or `key_by` gives it.

        Returns:
            A copy of the state, or None if the key has none. Changing the copy stores nothing.

        Raises:
            ConfigurationError: The processor is not attached, or keeps no such model.
            StateError: What is stored no longer fits the model.
        """
        if self.service is None:
            raise ConfigurationError(f"{self.name} has no database yet; call {self.name}.attach(service)")
        for index, stage in enumerate(self.plan.stages):
            if isinstance(stage.stateful, Stateful) and stage.stateful.codec.model == model:
                keyed = [spec for spec in map(spec_of, self.plan.contracts) if spec.key is not None]
                stored = stored_key(key, keyed[0].key_space if keyed and index == 0 else None)
                name = self.service.subscription(self.name).queue_name
                found = self.service.database.connection().run(processors.load, name, index, [stored], False)
                text = found.get(stored, processors.NOTHING).state
                return None if text is None else stage.stateful.codec.load(text)
        raise ConfigurationError(f"{self.name} keeps no {model.__name__}; name the model given to stateful()")
