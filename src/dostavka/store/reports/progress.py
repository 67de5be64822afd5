"""Whether a subscription gets on with its work, and how each backlog has risen and fallen."""

from itertools import accumulate

from dostavka.store.holds import QueueTable
from dostavka.store.inbox import DEAD, all_ready
from dostavka.store.reports.counts import BACKLOG_STATES, is_outbox
from dostavka.store.sql import Row, Sql

_IN_BACKLOG = f"state IN ({', '.join(f'{state:d}' for state in BACKLOG_STATES)})"


def without_progress(sql: Sql, subscription: str) -> float | None:
    """For how many seconds a subscription has had work and has finished none. None if it has none, or is paused.

    A message that waits for its retry or its limit, or behind one that does, is no work for now. Otherwise
    one bad message on a quiet day would stall its subscription. It is different while a handler fails on
    every message.
    """
    first_ready = (
        f"SELECT coalesce(due_at, received_at) FROM {{inbox}} WHERE {all_ready(sql)}"
        f" ORDER BY seq {sql.dialect.first(1)}"
    )
    row = sql.row(
        f"SELECT {{now}}, ({first_ready}),"
        " (SELECT min(began_at) FROM {slowdowns} WHERE subscription = :subscription AND ends_at > {now}),"
        " (SELECT max(at) FROM {handled} WHERE subscription = :subscription)"
        " FROM {subscriptions} WHERE name = :subscription AND paused_at IS NULL"
        " AND NOT EXISTS (SELECT 1 FROM {fills} WHERE subscription = :subscription)",
        subscription=subscription,
    )
    if row is None:
        return None
    now, ready_since, failing_since, last_handled = row
    work_since = min((since for since in (ready_since, failing_since) if since is not None), default=None)
    if work_since is None:
        return None
    return max(0.0, float(now) - max(float(work_since), float(last_handled or 0)))


def backlog_history(sql: Sql, queue_table: QueueTable, start: float, step: float, steps: int) -> list[int]:
    """The backlog at the end of each step of time after `start`. The last step ends now.

    It is worked out from when each message was written and when it was done. So it needs no samples, and
    also covers the times at which no process ran to take one.
    """
    # The slots are those of `_slot`, with one in front for all that happened before `start`.
    changes = [0] * (steps + 1)

    def change(slot: float, by: int) -> None:
        changes[min(max(int(slot) + 1, 0), steps)] += by

    values = {"name": queue_table.name, "subscription": queue_table.name, "start": start, "step": step}
    if is_outbox(queue_table):
        for joined, left, count in _outbox_stays(sql, values):
            change(joined, int(count))
            if left is not None:
                change(left, -int(count))
    else:
        # Old receipts are not read. The backlog at `start` is today's, with each change since then undone.
        for slot, count in _inbox_changes(sql, values):
            if slot is None:
                change(-1, int(count))
            else:
                change(slot, int(count))
                change(-1, -int(count))
    return [max(0, backlog) for backlog in accumulate(changes)][1:]


def _slot(time: str) -> str:
    """The number of the step in which a time lies, from 0, or -1 for any time before the first."""
    # SQLite may have no floor(). Rounding differs from it only on a boundary, where either side will do.
    return (
        f"CASE WHEN {time} > :start AND {time} < 1e10 THEN round(({time} - :start) / :step - 0.5) ELSE -1 END"
    )


def _outbox_stays(sql: Sql, values: dict[str, object]) -> list[Row]:
    """How many messages joined the backlog in one slot and left it in another, or have yet to leave it."""
    # One statement has one snapshot, so a message that moves meanwhile is counted once.
    return sql.rows(
        f"SELECT {_slot('created_at')}, {_slot('at')}, count(*) FROM {{sent}}"
        " WHERE service = :name AND at > :start GROUP BY 1, 2"
        f" UNION ALL SELECT {_slot('created_at')}, NULL, count(*) FROM {{outbox}}"
        f" WHERE service = :name AND {_IN_BACKLOG} GROUP BY 1"
        f" UNION ALL SELECT {_slot('due_at')}, NULL, count(*) FROM {{scheduled}}"
        " WHERE service = :name AND due_at <= {now} GROUP BY 1",
        **values,
    )


def _inbox_changes(sql: Sql, values: dict[str, object]) -> list[Row]:
    """By how much the backlog changed in each slot. The rows without a slot add up to what it is now."""
    recent = "subscription = :name AND at > :start"
    died_at = "coalesce(failed_at, received_at)"
    return sql.rows(
        f"SELECT {_slot('coalesce(written_at, at)')}, count(*) FROM {{receipts}} WHERE {recent} GROUP BY 1"
        f" UNION ALL SELECT {_slot('at')}, -sum(messages) FROM {{handled}} WHERE {recent} GROUP BY 1"
        f" UNION ALL SELECT {_slot('at')}, -count(*) FROM {{journal}} WHERE {recent} AND event = 'discarded' GROUP BY 1"
        f" UNION ALL SELECT {_slot(died_at)}, -count(*) FROM {{inbox}} WHERE {DEAD} GROUP BY 1"
        f" UNION ALL SELECT NULL, count(*) FROM {{inbox}} WHERE subscription = :name AND {_IN_BACKLOG}"
        " UNION ALL SELECT NULL, count(*) FROM {unflushed} WHERE subscription = :name",
        **values,
    )


def latest_sent(sql: Sql, service: str, since: float, limit: int) -> list[Row]:
    """A service's latest messages, by second of sending and route: how many, and when the first was written."""
    latest = (
        "SELECT at, coalesce(route, type) AS route, created_at FROM {sent} WHERE service = :service"
        f" AND at >= :since ORDER BY at DESC {sql.dialect.first(limit)}"
    )
    return sql.rows(
        f"SELECT round(at), route, count(*), min(created_at) FROM ({latest}) m GROUP BY 1, 2",
        service=service,
        since=since,
    )
