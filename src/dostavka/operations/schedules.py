"""A service's schedules: how they stand, and running one by hand."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from dostavka.contracts.keys import new_id
from dostavka.declarations.declaration import Declaration
from dostavka.errors import origin, summary
from dostavka.operations.common import OperationError, maybe_moment, moment, plural, rfc3339, run
from dostavka.publishing.schedules import build, message_id
from dostavka.store import schedules
from dostavka.store.reports import counts
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_OVERDUE = 30.0


@dataclass(frozen=True, kw_only=True)
class ScheduleStatus:
    """A schedule that the code declares, or that a process has lately run.

    Attributes:
        name: Its name.
        timing: The timing in force, such as "0 3 * * * Europe/Berlin" or "every 5 min".
        declared_timing: The timing in this code, which differs during a deploy. None if it has no such schedule.
        running: Whether a live process runs it.
        next_at: Its next occurrence, which is in the past if it is overdue. None if no process has run it yet.
        overdue: Whether that occurrence is more than 30 seconds late.
        last_at: The latest occurrence that has given a message.
        last_id: That message's id, for `trace`.
        failed: How many occurrences have no message yet because its function fails.
        error: Its function's latest error, while there are any.
    """

    name: str
    timing: str
    declared_timing: str | None
    running: bool = False
    next_at: datetime | None = None
    overdue: bool = False
    last_at: datetime | None = None
    last_id: str | None = None
    failed: int = 0
    error: str | None = None

    @property
    def problem(self) -> str | None:
        """What needs an operator's attention, in words."""
        if self.declared_timing is None and not self.running:
            return None  # it has been removed
        if self.failed:
            return (
                f"the schedule {self.name} has failed for {plural(self.failed, 'occurrence')}: {self.error}"
            )
        if self.overdue and self.next_at is not None:
            return (
                f"the schedule {self.name} was due at {rfc3339(self.next_at.timestamp())}, and has not fired"
            )
        return None if self.running else f"no process is running the schedule {self.name}"

    @property
    def change(self) -> str | None:
        """How this code differs from what is in force, in words."""
        if self.declared_timing is None:
            return "not in this code; other processes still run it" if self.running else "removed"
        if self.declared_timing != self.timing:
            return f"becomes {self.declared_timing} once only this code is running"
        return None


def statuses(sql: Sql, service: Declaration, now: float, running: set[str]) -> Iterator[ScheduleStatus]:
    """`running` names the schedules of the live processes."""
    rows = schedules.read(sql, service.full_name)
    for name in sorted({*rows, *service.schedules}):
        declared = str(service.schedules[name].timing) if name in service.schedules else None
        if (row := rows.get(name)) is None:
            yield ScheduleStatus(
                name=name, timing=declared or "", declared_timing=declared, running=name in running
            )
            continue
        is_removed = declared is None and name not in running
        yield ScheduleStatus(
            name=name,
            timing=row.timing,
            declared_timing=declared,
            running=name in running,
            next_at=None if is_removed else moment(row.next_at),
            overdue=not is_removed and now - row.next_at > _OVERDUE,
            last_at=maybe_moment(row.last_at),
            last_id=None if row.last_at is None else message_id(name, row.last_at),
            failed=len(row.failed),
            error=row.error,
        )


def run_schedule(
    service: Declaration,
    name: str,
    *,
    at: datetime | None = None,
    request_id: str | None = None,
    by: str = "the application",
) -> str:
    """Write a schedule's message now, beside its regular occurrences, and return the message's id.

    Args:
        service: The service that declares it. Its relay sends the message, now or when it next runs.
        name: The schedule.
        at: The time that its function gets, with a time zone. By default it is now.
        request_id: Calls with the same one are handled once, as a double click should be.
        by: Who asked, for the log.

    Raises:
        OperationError: There is no such schedule, or its function failed. Nothing has been written.
    """
    if (schedule := service.schedules.get(name)) is None:
        raise OperationError(
            f"{service.name} has no schedule {name!r}; it has {', '.join(sorted(service.schedules)) or 'none'}"
        )
    if at is not None and at.utcoffset() is None:
        raise OperationError("at= needs a time zone, as in datetime.now(UTC)")
    time = int(run(service, counts.now)) if at is None else at.timestamp()
    try:
        message = build(service, schedule, time, f"{name}:by-hand:{request_id or new_id()}")
    except Exception as error:
        raise OperationError(
            f"the schedule {name} gave no message: {summary(error)} ({origin(error)})"
        ) from error
    [written] = run(service, message.write)
    log.info("%s: %s ran the schedule %s, as %r", service.full_name, by, name, written)
    service.wake_relay()
    return written
