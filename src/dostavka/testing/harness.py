"""The harness: services under one clock, joined by an exchange that is only a function call."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal, Self, TypeVar, overload

from dostavka import operations
from dostavka.contracts import Message, Reader
from dostavka.contracts.headers import checked_own_headers
from dostavka.declarations.retry import require_number
from dostavka.errors import ConfigurationError
from dostavka.runtime.hooks import start_up
from dostavka.service import Service
from dostavka.store.records import Outgoing
from dostavka.store.sandbox import unsent
from dostavka.testing import delivering, sandbox
from dostavka.testing.crashes import CrashPlan
from dostavka.testing.exchange import Exchange, HarnessPublisher, properties_of
from dostavka.testing.recorder import Failed, Recorder
from dostavka.testing.stepping import Stepper

M = TypeVar("M", bound=Message)
T = TypeVar("T")

MAX_ROUNDS = 1000
"""The longest chain of messages that cause each other at one instant."""
_PAST_DUE = 1e-5
"""Each stop of the clock is this far past what falls due, so that rounding cannot leave it waiting."""
_SLACK = 1e-3
"""`advance` goes this much further than it is asked, so that what is due at its very end still happens."""


class Harness:
    """Runs services in a test, on the real engine and their own databases, with no broker and a stopped clock.

        with Harness(shop, billing) as harness:
            harness.deliver(OrderPlaced(order_id=42))
            harness.drain()
            assert harness.published(OrderPaid) == [OrderPaid(order_id=42)]

    Handlers run only within `drain` and `advance`, or a wait for an outcome. Their transactions really commit.
    When the block ends, the library's rows of this test are deleted; the application's rows stay.

    Args:
        services: The services under test.
        hostile: Whether to crash handlers before their commits and after their steps, and to repeat deliveries.
        seed: Fixes what hostile mode does.
        startup_hooks: Whether each `drain` and `advance` runs the services' start-up and shutdown hooks.
        start: The time at which the services' clock starts, with a time zone. By default it is now.
        schedules: Whether schedules fire as the clock moves.
    """

    def __init__(
        self,
        *services: Service,
        hostile: bool = False,
        seed: int | None = None,
        startup_hooks: bool = True,
        start: datetime | None = None,
        schedules: bool = True,
    ) -> None:
        if not services or not all(isinstance(one, Service) for one in services):
            raise ConfigurationError("name the services under test, as in Harness(shop, billing)")
        if len({one.full_name for one in services}) < len(services):
            raise ConfigurationError("two of the harness's services have one name; give each service once")
        if seed is not None and not hostile:
            raise ConfigurationError("seed= is for hostile mode; add hostile=True")
        if start is not None and (not isinstance(start, datetime) or start.utcoffset() is None):
            raise ConfigurationError(
                "start= needs a datetime with a time zone, as in datetime(2027, 1, 1, tzinfo=UTC)"
            )
        self.seed = secrets.randbelow(1_000_000) if hostile and seed is None else seed
        self.failures: list[Failed] = []
        """Every failed attempt so far, in order."""
        self._services = services
        self._runs_startup_hooks = startup_hooks
        self._start_at = start
        self._fires_schedules = schedules
        self._steppers: list[Stepper] = []
        self._stack = contextlib.ExitStack()
        self._running_for_waiter = threading.Lock()

    def __enter__(self) -> Self:
        token = secrets.token_hex(6)
        start = time.time() if self._start_at is None else self._start_at.timestamp()
        crash_plan = None if self.seed is None else CrashPlan(self.seed)
        self.failures.clear()
        exchange, steppers = Exchange(self.failures, crash_plan), []
        with contextlib.ExitStack() as stack:
            for service in self._services:
                recorder = Recorder(service, self.failures)
                sandbox.isolate(stack, service, token, start, recorder)
                steppers.append(
                    Stepper(
                        service,
                        recorder,
                        partial(HarnessPublisher, exchange),
                        crash_plan,
                        self._fires_schedules,
                    )
                )
                exchange.inboxes += steppers[-1].inboxes
                exchange.steppers.append(steppers[-1])
                sandbox.override(stack, service.waiters, test_driver=self)
            self._stack = stack.pop_all()
        self._steppers, self._exchange, self._crash_plan = steppers, exchange, crash_plan
        self._start, self._elapsed, self._failures_reported = start, 0.0, 0
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._steppers = []
        self._stack.close()
        if error is not None and self.seed is not None:
            error.add_note(f"Handlers were crashed and run again. Repeat with hostile=True, seed={self.seed}")

    @property
    def now(self) -> datetime:
        """The services' clock: its `start`, plus every `advance`."""
        self._require_open()
        return datetime.fromtimestamp(self._start + self._elapsed, UTC)

    @overload
    def published(self, contract: type[M], *, by: Service | None = None) -> list[M]: ...
    @overload
    def published(self, *, by: Service | None = None) -> list[Message]: ...
    def published(self, contract: type[Message] = Message, *, by: Service | None = None) -> list[Any]:
        """The committed events and commands, read back from their bytes. A delayed one counts once it is sent.

        Args:
            contract: Only the messages of this class. By default, all.
            by: Only those that this service wrote.
        """
        waiting = self._unsent("outbox")
        return self._decoded(self._exchange.sent + waiting, contract, by)

    @overload
    def scheduled(self, contract: type[M], *, by: Service | None = None) -> list[M]: ...
    @overload
    def scheduled(self, *, by: Service | None = None) -> list[Message]: ...
    def scheduled(self, contract: type[Message] = Message, *, by: Service | None = None) -> list[Any]:
        """The committed messages that wait for their `delay=` or `at=`.

        Args:
            contract: Only the messages of this class. By default, all.
            by: Only those that this service wrote.
        """
        return self._decoded(self._unsent("scheduled"), contract, by)

    def _unsent(self, table: Literal["outbox", "scheduled"]) -> list[tuple[Stepper, Outgoing]]:
        with self._connected():
            return [
                (one, message)
                for one in self._steppers
                for message in one.connection.run(unsent, table, one.service.full_name)
            ]

    def _decoded(
        self, messages: Iterable[tuple[Stepper, Outgoing]], contract: type[Message], by: Service | None
    ) -> list[Message]:
        if not (isinstance(contract, type) and issubclass(contract, Message)):
            raise ConfigurationError(
                f"name a contract's class, as in published(OrderPlaced), not {contract!r}"
            )
        if by is not None and by not in self._services:
            raise ConfigurationError(f"by= must be one of the harness's services, not {by!r}")
        readers = {
            one: Reader(list(one.recorder.contracts.values()), (), one.service.max_size)
            for one in self._steppers
        }
        internal = {name for one in self._exchange.inboxes for name in one.subscription.internal}
        found = [
            readers[one].decode(message.body, properties_of(message, one.service.namespace)).message
            for one, message in messages
            if by in (None, one.service) and message.type not in internal and not message.is_copy
        ]
        return [message for message in found if isinstance(message, contract)]

    def deliver(
        self,
        message: Message | bytes,
        *,
        to: Service | str | None = None,
        id: str | None = None,
        source: str = "test",
        headers: Mapping[str, str] | None = None,
        properties: Mapping[str, Any] | None = None,
    ) -> str:
        """Put a message from outside in its subscribers' inboxes, and return its id. `drain` handles it.

        Args:
            message: An event or command, or the bytes that another system would send.
            to: Only to this service, or to the subscription of this name.
            id: Its id, by default a new one. Deliver one id twice to test a repeat.
            source: Its sender's name.
            headers: As for `Service.publish`.
            properties: Its AMQP properties, with `routing_key`, and with `headers` of any name and type that
                another system might send.
        """
        properties = dict(properties or {})
        if headers is not None:
            properties["headers"] = {**properties.get("headers", {}), **checked_own_headers(headers)}
        with self._connected():
            return delivering.deliver(self._exchange, message, to, id, source, properties)

    def run_schedule(self, name: str, *, of: Service | None = None) -> str:
        """Write a schedule's message for the present time, and return its id. `drain` handles it.

        Args:
            name: The schedule.
            of: Its service, if several have one of that name.
        """
        owners = [one for one in self._services if name in one.schedules and of in (None, one)]
        if len(owners) != 1:
            problem = "several of the services have" if owners else "none of the services has"
            raise ConfigurationError(
                f"{problem} a schedule {name!r}; check the name, and give its service as of="
            )
        with self._connected():
            return operations.run_schedule(owners[0], name, by="the test")

    def drain(self, *, raising: bool = True) -> None:
        """Relay and handle all that is due, and all that follows from it.

        Args:
            raising: Whether to raise the first new failure afterwards. Either way it is in `failures`.
        """
        __tracebackhide__ = True
        self.advance(0, raising=raising)

    def advance(self, seconds: float | timedelta, *, raising: bool = True) -> None:
        """Drain, then move the clock, and drain wherever a retry, a delayed message, a timer or a schedule is due.

        Args:
            seconds: How far to move the clock.
            raising: As for `drain`.
        """
        __tracebackhide__ = True
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        require_number("the time to advance, in seconds,", seconds, 0)
        self._require_free_loop()
        with self._connected(), contextlib.ExitStack() as resources:
            # For this call only, since the next one may run its async handlers on another event loop.
            for service in self._services if self._runs_startup_hooks else ():
                resources.enter_context(start_up(service))
            self._run_until_idle()
            end = self._elapsed + seconds + _SLACK if seconds else self._elapsed
            while self._elapsed < end:
                stops = [
                    self._elapsed + wait + _PAST_DUE for one in self._steppers if (wait := one.next_due())
                ]
                self._elapsed = min([end, *stops])
                for service in self._services:
                    dialect = service.database.dialect
                    dialect.advance(self._elapsed - dialect.offset)
                self._run_until_idle()
        new, self._failures_reported = self.failures[self._failures_reported :], len(self.failures)
        if new and raising:
            first = new[0]
            first.error.add_note(
                f"{first.subscription} failed on {first.type or 'the message'} {first.id}"
                f"{f', and there were {len(new) - 1} more failures' if new[1:] else ''}."
                " If the test expects that, pass raising=False and look at the harness's failures."
            )
            raise first.error

    async def drain_async(self, *, raising: bool = True) -> None:
        """As `drain`, with async handlers on the test's own event loop."""
        await self._in_thread(partial(self.drain, raising=raising))

    async def advance_async(self, seconds: float | timedelta, *, raising: bool = True) -> None:
        """As `advance`, with async handlers on the test's own event loop."""
        await self._in_thread(partial(self.advance, seconds, raising=raising))

    def run_until(self, look: Callable[[], T | None], timeout: float) -> T | None:
        """Drain, and if `look` then finds nothing, advance by `timeout`. Return what it finds in the end.

        `Service.answer` and `operations.settled` wait in this way while the harness is open. A failure is
        left for the next `drain` to raise, since the caller is usually the application, and not the test.
        """
        with self._running_for_waiter:
            return self._run_until(look, timeout)

    async def run_until_async(self, look: Callable[[], T | None], timeout: float) -> T | None:
        """As `run_until`, with async handlers on the caller's event loop."""
        while not self._running_for_waiter.acquire(blocking=False):  # its holder may need this loop
            await asyncio.sleep(0.005)
        try:
            return await self._in_thread(partial(self._run_until, look, timeout))
        finally:
            self._running_for_waiter.release()

    def _run_until(self, look: Callable[[], T | None], timeout: float) -> T | None:
        reported = self._failures_reported
        try:
            self.drain(raising=False)
            if (found := look()) is None and timeout:
                self.advance(timeout, raising=False)
                found = look()
            return found
        finally:
            self._failures_reported = reported

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Do blocking work on another thread, so that this event loop is free to run the async handlers."""
        with contextlib.ExitStack() as stack:
            for service in self._services:
                sandbox.use_running_loop(stack, service)
            return await asyncio.to_thread(work)

    def dead_letters(self) -> list[Failed]:
        """The last failure of each message that is a dead letter now."""
        last = {(one.service, one.subscription, one.id): one for one in self.failures if one.dead}
        with self._connected():
            letters = [letter for one in self._services for letter in operations.dead_letters(one)]
        return [last[one.service, one.subscription, one.id] for one in letters if one.subscription]

    def _run_until_idle(self) -> None:
        """Step every part of every service in turn, until a whole round moves nothing."""
        for stepper in self._steppers:
            stepper.fire_schedules()
        inboxes = list(self._exchange.inboxes)
        for _ in range(MAX_ROUNDS):
            if self._crash_plan is not None:
                self._crash_plan.random.shuffle(inboxes)
            for one in inboxes:
                one.run_tasks()  # first, while everything is caught up, so that skipped time counts as idle
            moved = [one.relay() for one in self._steppers] + [one.work() for one in inboxes]
            moved += [one.announce() for one in self._steppers]
            if not any(moved) and not self._exchange.repeat():
                return
        kinds = sorted({message.type for _, message in self._exchange.sent[-10:]})
        raise AssertionError(
            f"the services are still busy after {MAX_ROUNDS} rounds; look for a loop among {', '.join(kinds)}"
        )

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """No connection outlives a call, so a test may drop its database at any time."""
        self._require_open()
        for service in self._services:
            sandbox.require_no_transaction(service)
        try:
            yield
        finally:
            for stepper in self._steppers:
                stepper.disconnect()

    def _require_open(self) -> None:
        if not self._steppers:
            raise ConfigurationError("the harness is not open; use it within `with Harness(...) as harness:`")
        for one in self._steppers:
            if one.service.observer is not one.recorder:  # failures would pass unnoticed
                raise ConfigurationError(
                    f"{one.service.name} has a new observer; set it before the harness opens"
                )
            if len(one.inboxes) != len(one.service.handled):
                raise ConfigurationError(
                    f"{one.service.name} has gained a subscription; declare handlers before the harness opens"
                )

    def _require_free_loop(self) -> None:
        with contextlib.suppress(RuntimeError):  # no loop is running
            if asyncio.get_running_loop() in [getattr(one.database, "loop", None) for one in self._services]:
                raise ConfigurationError(
                    "the handlers run on this event loop, which the call would block;"
                    " await drain_async() or advance_async()"
                )
