"""One service's engine parts, stepped by hand on the caller's thread."""

import contextvars
import math
from collections.abc import Callable
from functools import partial

from dostavka.errors import ConfigurationError, ConnectionLost
from dostavka.handling.engine import Engine
from dostavka.handling.presence import Presence
from dostavka.handling.scheduler import Job
from dostavka.handling.worker import Worker
from dostavka.relay.relay import Relay
from dostavka.runtime.announcer import Announcer
from dostavka.service import Service
from dostavka.store import holds, inbox, sandbox
from dostavka.store.database import LibraryConnection
from dostavka.testing.crashes import CrashingWorker, CrashPlan
from dostavka.testing.recorder import Recorder
from dostavka.testing.schedules import HarnessTimetable
from dostavka.testing.steps import HarnessSteps
from dostavka.transports.port import Publisher


class _OnlyProcess(Presence):
    """No other process knows the test's namespace, so a lease outlasts even a stop in the debugger."""

    def holds(self, epoch: int) -> bool:
        return True


class Stepper:
    """One service's relay, engine and schedules, with methods in place of the threads that would run them."""

    def __init__(
        self,
        service: Service,
        recorder: Recorder,
        publisher: Callable[["Stepper"], Publisher],
        crash_plan: CrashPlan | None,
        fires_schedules: bool,
    ) -> None:
        self.service = service
        self.recorder = recorder
        self.presence = _OnlyProcess(service.full_name, [one.queue_name for one in service.handled])
        self.connection = self._connection()
        worker_class = Worker if crash_plan is None else partial(CrashingWorker, crash_plan)
        self.steps = HarnessSteps(self.connection, crash_plan)
        self.engine = Engine(
            service,
            self.presence,
            lambda: self.connection,
            commits_lazily=False,
            worker_class=worker_class,
            step_store=self.steps,
        )
        if self.engine.limiter is not None:
            self.engine.limiter.allowances.clock = lambda: service.database.dialect.offset
        self.inboxes = [Inbox(self, worker) for worker in self.engine.workers]
        self._announcer = Announcer(service, self.connection, raising=True)
        self._relay = Relay(service, self.presence.id, self.connection, lambda: publisher(self))
        self._timetable = (
            HarnessTimetable(service, self.connection, recorder)
            if fires_schedules and service.schedules
            else None
        )

    def _connection(self) -> LibraryConnection:
        try:
            return self.service.database.connection(self.presence.new_tag())
        except ConfigurationError:  # an in-memory database has one connection, which can only be borrowed
            return self.service.database.connection()

    def fire_schedules(self) -> None:
        if self._timetable is not None:
            self._timetable.fire_all_due()

    def relay(self) -> bool:
        """Send all that is due. True if there was any."""
        before, queue_table = self._relay.moved, holds.outbox_table(self.service.full_name)
        while True:
            self._relay.hurry()
            self._relay.step()
            if not self.connection.run(sandbox.has_ready, queue_table):
                return self._relay.moved > before

    def announce(self) -> bool:
        """Call the dead-letter hooks. True if there was a letter for them."""
        has_announced = False
        while self.service.hooks.dead_letter and self._announcer.step() == 0:
            has_announced = True
        return has_announced

    def next_due(self) -> float | None:
        """The seconds until the next retry, delayed message, timer, limit or schedule is due, if any is."""
        names = [one.subscription.queue_name for one in self.inboxes]
        waits = [self.connection.run(sandbox.next_due, self.service.full_name, names)]
        if self.engine.limiter is not None:
            waits.append(self.engine.limiter.next_due())
        if self._timetable is not None:
            waits.append(self._timetable.next_due)
        return min((wait for wait in waits if wait is not None and 0 < wait < math.inf), default=None)

    def disconnect(self) -> None:
        self.connection.close()
        self.engine.close_pool()


class Inbox:
    """One subscription's dispatcher and worker, stepped by hand."""

    def __init__(self, owner: Stepper, worker: Worker) -> None:
        self.service = owner.service
        self.subscription = worker.dispatcher.subscription
        self.connection = owner.connection
        self._engine = owner.engine
        self._steps = owner.steps
        self._worker = worker

    def run_tasks(self) -> None:
        """Run the subscription's periodic work, such as a processor's clock, until none is left."""
        for task in self.subscription.tasks:
            while task(self.connection) == 0:
                pass

    def _next_job(self) -> Job | None:
        scheduler, limiter = self._worker.scheduler, self._engine.limiter
        while (job := scheduler.take()) is None and limiter is not None and limiter.has_work:
            limiter.step()
        return job

    def _has_ready(self) -> bool:
        """The few messages that wait for a limit in memory are ready too, but only time lets them start."""
        in_lines = sum(line.size for line in self._worker.scheduler.lines.by_bucket.values())
        return self.connection.run(inbox.runnable, self.subscription.queue_name, in_lines + 1) > in_lines

    def work(self) -> bool:
        """Handle all that is due. True if any message was handled, or has failed."""
        worker, dispatcher, worked = self._worker, self._worker.dispatcher, False
        while True:
            handled = worker.handled
            dispatcher.slowdowns.probe_at = 0.0
            dispatcher.hurry(sweep=True)
            dispatcher.step()
            if self._engine.limiter is not None:
                self._engine.limiter.hurry()
            ran = False
            while job := self._next_job():
                self._steps.load(job.deliveries)
                self._engine.runner.run(partial(worker.run, job), contextvars.copy_context())
                self._steps.save()
                ran = True
            if problem := self._engine.pool.problem:
                self._engine.pool.problem = None
                raise ConnectionLost(problem)
            has_ready = self._has_ready()
            if dispatcher.is_paused or (
                dispatcher.slowdowns.types and worker.handled == handled and not has_ready
            ):
                return worked  # a slowed-down handler always has another probe to make
            worked |= ran
            if not ran and not has_ready:
                return worked
