"""Tells the dead-letter hooks of each dead letter.

It reads them from the database, since they come from everywhere: workers, the watchdog, intake, the relay,
another service's relay, and a process that has died. So the hooks also miss none in a crash.
"""

import logging
import time
from collections import deque

from dostavka import operations
from dostavka.declarations.declaration import Declaration
from dostavka.errors import origin
from dostavka.operations.common import queue_tables
from dostavka.runtime.hooks import call_hook
from dostavka.store import announcements
from dostavka.store.database import LibraryConnection
from dostavka.store.holds import QueueTable
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

PERIOD = 1.0
REPEAT_AFTER = 60.0
"""If the hooks have not finished by then, they are called again."""
_PAGE = 500
_REST_FACTOR = 50
"""A look reads every dead letter. Resting this many times as long keeps a great pile of them cheap."""


class Announcer:
    """One thread steps it."""

    def __init__(self, service: Declaration, connection: LibraryConnection, raising: bool = False) -> None:
        """`raising` lets a hook's error through, for a test to see."""
        self._service = service
        self._connection = connection
        self._raising = raising
        self._due: deque[tuple[str | None, QueueTable, int]] = deque()

    def step(self) -> float:
        """Announce at most one, so that a stop need not wait for more. Returns 0 if there was one."""
        if not self._due:
            started = time.monotonic()
            self._connection.run(self._look)
            if not self._due:
                return max(PERIOD, min(REPEAT_AFTER, _REST_FACTOR * (time.monotonic() - started)))
        subscription, queue_table, seq = self._due.popleft()
        is_ours = self._connection.run(announcements.claim, queue_table, seq, REPEAT_AFTER)
        if is_ours and self._call_hooks(subscription, seq):
            self._connection.run(announcements.finish, queue_table, seq)
        return 0.0

    def _look(self, sql: Sql) -> None:
        for subscription, queue_table in queue_tables(sql, self._service).items():
            seqs = announcements.due(sql, queue_table, _PAGE)
            self._due.extend((subscription, queue_table, seq) for seq in seqs)

    def _call_hooks(self, subscription: str | None, seq: int) -> bool:
        """False if one of them failed."""
        which = operations.Selection(
            subscription=subscription, outbox=subscription is None, seqs=range(seq, seq + 1)
        )
        has_failed = False
        for letter in operations.dead_letter_details(self._service, which):
            for hook in self._service.hooks.dead_letter:
                try:
                    call_hook(self._service, hook, letter)
                except Exception as error:
                    if self._raising:
                        raise
                    has_failed = True
                    log.error(
                        "a dead-letter hook failed for %r, and runs again in %.0f s: %s",
                        letter.id,
                        REPEAT_AFTER,
                        origin(error),
                    )
        return not has_failed
