"""A running service: the threads of its relay, its intake and its handlers."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, Self

from dostavka import forks, topology
from dostavka.declarations.declaration import Declaration
from dostavka.errors import BrokerUnavailable, ConfigurationError, summary
from dostavka.gaps.rewinds import RewindWatch
from dostavka.handling.engine import Engine
from dostavka.handling.presence import Presence
from dostavka.intake.answers import AnswerIntake
from dostavka.intake.connector import Connector
from dostavka.intake.intake import Intake
from dostavka.publishing.schedules import Timetable, declared_timings
from dostavka.relay.relay import Relay
from dostavka.runtime import parts
from dostavka.runtime.announcer import Announcer
from dostavka.runtime.hooks import start_up
from dostavka.runtime.loop import Loop, Step
from dostavka.runtime.retention import Cleaner
from dostavka.runtime.stalls import StallWatch
from dostavka.store import migrations, registry
from dostavka.store.database import LibraryConnection
from dostavka.wakeups import WakeEvent

log = logging.getLogger("dostavka")

Only = Literal["relay", "handlers"] | None

STOP_SECONDS = 20.0

RUNNING: "set[Runtime]" = set()
"""Where the health endpoints find this process's runtimes."""
forks.in_child(RUNNING.clear)


@dataclass(frozen=True)
class Health:
    """How a running service is doing, as `Runtime.health` reports it.

    Attributes:
        live: False when only a restart helps.
        problems: What is wrong, by the name of the part that has the problem.
    """

    live: bool
    problems: dict[str, str]

    @property
    def ready(self) -> bool:
        """Whether it is live and has no problems."""
        return self.live and not self.problems


class Runtime:
    """A service that runs in background threads. `service.start()` gives one; stop it, or use it in `with`.

    Args:
        service: The service.
        only: As for `Service.start`.
    """

    def __init__(self, service: Declaration, only: Only = None) -> None:
        if only not in (None, "relay", "handlers"):
            raise ConfigurationError(f"only= must be 'relay' or 'handlers', not {only!r}")
        self.service = service
        self.stuck = threading.Event()
        """Set once a handler has overrun its time limit in code that cannot be ended."""
        self.relay: Relay | None = None
        self.engine: Engine | None = None
        self.rewind_watch: RewindWatch | None = None
        self._only = only
        self._subscriptions = [] if only == "relay" else service.handled
        self._routes = {one.queue_name: sorted(one.routes) for one in self._subscriptions}
        self._timings = declared_timings(service)
        self.presence = Presence(
            service.full_name, [one.queue_name for one in self._subscriptions], self._report
        )
        self._intake: Intake | None = None
        self._stall_watch: StallWatch | None = None
        self._signals: list[tuple[str, WakeEvent]] = []
        # In the order in which they stop: what brings work, what serves handlers, and the rest.
        self._feeding: list[Loop] = []
        self._handling: list[Loop] = []
        self._upkeep: list[Loop] = []
        self._listening: list[Loop] = []
        self._resources = ExitStack()
        self._running = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Check the tables and topology, run the start-up hooks, and start. A broker that is down is waited for."""
        service, borrowed, connection = self.service, self.service.database.connection(), self._connection()
        borrowed.run(migrations.check)
        borrowed.run(topology.register, service, self._subscriptions)
        outage = None
        if service.broker is not None and self._subscriptions:
            try:
                topology.declare(service.broker, borrowed, self._subscriptions)
            except BrokerUnavailable as error:
                outage = summary(error)
        with start_up(service) as resources:
            self.presence.beat(borrowed)
            self._start_threads(connection, outage)
            self._resources = resources.pop_all()
        return self

    def _start_threads(self, connection: LibraryConnection, outage: str | None) -> None:
        """`connection` is for the heartbeat, and `outage` says why the broker is away, if it is."""
        service = self.service
        leave = partial(connection.run, registry.remove_process, self.presence.id)
        self._upkeep.append(
            self._loop("heartbeat", partial(self.presence.beat, connection), leave, connection.close)
        )
        self._add_housekeeping()
        if service.hooks.dead_letter:
            connection = self._connection()
            self._upkeep.append(
                self._loop("dead-letter hooks", Announcer(service, connection).step, connection.close)
            )
        if service.database.dialect.notifies:
            connection = self._connection()
            self._listening.append(
                self._loop("listener", partial(self._listen, connection), connection.close)
            )
        if self._only != "handlers":
            self._add_relay()
        if service.schedules:
            self._add_schedules()
        if self._subscriptions:
            self._add_intake(outage)
            self._add_tasks()
            self._add_handling()

        for loop in self._feeding:
            for step in loop.steps:
                step.backoff.problem = outage  # not ready until its first turn has succeeded
        for signal, wake_event in self._signals:
            service.wakeups.attach(signal, wake_event)
        self._running = True
        for loop in self._loops():
            loop.start()
        RUNNING.add(self)
        roles = ["relay"] * (self.relay is not None) + [one.queue_name for one in self._subscriptions]
        roles += [f"the schedule {name}" for name in service.schedules]
        log.info(
            "%s is running: %s (database %s, broker %s)",
            service.name,
            ", ".join(roles),
            service.database,
            service.broker or "none",
        )

    def _add_housekeeping(self) -> None:
        """Trimming history, checking that the database still has the rest, and looking for stalls."""
        service, connection = self.service, self._connection()
        steps = [Step(f"{service.name} retention", Cleaner(service, connection, self._moved).step)]
        closing: list[Callable[[], object]] = [connection.close]
        if service.broker is not None and self._subscriptions:
            self.rewind_watch = watch = RewindWatch(service, service.broker, self._subscriptions, connection)
            steps.insert(0, step := Step(f"{service.name} checkpoints", watch.step))
            watch.wake = step.set
            closing.insert(0, watch.close)
        if self._subscriptions:
            self._stall_watch = StallWatch(self._subscriptions, connection)
            steps.append(Step(f"{service.name} stall watch", self._stall_watch.step))
        self._upkeep.append(Loop(f"{service.name} housekeeping", steps, closing))

    def _add_relay(self) -> None:
        connection = self._connection()
        self.relay = relay = parts.relay(self.service, self.presence.id, connection)
        self._feeding.append(loop := self._loop("relay", relay.step, relay.close, connection.close))
        self._signals.append((self.service.relay_signal, loop.steps[0]))
        if self.service.broker is not None:
            own = self._connection()
            answers = AnswerIntake(self.service, self.service.broker, own, lambda: relay.leading)
            self._feeding.append(loop := self._loop("answers", answers.step, answers.close, own.close))
            relay.notice, answers.wake = partial(answers.notice, connection), loop.steps[0].set

    def _add_schedules(self) -> None:
        connection = self._connection()
        timetable = Timetable(self.service, connection, self.presence.live_reports)
        self._feeding.append(self._loop("schedules", timetable.step, connection.close))

    def _add_intake(self, outage: str | None) -> None:
        if self.service.broker is not None and (watch := self.rewind_watch) is not None:
            connection, connector = self._connection(), Connector(self.service.broker)
            self._intake = intake = Intake(
                self.service, self._subscriptions, connection, connector, outage, watch.stored
            )
            self._feeding.append(
                self._loop("intake", intake.step, intake.close, connection.close, wake_event=intake.wake)
            )

    def _add_tasks(self) -> None:
        connection, name = self._connection(), self.service.name
        steps = [
            Step(f"{name} task of {subscription.name}", partial(task, connection))
            for subscription in self._subscriptions
            for task in subscription.tasks
        ]
        if steps:
            self._feeding.append(Loop(f"{name} tasks", steps, [connection.close]))

    def _add_handling(self) -> None:
        name = self.service.name
        self.engine = engine = Engine(self.service, self.presence, self._connection)
        engine.watchdog.got_stuck = self.stuck
        engine.chain_reporter.start()
        steps = []
        for dispatcher in engine.dispatchers:
            subscription = dispatcher.subscription
            steps.append(
                step := Step(
                    f"{name} dispatcher of {subscription.name}", partial(engine.dispatch, dispatcher)
                )
            )
            dispatcher.wake = step.set
            self._signals.append((subscription.queue_name, step))
            self._signals.append((subscription.leases_signal, SimpleNamespace(set=dispatcher.hurry)))
        closing = [
            *(dispatcher.close for dispatcher in engine.dispatchers),
            engine.dispatchers_connection.close,
        ]
        if (limiter := engine.limiter) is not None:
            steps.append(step := Step(f"{name} limits", partial(engine.tend_limits, limiter)))
            limiter.allowances.wake = step.set
            closing.insert(0, limiter.close)
        self._handling.append(Loop(f"{name} dispatcher", steps, closing))
        self._handling.append(self._loop("connections", engine.tend_pool, engine.close_pool))
        self._handling.append(self._loop("watchdog", engine.watchdog.step, engine.watchdog_connection.close))
        if (flusher := engine.flusher) is not None:
            closing = [flusher.flush, engine.flusher_connection.close]
            self._handling.append(
                self._loop("flusher", flusher.step, *closing, wake_event=flusher.wake_event)
            )

    def _connection(self) -> LibraryConnection:
        return self.service.database.connection(self.presence.new_tag())

    def _loop(
        self,
        role: str,
        step: Callable[[], float | None],
        *closing: Callable[[], object],
        wake_event: threading.Event | None = None,
    ) -> Loop:
        name = f"{self.service.name} {role}"
        return Loop(name, [Step(name, step)], closing, wake_event)

    def _listen(self, connection: LibraryConnection) -> float | None:
        wakeups = self.service.wakeups
        try:
            wakeups.listening = connection.listen(wakeups.heard, 1.0)
        except Exception:
            wakeups.listening = False
            raise
        return 0 if wakeups.listening else None

    def _loops(self) -> list[Loop]:
        return [*self._feeding, *self._handling, *self._upkeep, *self._listening]

    def _moved(self) -> dict[str, int]:
        handled = sum(worker.handled for worker in self.engine.workers) if self.engine else 0
        return {"outbox": self.relay.moved if self.relay else 0, "inbox": handled, "unflushed": handled}

    def health(self) -> Health:
        """What is wrong just now, if anything. It does no I/O."""
        health = self._own_health()
        stalled = self._stall_watch.stalled if self._stall_watch else {}
        stalls = {
            f"{self.service.name} subscription {name}": f"stalled: it has work, and has finished none for {seconds:.0f} s"
            for name, seconds in stalled.items()
        }
        return Health(health.live, health.problems | stalls)

    def _own_health(self) -> Health:
        """Without stalls, which are a whole subscription's and which `status` finds by itself."""
        name = self.service.name
        problems = {
            step.name: step.backoff.problem
            for loop in self._loops()
            for step in loop.steps
            if step.backoff.problem
        }
        if self._intake is not None:
            problems |= self._intake.problems
        publisher = self.relay.publisher if self.relay else None
        if problem := publisher and publisher.problem:
            problems[f"{name} relay"] = problem
        if fatal := self.engine and self.engine.fatal_problem:
            problems[f"{name} workers"] = f"{fatal}; restart the process"
        essential = (*self._feeding, *self._handling, *self._upkeep)
        return Health(self._running and not fatal and all(loop.is_alive() for loop in essential), problems)

    def _report(self) -> dict[str, Any]:
        # The first heartbeat comes before the relay is built. On SQLite a long handler can hold up the second.
        relay = (
            None
            if self._only == "handlers"
            else "leading"
            if self.relay and self.relay.leading
            else "standby"
        )
        dispatchers = self.engine.dispatchers if self.engine else []
        stalled = [one.name for one in dispatchers if one.is_stalled]
        return {
            "relay": relay,
            "problems": self._own_health().problems,
            "stalled": stalled,
            "stopped": [one.name for one in dispatchers if one.is_paused and not one.scheduler.running],
            "routes": self._routes,
            "schedules": self._timings,
        }

    def stop(self, timeout: float = STOP_SECONDS) -> None:
        """Let running handlers and their commit hooks finish, and hand the rest of the work back.

        Args:
            timeout: The most seconds to wait for them. A message whose handler has not committed runs again.
        """
        if not self._running or self not in RUNNING:  # a forked child has none of the threads
            return
        RUNNING.discard(self)
        self._running = False
        deadline = time.monotonic() + timeout
        if self.engine is not None:
            self.engine.stop_starting_jobs()
        for loop in (*self._feeding, *self._listening):
            loop.stop()
        _join(self._feeding, min(deadline, time.monotonic() + 2))
        if self.relay is not None:
            self.relay.disconnect()  # a blocked broker would keep it waiting; what is unconfirmed stays
        if self.engine is not None:
            self.engine.finish_jobs(deadline)
            self.engine.chain_reporter.stop()
        for loops in (self._handling, self._upkeep):
            for loop in loops:
                loop.stop()
            _join([*self._feeding, *loops], time.monotonic() + 2)
        for signal, wake_event in self._signals:
            self.service.wakeups.detach(signal, wake_event)
        self._resources.close()
        log.info("%s has stopped", self.service.name)


def _join(loops: list[Loop], deadline: float) -> None:
    for loop in loops:
        loop.join(max(0.0, deadline - time.monotonic()))
