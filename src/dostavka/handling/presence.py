"""A process's heartbeat, and what it makes of the others' silence."""

import itertools
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

from dostavka.store import registry
from dostavka.store.database import LibraryConnection
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

BEAT = 0.8
SILENT = 3.0
"""A process silent for this long is dead if its connections have gone too."""
FROZEN = 30.0
"""One that still has connections is frozen; after this long its connections are ended."""
_SURE = 2.5


class Silence(Enum):
    DEAD = auto()
    FROZEN = auto()


class Presence:
    def __init__(
        self, service: str, subscriptions: list[str], report: Callable[[], dict[str, Any]] = dict
    ) -> None:
        self.id = secrets.token_hex(8)
        self._service = service
        self._facts = {"host": socket.gethostname(), "pid": os.getpid(), "subscriptions": subscriptions}
        self._report = report
        self._tags = itertools.count()
        self._beat_at = float("-inf")
        self._steady_since = float("-inf")
        self._others: dict[str, tuple[float, dict[str, Any]]] = {}
        self.epoch = 0
        """Grows after each lapse in the heartbeat, during which others may have taken this one's partitions."""

    def new_tag(self) -> str:
        """A name for a connection, by which any process can find it and end it."""
        return f"{tag_of(self.id)}:{next(self._tags)}"

    def holds(self, epoch: int) -> bool:
        """Whether what was leased in that epoch is surely still this process's."""
        return epoch == self.epoch and time.monotonic() - self._beat_at < _SURE

    def peers(self, subscription: str) -> dict[str, bool]:
        """The other live processes that run a subscription, and whether each is stalled in it."""
        return {
            process: subscription in report.get("stalled", ())
            for process, (silence, report) in self._others.items()
            if silence < SILENT and subscription in report.get("subscriptions", ())
        }

    def live_reports(self) -> list[Mapping[str, Any]]:
        """The heartbeats of the service's other processes, except those that have surely fallen silent."""
        is_sure = self._is_steady()
        return [report for silence, report in self._others.values() if silence < SILENT or not is_sure]

    def beat(self, connection: LibraryConnection) -> float:
        started = time.monotonic()
        connection.run(registry.beat, self.id, self._service, self._facts | self._report())
        ended = time.monotonic()
        if ended - self._beat_at >= _SURE:
            self.epoch += 1
            if self.epoch > 1 or ended - started > BEAT:
                # Whatever silenced this process may have silenced the others. Give them time to speak.
                self._steady_since = ended
        self._beat_at = started
        others = connection.run(registry.processes, self._service)
        others.pop(self.id, None)
        self._others = others
        for process, (silence, report) in others.items():
            if silence > FROZEN and self._is_steady():
                connection.run(self._evict, process, report)
        return BEAT

    def _is_steady(self) -> bool:
        return self.holds(self.epoch) and time.monotonic() - self._steady_since > SILENT

    def _evict(self, sql: Sql, process: str, report: dict[str, Any]) -> None:
        if sql.dialect.connections(sql, tag_of(process)):
            log.warning(
                "ending the connections of the frozen process %s on %r",
                report.get("pid"),
                report.get("host"),
            )
            sql.dialect.terminate(sql, tag_of(process))
        sql.dialect.flush(sql, process)
        registry.remove_process(sql, process)

    def silent(self, sql: Sql, processes: list[str]) -> dict[str, Silence]:
        """Those of these processes whose heartbeat has stopped."""
        if not processes or not self._is_steady():
            return {}
        known = registry.processes(sql, self._service)
        return {
            process: Silence.FROZEN if sql.dialect.connections(sql, tag_of(process)) else Silence.DEAD
            for process in processes
            if process not in known or known[process][0] > SILENT
        }


def tag_of(process: str) -> str:
    return f"dostavka:{process}"
