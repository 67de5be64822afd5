"""Trims history in small batches, and keeps the queue tables compact."""

import contextlib
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable

from dostavka import bindings
from dostavka.declarations.declaration import Declaration
from dostavka.errors import BrokerUnavailable
from dostavka.handling.presence import FROZEN
from dostavka.store import history, limits, registry, renames, schedules, steps
from dostavka.store.database import LibraryConnection
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_INTERVAL = 60.0
_TIDY_AFTER = 100_000


class Cleaner:
    def __init__(
        self, service: Declaration, connection: LibraryConnection, moved: Callable[[], dict[str, int]] = dict
    ) -> None:
        """`moved` counts the rows that this process has taken out of each queue table."""
        self._service = service
        self._connection = connection
        self._moved = moved
        self._tidied: dict[str, int] = {}
        self._trim_at = 0.0
        self._progress: dict[tuple[history.Kept, str], history.Progress] = defaultdict(history.Progress)

    def step(self) -> float:
        for table, count in self._moved().items():
            if count - self._tidied.get(table, 0) >= _TIDY_AFTER:
                self._tidied[table] = count
                self._connection.run(lambda sql, table: sql.dialect.tidy(sql, table), table)
        started = time.monotonic()
        if started < self._trim_at:
            return 1.0
        if self.trim():
            return time.monotonic() - started  # rest as long as it took, to leave room for real work
        self._trim_at = started + _INTERVAL * random.uniform(0.5, 1)
        with contextlib.suppress(BrokerUnavailable):  # the relay and the intake report that
            bindings.remove_expired(self._service, self._connection)
        self._connection.close()
        return 1.0

    def trim(self) -> bool:
        """Delete one batch of each kind. True if more may have expired."""
        if self._service.database.dialect.single_writer:
            self._connection.run(steps.collect)  # what a process that died has left in SQLite's side file
        service = self._service
        self._connection.run(
            schedules.remove_unused, service.full_name, list(service.schedules), service.retention.sent
        )
        more = self._connection.run(limits.trim, service.full_name)
        for rows, owner, seconds in self._connection.run(_expiring, self._service):
            deleted = self._connection.run(history.trim, rows, owner, seconds, self._progress[rows, owner])
            more = more or deleted >= history.TRIMMED_AT_ONCE
            if deleted and rows is history.UNROUTED:
                log.warning("%s: %d events expired with no subscriber", owner, deleted)
        return more


def _expiring(sql: Sql, service: Declaration) -> list[tuple[history.Kept, str, float]]:
    """Each kind of history, its owner, and the seconds for which it is kept.

    That includes what no process would trim otherwise: that of a subscription whose handlers are gone, and of
    a service that nothing runs, by the retention that it last declared.
    """
    kept = service.retention
    found = [
        (history.SENT, service.full_name, kept.sent),
        (history.ANSWERS, service.full_name, kept.answers),
        (history.UNROUTED, service.full_name, kept.unrouted),
    ]
    receipts_kept = {service.full_name: kept.receipts}
    for name, declared in renames.declarations(sql, service.namespace).items():
        is_running = any(silence < FROZEN for silence, _ in registry.processes(sql, name).values())
        if name != service.full_name and not is_running:
            receipts_kept[name] = declared["receipts"]
            if "sent" in declared:  # release 0.1 did not record it
                found.append((history.SENT, name, declared["sent"]))
    return found + [
        (rows, name, receipts_kept[subscription.service])
        for name, subscription in renames.subscriptions(sql).items()
        if subscription.service in receipts_kept
        for rows in (history.STEPS, history.RECEIPTS, history.HANDLED, history.JOURNAL)
    ]
