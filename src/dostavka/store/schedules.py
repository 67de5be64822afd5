"""How far each of a service's schedules has got."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pydantic_core import from_json, to_json

from dostavka.store import outbox
from dostavka.store.sql import Sql


@dataclass(frozen=True)
class Progress:
    """A schedule's row.

    Attributes:
        name: The schedule.
        timing: The timing that is in force, in words. During a deploy, some processes may declare another.
        done_until: Every occurrence up to this time has been fired, skipped or added to `failed`.
        next_at: The first occurrence after that.
        last_at: The latest occurrence that has given a message.
        failed: The occurrences whose function has failed, and is to be called again.
        error: Its latest error, while there are any.
        revision: Grows with each change.
    """

    name: str
    timing: str
    done_until: float
    next_at: float
    last_at: float | None = None
    failed: tuple[int, ...] = ()
    error: str | None = None
    revision: int = 0


def read(sql: Sql, service: str) -> dict[str, Progress]:
    """By name."""
    rows = sql.rows(
        "SELECT name, timing, done_until, next_at, last_at, failed, error, revision FROM {schedules}"
        " WHERE service = :service",
        service=service,
    )
    return {
        name: Progress(name, timing, done_until, next_at, last_at, tuple(from_json(failed)), error, revision)
        for name, timing, done_until, next_at, last_at, failed, error, revision in rows
    }


def create(sql: Sql, service: str, progress: Progress) -> None:
    """Does nothing if another process was quicker."""
    sql.run(
        "INSERT INTO {schedules} (service, name, timing, done_until, next_at, failed, revision)"
        " VALUES (:service, :name, :timing, :done_until, :next_at, :failed, :revision) "
        + sql.dialect.upsert(["service", "name"]),
        **_values(service, progress),
    )


def save(sql: Sql, service: str, progress: Progress, messages: Sequence[dict[str, Any]] = ()) -> bool:
    """Commit a change together with these outbox rows. False, with nothing written, if the row has changed.

    Of all the processes that have read one revision only one succeeds, so an occurrence gives one message.
    """
    with sql.transaction():
        is_first = sql.run(
            "UPDATE {schedules} SET timing = :timing, done_until = :done_until, next_at = :next_at,"
            " last_at = :last_at, failed = :failed, error = :error, revision = revision + 1"
            " WHERE service = :service AND name = :name AND revision = :revision",
            **_values(service, progress),
        )
        if is_first:
            outbox.add(sql, messages)
    return bool(is_first)


def remove_unused(sql: Sql, service: str, declared: Sequence[str], seconds: float) -> None:
    """Delete the rows of the other schedules that no process has run for this long."""
    unused = "service = :service AND done_until < {now} - :seconds"
    for name in sql.column(
        f"SELECT name FROM {{schedules}} WHERE {unused}", service=service, seconds=seconds
    ):
        if name not in declared:
            sql.run(
                f"DELETE FROM {{schedules}} WHERE {unused} AND name = :name",
                service=service,
                seconds=seconds,
                name=name,
            )


def _values(service: str, progress: Progress) -> dict[str, Any]:
    return asdict(progress) | {"service": service, "failed": to_json(progress.failed).decode()}
