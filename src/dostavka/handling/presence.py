"""A process's heartbeat, and what it makes of the others' silence."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from dostavka.store import registry
from dostavka.store.database import Link
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

BEAT = 0.8
SILENT = 3.0
"""A process silent for this long with no open transaction is dead, and its claims are taken."""
FROZEN = 30.0
"""One that still has transactions open is frozen; after this long its connections are ended."""
_SURE = 2.5


class Presence:
    def __init__(
        self, service: str, subscriptions: list[str], report: Callable[[], dict[str, Any]] = dict
    ) -> None:
        self.id = secrets.token_hex(8)
        self._service = service
        self._facts = {"host": socket.gethostname(), "pid": os.getpid(), "subscriptions": subscriptions}
        self._report = report
        self._beat_at = float("-inf")
        self._steady_since = float("-inf")
        self._others: dict[str, tuple[float, dict[str, Any]]] = {}
        self.epoch = 0
        """Grows after each lapse in the heartbeat, during which others may have taken this one's claims."""

    def tag(self, slot: int | None = None, process: str | None = None) -> str:
        name = f"dostavka:{process or self.id}"
        return name if slot is None else f"{name}:{slot}"

    def holds(self, epoch: int) -> bool:
        """Whether what was claimed in that epoch is surely still this process's."""
        return epoch == self.epoch and time.monotonic() - self._beat_at < _SURE

    def peers(self, subscription: str) -> int:
        """How many other live processes run a subscription."""
        return sum(
            silence < SILENT and subscription in report.get("subscriptions", ())
            for silence, report in self._others.values()
        )

    def beat(self, link: Link) -> float:
        started = time.monotonic()
        link.run(registry.beat, self.id, self._service, self._facts | self._report())
        ended = time.monotonic()
        if ended - self._beat_at >= _SURE:
            self.epoch += 1
            if self.epoch > 1 or ended - started > BEAT:
                # Whatever silenced this process may have silenced the others. Give them time to speak.
                self._steady_since = ended
        self._beat_at = started
        others = link.run(registry.processes, self._service)
        others.pop(self.id, None)
        self._others = others
        for process, (silence, report) in others.items():
            if silence > FROZEN and self._is_steady():
                link.run(self._evict, process, report)
        return BEAT

    def _is_steady(self) -> bool:
        return self.holds(self.epoch) and time.monotonic() - self._steady_since > SILENT

    def _evict(self, sql: Sql, process: str, report: dict[str, Any]) -> None:
        if sql.dialect.transactions(sql, self.tag(process=process)):
            log.warning(
                "ending the transactions of the frozen process %s on %r",
                report.get("pid"),
                report.get("host"),
            )
            sql.dialect.terminate(sql, self.tag(process=process))
        registry.remove_process(sql, process)

    def dead(self, sql: Sql, processes: list[str]) -> list[str]:
        """Those of these processes whose work can be taken over."""
        if not processes or not self._is_steady():
            return []
        known = registry.processes(sql, self._service)
        return [
            process
            for process in processes
            if (process not in known or known[process][0] > SILENT)
            and not sql.dialect.transactions(sql, self.tag(process=process))
        ]
