"""The connections that handlers run on, and the one pool of them that a process has."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from dostavka import forks
from dostavka.handling.runner import Runner, Waiter
from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers.base import Driver
from dostavka.store.sql import Sql

_EARLY_BEGIN_LASTS = 0.05
_IDLE_SECONDS = 30.0
_NO_ROOM_SECONDS = 5.0


class HandlerConnection(ABC):
    """An integration supplies how it opens. `HandlerTransaction` is its only user."""

    driver: Driver
    sql: Sql

    def __init__(self, dialect: Dialect, tag: str) -> None:
        self.dialect = dialect
        self.tag = tag
        self.isolation = "READ COMMITTED"
        """The application's level."""
        self.idle_limit: float | None = None
        """The seconds after which the server ends a transaction that sits idle."""
        self.can_begin_early = False
        self.checked_claims: dict[str, str] = {}
        """By subscription. A crash of the server ends a direct connection, so it checks each claim only once."""
        self.is_open = False
        self.is_outdated = False
        self.begun_at: float | None = None
        self.is_in_demand = False
        """Whether its last commit began the next transaction, since more messages were waiting."""
        self.idle_since = 0.0
        self.busy_seconds = 0.0

    @abstractmethod
    def open(self) -> None:
        """Connect and call `adopt`, or raise `ConnectionLost`."""

    @abstractmethod
    def _disconnect(self) -> None: ...

    def check_out(self) -> None:  # noqa: B027
        """Before each use."""

    def check_in(self) -> None:  # noqa: B027
        """After each use."""

    def adopt(self, driver: Driver, prepares: bool = True) -> None:
        """Start to use a new connection of the driver. The caller commits."""
        self.driver, self.sql = driver, (driver.prepare if prepares else driver.sql)(self.dialect, self.tag)
        self.idle_limit = self.dialect.prepare_for_handlers(self.sql)
        self.sql.begun = True  # the library's statements are always part of a handler's transaction
        # At a stricter level the snapshot would be taken early too, and miss the key's previous effect.
        self.can_begin_early = self.dialect.commits_lazily and self.isolation == "READ COMMITTED"
        self._usual_begin = self.dialect.begin_handler(self.sql, self.isolation)
        self.is_open, self.checked_claims = True, {}
        if (socket := driver.socket) is not None:
            forks.keep_from_children(driver, socket)

    def begin(self, not_before: float, isolation: str | None = None) -> None:
        """Open a transaction, or use the one that the last commit opened if it is recent enough."""
        now = time.monotonic()
        if self.begun_at is not None and self.begun_at >= max(not_before, now - _EARLY_BEGIN_LASTS):
            self.driver.block_commits()
            return
        statements = self.dialect.begin_handler(self.sql, isolation or self.isolation)
        if self.begun_at is not None:
            statements = self.dialect.rollback_handler() + statements
        elif self.driver.in_transaction:
            del statements[0]  # a listener of the application's has begun it, with settings that must last
        self.driver.allow_commits()
        self.begun_at = now
        self.sql.script(*statements)
        self.driver.block_commits()

    def restart_at(self, isolation: str) -> bool:
        """Begin anew at another level. False if that would undo what was written straight through the driver.

        The statements that open a handler's transaction have already fixed the level of this one.
        """
        if self.dialect.has_written(self.sql):
            return False
        self.begin(float("inf"), isolation)
        return True

    def commit(
        self, last_statements: list[str], begin_next: bool, waits: bool = True
    ) -> Callable[[], None] | None:
        """All in one round trip, where the driver can. Unless it `waits`, it may return as `Sql.send` does."""
        statements = last_statements + self.dialect.commit_handler()
        if begin_next := begin_next and self.can_begin_early:
            statements += self._usual_begin
        now = time.monotonic()
        self.driver.allow_commits()
        read_answer = self.sql.send(*statements)
        if read_answer is not None and (waits or not begin_next):
            read_answer()
            read_answer = None
        self.begun_at = now if begin_next else None
        self.is_in_demand = begin_next
        return read_answer

    def rollback(self, begin_next: bool = False) -> bool:
        """False if the connection turns out to be lost."""
        self.begun_at, self.checked_claims = None, {}
        self.is_in_demand = False
        try:
            self.driver.allow_commits()
            if self.driver.in_transaction is False:
                self.sql.script("SELECT 1")
            elif begin_next and self.can_begin_early:
                now = time.monotonic()
                self.sql.script(*self.dialect.rollback_handler(), *self._usual_begin)
                self.begun_at, self.is_in_demand = now, True
            else:
                self.sql.script(*self.dialect.rollback_handler())
        except Exception:
            return False
        return True

    def close(self) -> None:
        self.is_open, self.is_outdated, self.begun_at = False, False, None
        with contextlib.suppress(Exception):
            self._disconnect()


@dataclass(eq=False, slots=True)
class _Request:
    waiter: Waiter
    connection: HandlerConnection | None = None


class ConnectionPool:
    """At most `size` connections, for all subscriptions, handed out in the order asked. Thread-safe."""

    def __init__(self, size: int, runner: Runner, new_connection: Callable[[], HandlerConnection]) -> None:
        self.runner = runner
        self.problem: str | None = None
        """Why not even one connection can be opened."""
        self.before_waiting: Callable[[], object] = lambda: None
        """May give connections back."""
        self._size = size
        self._new_connection = new_connection
        self._lock = threading.Lock()
        self._all: set[HandlerConnection] = set()
        self._idle: list[HandlerConnection] = []
        self._requests: deque[_Request] = deque()
        self._no_room_until = 0.0

    @property
    def has_waiters(self) -> bool:
        return bool(self._requests)

    def take(self) -> HandlerConnection:
        """Wait for a connection, which may have yet to be opened."""
        if not self._idle and len(self._all) >= self._size:
            self.before_waiting()  # not once in the queue, since it may need a connection itself
        with self._lock:
            if not self._requests and (connection := self._free_connection()):
                return connection
            request = _Request(self.runner.waiter())
            self._requests.append(request)
        try:
            request.waiter.wait()
        except BaseException:
            with self._lock:
                if request.connection is None:
                    self._requests.remove(request)
            if request.connection is not None:
                self.give_back(request.connection)
            raise
        assert request.connection is not None
        return request.connection

    def _free_connection(self) -> HandlerConnection | None:
        if self._idle:
            return self._idle.pop()  # the last to be used, whose next transaction may have begun
        if self._all and (len(self._all) >= self._size or time.monotonic() < self._no_room_until):
            return None
        self._all.add(connection := self._new_connection())
        return connection

    def _serve_requests(self) -> None:
        while self._requests and (connection := self._free_connection()):
            request = self._requests.popleft()
            request.connection = connection
            request.waiter.wake()

    def give_back(self, connection: HandlerConnection) -> None:
        connection.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(connection)
            if self._requests:
                self._serve_requests()

    def forget(self, connection: HandlerConnection) -> None:
        """Free a connection's place. The caller closes it."""
        with self._lock:
            self._all.discard(connection)
            self._serve_requests()

    def could_not_open(self, connection: HandlerConnection, problem: str) -> bool:
        """Forget the connection. True if there are others to wait for, as at the server's connection limit."""
        with self._lock:
            self._all.discard(connection)
            self._no_room_until = time.monotonic() + _NO_ROOM_SECONDS
            if not (has_others := bool(self._all)):
                self.problem = problem
            self._serve_requests()
            return has_others

    def replace_all(self) -> None:
        """Have each connection opened anew before its next use."""
        with self._lock:
            for connection in self._all:
                connection.is_outdated = True

    def _take_idle(self, is_due: Callable[[HandlerConnection, float], bool]) -> list[HandlerConnection]:
        now = time.monotonic()
        with self._lock:
            taken = [one for one in self._idle if is_due(one, now - one.idle_since)]
            self._idle = [one for one in self._idle if one not in taken]
        return taken

    @property
    def has_early_transactions(self) -> bool:
        return any(connection.begun_at is not None for connection in list(self._all))

    def tidy(self) -> None:
        """End the transactions that were begun for a message which did not come, and close unused connections."""
        for connection in self._take_idle(lambda one, idle: bool(one.begun_at) and idle > _EARLY_BEGIN_LASTS):
            if not connection.rollback():
                connection.close()
            self.give_back(connection)
        newest = self._idle[-1:]
        self._close(self._take_idle(lambda one, idle: idle > _IDLE_SECONDS and one not in newest))

    def close(self) -> None:
        """Close the idle connections."""
        self._close(self._take_idle(lambda *_: True))

    def _close(self, connections: list[HandlerConnection]) -> None:
        for connection in connections:
            connection.close()
            self.forget(connection)
