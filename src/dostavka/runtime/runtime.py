"""A running service: its relay, its intake, and for each subscription a dispatcher and workers."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

from dostavka import topology
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import BrokerUnavailable, ConfigurationError, DostavkaError, summary
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.floor import FLOOR
from dostavka.handling.presence import Presence
from dostavka.handling.watchdog import Watchdog
from dostavka.handling.worker import Worker
from dostavka.intake.connector import Connector
from dostavka.intake.intake import Intake
from dostavka.relay.relay import Relay
from dostavka.runtime import parts
from dostavka.runtime.loop import Loop
from dostavka.runtime.retention import Cleaner
from dostavka.store import migrations, registry
from dostavka.store.database import Link

log = logging.getLogger("dostavka")

Only = Literal["relay", "handlers"] | None

RUNNING: "set[Runtime]" = set()
"""Where the health endpoints find this process's runtimes."""


@dataclass(frozen=True)
class Health:
    """`live` is false when only a restart helps; `ready` is false while there are `problems`."""

    live: bool
    problems: dict[str, str]

    @property
    def ready(self) -> bool:
        return self.live and not self.problems


class Runtime:
    def __init__(self, service: Declaration, only: Only = None) -> None:
        if only not in (None, "relay", "handlers"):
            raise ConfigurationError(f"only= must be 'relay' or 'handlers', not {only!r}")
        self.service = service
        self.stuck = threading.Event()
        """Set once a handler has overrun its time limit on a thread that cannot be ended."""
        self.relay: Relay | None = None
        self.dispatchers: list[Dispatcher] = []
        self._only = only
        self._subscriptions = [] if only == "relay" else service.handled
        self.presence = Presence(
            service.full_name, [one.queue_name for one in self._subscriptions], self._report
        )
        self._slots = itertools.count()
        self._intake: Intake | None = None
        # In the order in which they stop.
        self._feeders: list[Loop] = []
        self._workers: dict[Loop, Worker] = {}
        self._claimers: list[Loop] = []
        self._keepers: list[Loop] = []
        self._listener: list[Loop] = []
        self._running = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Check the tables and the topology, then start the threads. A broker that is down is waited for."""
        service, borrowed = self.service, self.service.database.link()
        heart = self._link()
        borrowed.run(migrations.check)
        borrowed.run(topology.register, service, self._subscriptions)
        outage = None
        if service.broker is not None and self._subscriptions:
            try:
                topology.declare(service.broker, borrowed, self._subscriptions)
            except BrokerUnavailable as error:
                outage = summary(error)
        self.presence.beat(borrowed)
        leave = partial(heart.run, registry.remove_process, self.presence.id)
        self._keepers.append(self._loop("heartbeat", partial(self.presence.beat, heart), leave, heart.close))
        if self._only != "handlers":
            link = self._link()
            self.relay = relay = parts.relay(service, self.presence.id, link)
            self._feeders.append(
                self._woken(service.relay_signal, "relay", relay.step, relay.close, link.close)
            )
        if service.broker is not None and self._subscriptions:
            link = self._link()
            self._intake = intake = Intake(
                service, self._subscriptions, link, Connector(service.broker), outage
            )
            self._feeders.append(
                self._loop("intake", intake.step, intake.close, link.close, bell=intake.wake)
            )
        for subscription in self._subscriptions:
            self._add_subscription(subscription)
        link = self._link()
        self._keepers.append(self._loop("retention", Cleaner(service, link, self._moved).step, link.close))
        if self.dispatchers:
            link = self._link()
            self._keepers.append(
                self._loop("watchdog", Watchdog(self.dispatchers, link, self._replace).step, link.close)
            )
        if service.database.dialect.notifies:
            link = self._link()
            self._listener.append(self._loop("listener", partial(self._listen, link), link.close))
        for loop in self._feeders:
            loop.problem = outage  # not ready until its first step has succeeded
        self._running = True
        for loop in self._loops():
            loop.start()
        RUNNING.add(self)
        roles = ["relay"] * (self.relay is not None) + [one.queue_name for one in self._subscriptions]
        log.info(
            "%s is running: %s (database %s, broker %s)",
            service.name,
            ", ".join(roles),
            service.database,
            service.broker or "none",
        )
        return self

    def _link(self) -> Link:
        return self.service.database.link(self.presence.tag(next(self._slots)))

    def _loop(
        self,
        role: str,
        step: Callable[[], float | None],
        *close: Callable[[], object],
        bell: threading.Event | None = None,
    ) -> Loop:
        return Loop(f"{self.service.name} {role}", step, close, bell)

    def _woken(
        self,
        signal: str,
        role: str,
        step: Callable[[], float],
        *close: Callable[[], object],
        bell: threading.Event | None = None,
    ) -> Loop:
        bell = bell or threading.Event()
        self.service.wakeups.attach(signal, bell)
        return self._loop(role, step, *close, partial(self.service.wakeups.detach, signal, bell), bell=bell)

    def _add_subscription(self, subscription: Subscription) -> None:
        service, name = self.service, subscription.name
        for task in subscription.tasks:
            link = self._link()
            self._feeders.append(self._loop(f"task of {name}", partial(task, link), link.close))
        link = self._link()
        dispatcher = Dispatcher(service, subscription, self.presence, link)
        self.dispatchers.append(dispatcher)
        role, closing = f"dispatcher of {name}", (dispatcher.close, link.close)
        self._claimers.append(
            self._woken(subscription.queue_name, role, dispatcher.step, *closing, bell=dispatcher.bell)
        )
        for _ in range(dispatcher.concurrency):
            self._add_worker(dispatcher)

    def _add_worker(self, dispatcher: Dispatcher) -> Loop:
        tag = self.presence.tag(next(self._slots))
        link = self.service.database.link(tag)
        worker = Worker(self.service, dispatcher, link, tag)
        loop = self._loop(
            f"worker of {dispatcher.subscription.name}", worker.step, link.close, bell=worker.bell
        )
        self._workers[loop] = worker
        return loop

    def _replace(self, dispatcher: Dispatcher, stuck: bool) -> None:
        if self._running:
            self._add_worker(dispatcher).start()
        if stuck:
            self.stuck.set()

    def _listen(self, link: Link) -> float | None:
        wakeups = self.service.wakeups
        try:
            wakeups.listening = link.listen(wakeups.heard, 1.0)
        except Exception:
            wakeups.listening = False
            raise
        return 0 if wakeups.listening else None

    def _loops(self) -> list[Loop]:
        return [*self._feeders, *list(self._workers), *self._claimers, *self._keepers, *self._listener]

    def _moved(self) -> dict[str, int]:
        return {
            "outbox": self.relay.moved if self.relay else 0,
            "inbox": sum(one.moved for one in self.dispatchers),
        }

    def health(self) -> Health:
        # A worker's last error says nothing once it has no work to try again, so the others speak for it.
        problems = {
            loop.name: loop.problem for loop in self._loops() if loop.problem and loop not in self._workers
        }
        if self._intake is not None:
            problems |= self._intake.problems
        publisher = self.relay.publisher if self.relay else None
        if problem := publisher and publisher.problem:
            problems[f"{self.service.name} relay"] = problem
        stuck = any(worker.is_stuck and loop.is_alive() for loop, worker in list(self._workers.items()))
        if stuck:
            problems[f"{self.service.name} workers"] = (
                "a handler is stuck past its time limit; restart the process"
            )
        essential = (*self._feeders, *self._claimers, *self._keepers)
        return Health(self._running and not stuck and all(loop.is_alive() for loop in essential), problems)

    def _report(self) -> dict[str, Any]:
        relay = None if self.relay is None else "leading" if self.relay.leading else "standby"
        return {"relay": relay, "problems": self.health().problems}

    def stop(self, timeout: float = 20.0) -> None:
        """Let running handlers finish, for up to `timeout` seconds, and hand the rest of the work back."""
        if not self._running:
            return
        RUNNING.discard(self)
        self._running = False
        deadline = time.monotonic() + timeout
        for loop in (*self._feeders, *self._workers, *self._listener):
            loop.stop()
        _join(self._feeders, min(deadline, time.monotonic() + 2))
        if self.relay is not None:
            self.relay.disconnect()  # a blocked broker would keep it waiting; what is unconfirmed stays
        _join([loop for loop, worker in list(self._workers.items()) if not worker.is_stuck], deadline)
        self._abandon()
        for loops in (self._claimers, self._keepers):
            for loop in loops:
                loop.stop()
            _join([*self._feeders, *loops], time.monotonic() + 2)
        log.info("%s has stopped", self.service.name)

    def _abandon(self) -> None:
        for group in [
            group for dispatcher in self.dispatchers for group in list(dispatcher.scheduler.groups)
        ]:
            log.warning(
                "%s: a handler is still running; its work is undone and will run again", self.service.name
            )
            group.abandoned = True
            group.link.abort()
            FLOOR.leave(group)
            with contextlib.suppress(DostavkaError):
                self.service.database.link().run(lambda sql, tag: sql.dialect.terminate(sql, tag), group.tag)


def _join(loops: list[Loop], deadline: float) -> None:
    for loop in loops:
        loop.join(max(0.0, deadline - time.monotonic()))
