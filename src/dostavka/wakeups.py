"""Tells a sleeping relay or dispatcher that there is work. Only a hint: they all poll as well.

A *signal* is just a name. An *announcement*, for callers that wait, is a topic with a detail on a second line.
"""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Protocol

from dostavka.errors import summary
from dostavka.store.database import Database
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_COALESCE = 0.004
_FLOOD = 300  # messages a second
_FLOODED = 0.25
_SAMPLE = 0.05
_LINGER = 10.0
_EAGER = 0.1


class WakeEvent(Protocol):
    def set(self) -> None: ...


class Wakeups:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._token = secrets.token_hex(4)
        self._lock = threading.Lock()
        self._wake_events: dict[str, tuple[WakeEvent, ...]] = {}
        self._followers: dict[str, tuple[Callable[[str], None], ...]] = {}
        self._pending: set[str] = set()
        self._arrived = threading.Event()
        self._sending = False
        self.rung_at: dict[str, float] = {}
        self.listening = False
        """Whether this process hears other processes' signals, and so may poll less often."""
        self.served: set[str] = set()
        """The signals that no other process needs just now."""

    def _after_fork(self) -> None:
        if self._pid != os.getpid():
            self._reset()

    @property
    def attached(self) -> bool:
        """Whether the service is running in this process."""
        return any(self._wake_events.values())

    def attach(self, name: str, wake_event: WakeEvent) -> None:
        self._after_fork()
        with self._lock:
            self._wake_events[name] = (*self._wake_events.get(name, ()), wake_event)

    def detach(self, name: str, wake_event: WakeEvent) -> None:
        with self._lock:
            self._wake_events[name] = tuple(
                other for other in self._wake_events.get(name, ()) if other is not wake_event
            )
            self.served.discard(name)

    def set_served(self, name: str, served: bool) -> None:
        if served:
            self.served.add(name)
        else:
            self.served.discard(name)

    def heard(self, payload: str) -> None:
        token, _, name = payload.partition(" ")
        if token != self._token:
            self._ring(name)

    def follow(self, topic: str, heard: Callable[[str], None]) -> None:
        """Have `heard` called, from any thread, with the detail of each announcement of a topic."""
        self._after_fork()
        with self._lock:
            self._followers[topic] = (*self._followers.get(topic, ()), heard)

    def unfollow(self, topic: str, heard: Callable[[str], None]) -> None:
        with self._lock:
            self._followers[topic] = tuple(
                other for other in self._followers.get(topic, ()) if other != heard
            )

    def announce(self, database: Database, topic: str, detail: str = "") -> None:
        """Tell a topic's followers in every process. Call it after the commit, as for `signal`."""
        self.signal(database, f"{topic}\n{detail}")

    def heard_announcement(self, payload: str) -> None:
        """As `heard`, for a listener that serves no relay or dispatcher."""
        if "\n" in payload:
            self.heard(payload)

    def _ring(self, name: str) -> None:
        if "\n" in name:
            topic, _, detail = name.partition("\n")
            for heard in self._followers.get(topic, ()):
                heard(detail)
            return
        self.rung_at[name] = time.monotonic()
        for wake_event in self._wake_events.get(name, ()):
            wake_event.set()

    def signal(self, database: Database, name: str) -> None:
        """Call after the commit: a NOTIFY within it would make all the application's commits take turns."""
        self._after_fork()
        self._ring(name)
        self.signal_others(database, name)

    def signal_others(self, database: Database, name: str) -> None:
        if name in self._pending or name in self.served or not database.dialect.notifies:
            return
        with self._lock:
            self._pending.add(name)
            if not self._sending:
                self._sending = True
                threading.Thread(
                    target=self._send, args=(database,), name="dostavka-signal", daemon=True
                ).start()
            self._arrived.set()

    def _send(self, database: Database) -> None:
        connection = database.connection("dostavka-signal")
        pace = Pace()
        try:
            while True:
                self._arrived.wait(_LINGER)
                with self._lock:
                    self._arrived.clear()
                    names, self._pending = self._pending, set()
                    if not names:
                        self._sending = False
                        return
                try:
                    pause = connection.run(self._notify, names, pace)
                except Exception as error:
                    log.debug("no wake-up sent: %s", summary(error))
                    time.sleep(1)
                    continue
                time.sleep(pause)
        finally:
            connection.close()

    def _notify(self, sql: Sql, names: set[str], pace: "Pace") -> float:
        """Return how long to sleep before the next signal. Only a relay's is ever held back."""
        payloads = [f"{self._token} {name}" for name in names]
        wakes_only_relays = all(name.startswith(">") for name in names)
        if wakes_only_relays and pace.needs_count(time.monotonic()):
            written = max(sql.dialect.notify_and_count(sql, payload) for payload in payloads)
            return pace.after(time.monotonic(), written)
        sql.dialect.notify(sql, payloads)
        return pace.seconds if wakes_only_relays else pace.after(time.monotonic(), 0)


class Pace:
    """How long to sleep after a signal. Under a flood the relay hardly sleeps, so writers keep the processor."""

    def __init__(self) -> None:
        self.seconds = _COALESCE
        self._since, self._written = 0.0, 0

    def needs_count(self, now: float) -> bool:
        """Between two signals there are too few messages to tell a rate by."""
        return now - self._since >= _SAMPLE

    def after(self, now: float, written: int) -> float:
        """`written` counts all writers' messages so far, or is 0 if the signal is not one to hold back."""
        if self.needs_count(now) or not written:
            flooded = self._written and written - self._written > _FLOOD * (now - self._since)
            self.seconds = min(self.seconds * 4, _FLOODED) if flooded else _COALESCE
            self._since, self._written = now, written
        return self.seconds


class Poll:
    """How long to sleep when there was nothing to do: briefly after work, longer as the quiet lasts."""

    def __init__(self, wakeups: Wakeups, signal: str = "") -> None:
        """Name the `signal` if it can come just before its commit, when there is nothing to find yet."""
        self._wakeups = wakeups
        self._signal = signal
        self._seconds = 0.0

    def after(self, found: int) -> float:
        """Several at once suggest a flood, during which writers hardly signal."""
        after_one, longest = (0.05, 1.0) if self._wakeups.listening else (0.01, 0.25)
        if not found and time.monotonic() - self._wakeups.rung_at.get(self._signal, 0.0) < _EAGER:
            return 0.01
        grown = min(max(self._seconds * 1.5, 0.01), after_one if found else longest)
        self._seconds = 0.01 if found > 1 else grown
        return self._seconds
