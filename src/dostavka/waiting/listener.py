"""Hears other processes' announcements, for as long as somebody in this process waits for one."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, TypeVar

from dostavka.errors import ConnectionLost, summary
from dostavka.store.database import Database
from dostavka.store.sql import Sql
from dostavka.wakeups import Wakeups

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("dostavka")

LINGER = 10.0
"""The seconds after the last wait for which the thread and the two connections stay, ready for the next."""
_TAG = "dostavka-waiting"
_TURN = 1.0


class Listener:
    """One for each service and process, however many callers wait. Thread-safe.

    A web process need not run the service, so this has connections of its own, outside the application's pool.
    """

    def __init__(self, database: Database, wakeups: Wakeups) -> None:
        self.is_listening = False
        """Whether announcements are heard just now. If not, waiters must look more often."""
        self._database = database
        self._wakeups = wakeups
        self._lock = threading.Lock()
        self._waiters: list[Callable[[], None]] = []
        self._last_wait_at = 0.0
        self._has_thread = False
        self._reading = threading.Lock()
        self._reader = database.connection(_TAG)

    def read(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run statements on the connection that all waiters share. Call it within `following`."""
        with self._reading:
            try:
                return self._reader.run(work, *args, **kwargs)
            except ConnectionLost:  # perhaps while it sat idle, and a wait may have only this one look
                return self._reader.run(work, *args, **kwargs)

    @contextmanager
    def following(
        self, topic: str, wake: Callable[[], None], wanted: Callable[[str], bool] = lambda detail: True
    ) -> Iterator[None]:
        """Call `wake` for each announcement of a topic whose detail is `wanted`, and when one may have been missed."""

        def heard(detail: str) -> None:
            if wanted(detail):
                wake()

        with self._lock:
            self._waiters.append(wake)
            if not self._has_thread:
                threading.Thread(target=self._listen, name="dostavka-listener", daemon=True).start()
                self._has_thread = True
        self._wakeups.follow(topic, heard)
        try:
            yield
        finally:
            self._wakeups.unfollow(topic, heard)
            with self._lock:
                self._waiters.remove(wake)
                self._last_wait_at = time.monotonic()

    def _listen(self) -> None:
        connection = self._database.connection(_TAG)
        can_listen = self._database.dialect.notifies
        while self._is_wanted():
            was_listening = self.is_listening
            try:
                # Behind a transaction pooler the answer is no, and stays so.
                can_listen = can_listen and connection.listen(self._wakeups.heard_announcement, _TURN)
                self.is_listening = can_listen
                if not can_listen:
                    connection.close()
            except Exception as error:
                log.debug("cannot listen for wake-ups: %s", summary(error))
                self.is_listening = False
            if self.is_listening != was_listening:
                for wake in list(self._waiters):
                    wake()
            if not self.is_listening:
                time.sleep(_TURN)
        connection.close()

    def _is_wanted(self) -> bool:
        with self._lock:
            if self._waiters or time.monotonic() - self._last_wait_at < LINGER:
                return True
            self._has_thread = self.is_listening = False
            self._reader.close()  # nobody waits, so nobody is reading
            return False


class Patience:
    """How long a waiter sleeps between two looks if nothing wakes it."""

    _SHORTEST = 0.01
    _DEAF = 0.25
    _LISTENING = 1.0

    def __init__(self) -> None:
        self._seconds = self._SHORTEST

    def reset(self) -> None:
        """Something has just begun or moved, so the next thing may follow soon."""
        self._seconds = self._SHORTEST

    def next(self, will_be_woken: bool) -> float:
        if will_be_woken:
            return self._LISTENING  # only in case an announcement is lost
        seconds, self._seconds = self._seconds, min(self._seconds * 1.5, self._DEAF)
        return seconds
