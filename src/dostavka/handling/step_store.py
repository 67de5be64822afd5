"""Reads and commits steps' results, on threads and connections of their own.

A handler that holds one of the pool's connections must not wait for a second: once all handlers did, none
would go on. These connections are held for one statement at a time, and never wait for a handler.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

from dostavka.errors import ConnectionLost, DatabaseError
from dostavka.store import steps
from dostavka.store.database import LibraryConnection
from dostavka.store.dialects.base import Dialect
from dostavka.store.records import StepAddress, StepResult
from dostavka.store.sql import Sql

T = TypeVar("T")

CONNECTIONS = 4
"""Several, so that their commits can share a wait for the disk."""
_IDLE_SECONDS = 30.0
_TEND_EVERY = 1.0

_Request = tuple[Callable[[LibraryConnection], Any], Future[Any]]


class StepStore(Protocol):
    """Thread-safe. No method blocks, so threads and event loops can both wait for the answers."""

    def find(self, subscription: str, step: StepAddress) -> Future[str | None]:
        """The step's result, if it has one. `Superseded` if its message has been dealt with elsewhere."""

    def record(self, result: StepResult) -> Future[str]:
        """Commit a result. The answer is the one that counts: another process may have stored its own first."""

    def tend(self) -> None:
        """Called often, to catch up on what could not be written to the table at once."""

    def close(self) -> None:
        """Catch up, and disconnect."""


class DurableSteps:
    """The `StepStore` of a running service. Until a handler has a step, it has no thread and no connection."""

    def __init__(self, dialect: Dialect, new_connection: Callable[[], LibraryConnection]) -> None:
        self._uses_side_file = dialect.single_writer
        self._new_connection = new_connection
        self._most_threads = 2 if dialect.single_writer else CONNECTIONS
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._unanswered = 0
        self._unsaved: dict[StepAddress, StepResult] = {}
        """Results that the database did not take. They are kept, so that an outage repeats no call."""
        self._has_set_aside = False
        self._tending: Future[None] | None = None
        self._tend_at = 0.0

    def find(self, subscription: str, step: StepAddress) -> Future[str | None]:
        return self._submit(partial(self._find, subscription, step))

    def record(self, result: StepResult) -> Future[str]:
        return self._submit(partial(self._record, result))

    def tend(self) -> None:
        if not self._unsaved and not self._has_set_aside:
            return
        if time.monotonic() >= self._tend_at and (self._tending is None or self._tending.done()):
            self._tend_at = time.monotonic() + _TEND_EVERY
            self._tending = self._submit(self._catch_up)  # after an error, it is simply tried again

    def close(self) -> None:
        if self._unsaved or self._has_set_aside:
            self._submit(self._catch_up)
        with self._lock:
            threads = list(self._threads)
        for _ in threads:
            self._requests.put(None)
        deadline = time.monotonic() + 1
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    # What the threads do.

    def _find(self, subscription: str, step: StepAddress, connection: LibraryConnection) -> str | None:
        if (unsaved := self._unsaved.get(step)) is not None:
            self._record(unsaved, connection)
        try:
            return connection.run(steps.find, subscription, step)
        except ConnectionLost:  # perhaps long ago, while it sat idle
            return connection.run(steps.find, subscription, step)

    def _record(self, result: StepResult, connection: LibraryConnection) -> str:
        try:
            text = (
                connection.run(self._set_aside, result)
                if self._uses_side_file
                else _insert(connection, result)
            )
        except DatabaseError:
            self._unsaved[result.step] = result
            raise
        self._unsaved.pop(result.step, None)
        return text

    def _set_aside(self, sql: Sql, result: StepResult) -> str:
        text = steps.set_aside(sql, result)
        self._has_set_aside = True
        return text

    def _catch_up(self, connection: LibraryConnection) -> None:
        for result in list(self._unsaved.values()):
            self._record(result, connection)
        if self._has_set_aside:
            self._has_set_aside = False
            try:
                connection.run(steps.collect)
            except DatabaseError:  # a slow handler has the write lock
                self._has_set_aside = True

    # The threads. They are daemons, unlike an executor's, so that a silent database cannot keep a process alive.

    def _submit(self, work: Callable[[LibraryConnection], T]) -> Future[T]:
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()  # a result is stored even if its handler is cancelled meanwhile
        with self._lock:
            self._unanswered += 1
            self._requests.put((work, answer))
            self._add_thread_if_useful()
        return answer

    def _add_thread_if_useful(self) -> None:
        if len(self._threads) < min(self._unanswered, self._most_threads):
            thread = threading.Thread(target=self._serve, name="dostavka steps", daemon=True)
            thread.start()
            self._threads.add(thread)

    def _serve(self) -> None:
        connection = self._new_connection()
        with contextlib.closing(connection), contextlib.suppress(queue.Empty):
            while (request := self._requests.get(timeout=_IDLE_SECONDS)) is not None:
                self._answer(connection, *request)
        with self._lock:
            self._threads.remove(threading.current_thread())
            self._add_thread_if_useful()  # for a request that came while this one was closing

    def _answer(
        self, connection: LibraryConnection, work: Callable[[LibraryConnection], T], answer: Future[T]
    ) -> None:
        try:
            tell = partial(answer.set_result, work(connection))
        except Exception as error:
            tell = partial(answer.set_exception, error)
        with self._lock:
            self._unanswered -= 1
        tell()


def _insert(connection: LibraryConnection, result: StepResult) -> str:
    try:
        connection.run(steps.add, result)
    except DatabaseError:
        # The connection was lost, before or after the commit, or another process has stored a result first.
        return connection.run(steps.add_if_new, result)
    return result.text
