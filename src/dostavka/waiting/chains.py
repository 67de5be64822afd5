"""Lets a caller be woken when a handler finishes a message of one chain.

Announcing every commit would cost every service. So a waiter first announces the chain that it watches, and
only then do the service's processes announce that chain's commits.
"""

import hashlib
import threading
import time
from collections.abc import Iterable

from dostavka.store.database import Database
from dostavka.wakeups import Wakeups

WATCH_LASTS = 5.0
"""The seconds for which a process reports on a chain. A waiter that is still there asks again before then."""


def watch_topic(service_full_name: str) -> str:
    return f"{service_full_name} watch"


def progress_topic(service_full_name: str) -> str:
    return f"{service_full_name} progress"


def token_of(chain_id: str) -> str:
    """Stands for a message's id or correlation id in announcements, which any user of the database can hear."""
    return hashlib.blake2b(chain_id.encode(errors="replace"), digest_size=8).hexdigest()


class ChainReporter:
    """The side of a process that runs handlers. Thread-safe."""

    def __init__(self, service_full_name: str, database: Database, wakeups: Wakeups) -> None:
        self.watched: dict[str, float] = {}
        """When the watch on each token ends. While it is empty, workers skip `finished`."""
        self._service = service_full_name
        self._database = database
        self._wakeups = wakeups
        self._lock = threading.Lock()

    def start(self) -> None:
        self._wakeups.follow(watch_topic(self._service), self._watch)

    def stop(self) -> None:
        self._wakeups.unfollow(watch_topic(self._service), self._watch)

    def _watch(self, token: str) -> None:
        with self._lock:
            self._forget_ended()
            self.watched[token] = time.monotonic() + WATCH_LASTS
        # A commit may have come after the waiter's last look, and before its request was heard here.
        self._report(token)

    def finished(self, chain_ids: Iterable[str]) -> None:
        """Call it once an attempt's outcome is in the database, with its messages' ids and correlation ids."""
        with self._lock:
            self._forget_ended()
            tokens = {token_of(chain_id) for chain_id in chain_ids} & self.watched.keys()
        for token in tokens:
            self._report(token)

    def _forget_ended(self) -> None:
        now = time.monotonic()
        self.watched = {token: until for token, until in self.watched.items() if until > now}

    def _report(self, token: str) -> None:
        self._wakeups.announce(self._database, progress_topic(self._service), token)
