"""Turns a service's schedules into messages. Every process does this, and none leads.

For each occurrence a process builds the message, and then commits it with the schedule's progress. That commit
succeeds only if the row is as the process read it. So a crash at any point leaves both or neither.
"""

import contextvars
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from dostavka.background import BackgroundCall
from dostavka.contracts import Message
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.schedule import Schedule
from dostavka.errors import ContractError, origin, summary
from dostavka.publishing.drafts import Draft, draft
from dostavka.store import schedules
from dostavka.store.database import LibraryConnection
from dostavka.store.reports import counts
from dostavka.store.schedules import Progress

log = logging.getLogger("dostavka")

TIME_LIMIT = 5.0
"""For a schedule's function. A process's other schedules wait for it meanwhile."""
_NOTE_EVERY = 10.0
"""How often the row records that the schedule is running, when it has nothing else to record."""
_FIRST_RETRY = 5.0
_LONGEST_RETRY = 600.0
_MOST_FAILED = 10_000


def message_id(name: str, occurrence: float) -> str:
    """The same in every process. So if a failover undoes an occurrence, subscribers turn its repeat away."""
    return f"{name}:{datetime.fromtimestamp(occurrence, UTC):%Y-%m-%dT%H:%M:%SZ}"


def build(service: Declaration, schedule: Schedule, time: float, id: str) -> Draft:
    """Call a schedule's function, and encode what it returns."""
    message = schedule.function(schedule.moment(time))
    if not isinstance(message, Message):
        raise ContractError(
            f"the schedule {schedule.name} returned {type(message).__name__}; return an event or a command,"
            " and do the work in its handler"
        )
    return draft(service, [message], command=None, id=id, schedule=schedule.name)


def declared_timings(service: Declaration) -> dict[str, str]:
    """What a process says of its schedules in its heartbeat."""
    return {name: str(schedule.timing) for name, schedule in service.schedules.items()}


class Timetable:
    """One process's. One thread steps it.

    `live_reports` gives the heartbeats of the service's live processes.
    """

    def __init__(
        self,
        service: Declaration,
        connection: LibraryConnection,
        live_reports: Callable[[], list[Mapping[str, Any]]],
    ) -> None:
        self.next_due: float | None = None
        """The seconds from the last step until an occurrence or a retry is due."""
        self._service = service
        self._schedules = list(service.schedules.values())
        self._connection = connection
        self._live_reports = live_reports
        self._context = contextvars.copy_context()
        self._retries: dict[str, tuple[float, float]] = {}
        """For each schedule that has failed here: when to try again, and how long that wait is."""

    def step(self) -> float:
        """Fire at most one occurrence of each schedule, so that one with many to make up delays no other."""
        rows = self._connection.run(schedules.read, self._service.full_name)
        now = self._connection.run(counts.now)
        due_at = min(self._advance(one, rows.get(one.name), now) for one in self._schedules)
        self.next_due = max(0.0, due_at - now)
        return min(self.next_due, _NOTE_EVERY / 2)

    def _advance(self, schedule: Schedule, progress: Progress | None, now: float) -> float:
        """Returns the time at which to look at this schedule again."""
        timing = str(schedule.timing)
        if progress is None:  # a new schedule has missed nothing
            first = Progress(schedule.name, timing, now, schedule.timing.next_after(now))
            self._connection.run(schedules.create, self._service.full_name, first)
            return now

        if progress.timing != timing:
            # In a rolling deploy, old and new code run side by side. If both fired, a job could run twice.
            # Neither can tell which is newer, so the timing in force stays while any process declares it.
            if any(
                one.get("schedules", {}).get(schedule.name) == progress.timing for one in self._live_reports()
            ):
                return now + 1
            if self._save(schedule, replace(progress, timing=timing)):
                log.info("%s: the schedule %s is now %s", self._service.full_name, schedule.name, timing)
            return now

        if (occurrence := schedule.due(progress.done_until, now)) is not None:
            owed = progress.failed if schedule.missed == "all" else ()
            self._fire(schedule, replace(progress, done_until=occurrence, failed=owed), occurrence)
            self._log_skipped(schedule, progress, occurrence)
            return now

        next_at = schedule.timing.next_after(progress.done_until)
        # This skips what was missed. It also tells a changed timing from when on its occurrences count.
        if next_at <= now or now - progress.done_until >= _NOTE_EVERY:
            self._save(schedule, replace(progress, done_until=now))
            self._log_skipped(schedule, progress, now)
            return now

        if not progress.failed:
            self._retries.pop(schedule.name, None)
            return next_at
        retry_at, _ = self._retries.get(schedule.name, (now, 0.0))
        if retry_at > now:
            return min(next_at, retry_at)
        self._fire(schedule, replace(progress, failed=progress.failed[1:]), progress.failed[0])
        return now

    def _fire(self, schedule: Schedule, progress: Progress, occurrence: int) -> None:
        """`progress` is what to save with the message. It counts the occurrence as dealt with."""
        try:
            message = self._build(schedule, occurrence)
        except Exception as error:
            self._failed(schedule, progress, occurrence, error)
            return
        last_at = max(occurrence, progress.last_at or occurrence)
        error_text = progress.error if progress.failed else None
        if self._save(schedule, replace(progress, last_at=last_at, error=error_text), message):
            self._service.wake_relay()

    def _build(self, schedule: Schedule, occurrence: int) -> Draft:
        work = partial(build, self._service, schedule, occurrence, message_id(schedule.name, occurrence))
        call = BackgroundCall(partial(self._context.copy().run, work), f"{self._service.name} schedule")
        try:
            return call.result(TIME_LIMIT)
        except TimeoutError:
            if not call.is_running:
                raise
        raise ContractError(
            f"the schedule {schedule.name} took over {TIME_LIMIT:g} s to return its message; do the work in a handler"
        )

    def _failed(self, schedule: Schedule, progress: Progress, occurrence: int, error: Exception) -> None:
        """The schedule goes on, and the occurrence is tried again beside the later ones."""
        problem = f"{summary(error)} ({origin(error)})"
        log.error(
            "%s: %s has no message yet: %s",
            self._service.full_name,
            message_id(schedule.name, occurrence),
            problem,
        )
        _, waited = self._retries.get(schedule.name, (0.0, 0.0))
        wait = min(max(2 * waited, _FIRST_RETRY), _LONGEST_RETRY)
        self._retries[schedule.name] = self._connection.run(counts.now) + wait, wait
        self._save(
            schedule, replace(progress, failed=(*progress.failed, occurrence)[-_MOST_FAILED:], error=problem)
        )

    def _save(self, schedule: Schedule, progress: Progress, message: Draft | None = None) -> bool:
        progress = replace(progress, next_at=schedule.timing.next_after(progress.done_until))
        return self._connection.run(
            schedules.save, self._service.full_name, progress, message.rows if message else ()
        )

    def _log_skipped(self, schedule: Schedule, before: Progress, until: float) -> None:
        if (first := schedule.timing.next_after(before.done_until)) < until:
            log.warning(
                "%s: the schedule %s was not running from %s on, and skips occurrences, as missed=%r asks",
                self._service.full_name,
                schedule.name,
                schedule.moment(first),
                schedule.missed,
            )
