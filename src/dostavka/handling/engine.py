"""Puts the parts of handling together, for the runtime's threads or for a test that steps them by hand."""

import contextvars
import time
from collections.abc import Callable
from typing import Protocol, cast

from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConnectionLost
from dostavka.handling.connections import ConnectionPool, HandlerConnection
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.executor import Executor
from dostavka.handling.flusher import Flusher
from dostavka.handling.limits.allowances import Allowances
from dostavka.handling.limits.limiter import Limiter
from dostavka.handling.presence import Presence
from dostavka.handling.runner import Runner
from dostavka.handling.step_store import DurableSteps, StepStore
from dostavka.handling.transaction import HandlerTransaction, run_on_pool
from dostavka.handling.watchdog import Watchdog
from dostavka.handling.worker import Worker
from dostavka.store.database import LibraryConnection
from dostavka.waiting.chains import ChainReporter


class Stack(Protocol):
    """What an integration supplies so that handlers can run."""

    def runner(self, has_async_handlers: bool) -> Runner: ...

    def handler_connection(self, tag: str) -> HandlerConnection: ...

    def handler_transaction(self, pool: ConnectionPool, not_before: float) -> HandlerTransaction: ...


class Engine:
    """Handling for all of a service's subscriptions in one process. It starts no thread of its own."""

    def __init__(
        self,
        service: Declaration,
        presence: Presence,
        new_connection: Callable[[], LibraryConnection],
        *,
        commits_lazily: bool = True,
        worker_class: Callable[..., Worker] = Worker,
        step_store: StepStore | None = None,
    ) -> None:
        stack, dialect = cast(Stack, service.database), service.database.dialect
        self.runner = stack.runner(service.has_async_handlers)
        size = 1 if dialect.single_writer else service.connections
        self.pool = ConnectionPool(size, self.runner, lambda: stack.handler_connection(presence.new_tag()))

        self.dispatchers_connection = new_connection()
        self.flusher_connection = new_connection()
        self.watchdog_connection = new_connection()
        is_lazy = commits_lazily and dialect.commits_lazily
        self.flusher = Flusher(presence.id, self.flusher_connection) if is_lazy else None
        self.step_store = step_store or DurableSteps(dialect, new_connection)
        allowances = Allowances(
            {name: limit for one in service.handled for name, limit in one.limits.items()}
        )
        self.dispatchers = [
            Dispatcher(service, subscription, presence, self.pool, self.dispatchers_connection, allowances)
            for subscription in service.handled
        ]
        self.chain_reporter = reporter = ChainReporter(service.full_name, service.database, service.wakeups)
        self.limiter = None
        if throttles := [one.throttle for one in self.dispatchers if one.subscription.limits]:
            self.limiter = Limiter(
                service.full_name, allowances, throttles, presence, self.dispatchers_connection
            )
        self.workers = [
            worker_class(
                service,
                dispatcher,
                self.pool,
                stack.handler_transaction,
                self.flusher,
                self.step_store,
                reporter,
            )
            for dispatcher in self.dispatchers
        ]
        self.executor = Executor(service.name, self.workers, self.pool)
        self.watchdog = Watchdog(self.executor, self.watchdog_connection)

    def dispatch(self, dispatcher: Dispatcher) -> float:
        wait = dispatcher.step()
        self.executor.start_jobs()
        return wait

    def tend_limits(self, limiter: Limiter) -> float:
        try:
            wait = limiter.step()
        except ConnectionLost:
            # The dispatchers share its connection, and would otherwise never learn that it was lost.
            for dispatcher in self.dispatchers:
                dispatcher.after_lost_connection()
            limiter.start_afresh()
            raise
        self.executor.start_jobs()
        return wait

    def tend_pool(self) -> float:
        """Raises while no connection for handlers can be opened. Nothing is started or leased meanwhile."""
        if self.pool.problem:
            try:
                self._on_runner(lambda: run_on_pool(self.pool, lambda sql: None))
            except ConnectionLost as error:
                raise ConnectionLost(f"handlers have no connection: {error}") from None
            self.pool.problem = None
            for dispatcher in self.dispatchers:
                dispatcher.hurry()
        if self.executor.read_answers():  # their thread may be busy with a slow handler by now
            self.executor.start_jobs()
        self._on_runner(self.pool.tidy)
        self.step_store.tend()
        return 0.1 if self.executor.running or self.pool.has_early_transactions else 0.5

    def close_pool(self) -> None:
        self._on_runner(self.pool.close)
        self.step_store.close()

    def _on_runner(self, work: Callable[[], object]) -> None:
        self.runner.run(work, contextvars.copy_context())

    @property
    def fatal_problem(self) -> str | None:
        """What only a restart can mend."""
        return (
            "a handler is stuck past its time limit" if self.watchdog.has_stuck_jobs else self.runner.problem
        )

    def stop_starting_jobs(self) -> None:
        """Other processes may have the partitions at once, except those in which a job is still running."""
        self.executor.stop()
        for dispatcher in self.dispatchers:
            dispatcher.is_stopping = True
            dispatcher.hurry()

    def finish_jobs(self, deadline: float) -> None:
        """Wait for the running jobs. At the deadline the watchdog gives up those that are left."""
        self.watchdog.give_up_all_at = deadline
        running = self.executor.running
        while any(not job.is_given_up for job in list(running)) and time.monotonic() < deadline + 2:
            time.sleep(0.005)
