"""One attempt's transaction. It takes a connection when that is first needed, and no handler can end it."""

import contextlib
import inspect
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dostavka import tracebacks
from dostavka.declarations.subscription import Handler
from dostavka.errors import ConfigurationError, ConnectionLost, TransactionError, origin, summary
from dostavka.handling.connections import ConnectionPool, HandlerConnection
from dostavka.handling.follow_ups import FollowUpIds
from dostavka.handling.step_store import StepStore
from dostavka.handling.steps import AttemptSteps
from dostavka.publishing.drafts import Draft
from dostavka.store.drivers.base import MUST_NOT_END, Driver
from dostavka.store.sql import Collector, Sql

T = TypeVar("T")

log = logging.getLogger("dostavka")

Commit = Callable[[bool], None]
"""Writes the receipt and commits. It is told whether anything will act on the commit."""

ENDED = "this handler's transaction has ended; use its context and session only while it runs"
ROLLED_BACK = (
    "the handler rolled its work back, or hid a database error, and went on; let the error propagate,"
    " or put what may fail in a savepoint: `with ctx.session.begin_nested():` or `with transaction.atomic():`"
)


class HandlerTransaction:
    """An integration's subclass adds the session. Only `abort` may be called from another thread."""

    step_store: StepStore
    """Set by the worker."""
    steps: AttemptSteps | None = None
    """None until the handler has a step."""
    postponed: tuple[Draft, ...] = ()
    """Messages that travel with the commit, unless the connection is used before then."""
    has_lent_driver = False
    """Whether the handler can run statements that the library does not see."""
    report_outcome: Callable[[BaseException | None], None] | None = None
    """Set by a middleware that has exited before the commit's outcome was known. It gets the error, if any."""

    def __init__(self, pool: ConnectionPool, not_before: float) -> None:
        self.connection: HandlerConnection | None = None
        self.has_sent_commit = False
        self.is_committed = False
        self.has_ended = False
        """Whether `end` has been called, so that only middleware is still running."""
        self.hook_errors: list[BaseException] = []
        self.awaits_answer = False
        """Whether `read_answer` has yet to be called. Until then it keeps its connection."""
        self.wake_relays: dict[str, Callable[[], None]] = {}
        """For each service that it has written messages of."""
        self.has_written_messages = False
        self.follow_up_ids = FollowUpIds()
        self.refusal: str | None = None
        """Why nothing more may happen in it."""
        self.has_new_connection = False
        self.is_connecting = False
        self.could_not_connect = False
        self.lost_connection = False
        self.outlasted_idle_limit = False
        self.has_own_idle_limit = False
        """Whether the handler has set one. asyncpg does not tell why the server ended a connection."""
        self.first_used_at: float | None = None
        self.waiting_since: float | None = None
        self.waited = 0.0
        """The seconds spent waiting for a connection, which no time limit counts."""
        self._pool = pool
        self._not_before = not_before
        self._hooks: list[Callable[[], object]] = []
        self._read_answer: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._abandoned: HandlerConnection | None = None

    # What handlers reach through their context.

    @property
    def session(self) -> Any:
        raise NotImplementedError

    @property
    def sync_session(self) -> Any:
        """A blocking SQLAlchemy session in this transaction, whatever `session` is."""
        raise NotImplementedError

    @property
    def sql(self) -> Sql:
        """Begins the transaction, if nothing has yet."""
        if self.connection is None and not self.has_sent_commit:
            self.require_usable()
            self._connect(self._begin)
        self.require_open()
        assert self.connection is not None
        return self.connection.sql

    def includes(self, session: object) -> bool:
        """Whether what the application writes through this session or connection is part of the transaction."""
        return False

    def require_usable(self) -> None:
        if self.refusal is not None:
            raise TransactionError(self.refusal)

    def require_running(self) -> None:
        if self.has_ended:
            raise TransactionError(ENDED)
        self.require_usable()

    def require_open(self) -> Driver | None:
        """Before each statement. After a rollback through the driver, it would be in another transaction."""
        connection = self.connection
        if self.refusal is not None or connection is None or self.has_sent_commit:
            raise TransactionError(self.refusal or ENDED)
        if connection.driver.in_transaction is False:
            raise TransactionError(MUST_NOT_END)
        return connection.driver

    def write(self, work: Callable[[Sql], object]) -> None:
        """Write messages, after the changes that the session holds, in the order of the calls."""
        self.write_now(self.sql, work)

    def write_messages(self, messages: Draft) -> None:
        """As `write`. An integration that sees every statement may postpone them, and save two round trips."""
        self.write(messages.write)

    def write_postponed(self) -> None:
        """Call before each of the handler's statements, which may begin or undo a savepoint."""
        postponed, self.postponed = self.postponed, ()
        try:
            self.write_now(self.sql, lambda sql: [messages.write(sql) for messages in postponed])
        except BaseException:
            # The handler may take the error for its own statement's, and go on without its messages.
            self.refusal = self.refusal or ROLLED_BACK
            raise

    def lend_driver(self) -> None:
        """Call before the handler gets the driver's own connection or cursor."""
        self.has_lent_driver = True
        if self.postponed and self.refusal is None:
            self.write_postponed()

    def write_now(self, sql: Sql, work: Callable[[Sql], T]) -> T:
        if self.postponed:
            self.write_postponed()
        own = self.sql
        if sql.dialect.schema is None:
            sql.home = own.home
        self.has_written_messages = True
        with own.dialect.own_rights(own):
            return work(sql)

    def on_commit(self, callback: Callable[[], object]) -> None:
        self.require_running()
        self._hooks.append(callback)

    def begin_steps(self, max_size: int) -> AttemptSteps:
        """The attempt's steps, for a handler that is about to run one."""
        if self.has_sent_commit:
            raise TransactionError(ENDED)
        self.require_usable()
        with self._lock:
            if self.steps is None:
                self.steps = AttemptSteps(self.step_store, self.require_usable, max_size)
        return self.steps

    @property
    def can_await(self) -> bool:
        """Whether the caller is an async handler's own code."""
        return False

    # What the worker does.

    def __enter__(self) -> None:
        pass

    def call(self, handler: Handler, *arguments: Any) -> None:
        require_finished(handler.function(*arguments))

    def as_plain_manager(self, manager: Any) -> contextlib.AbstractContextManager[object]:
        """What a middleware has returned, in a form for the worker's `with`."""
        if not hasattr(manager, "__enter__"):
            raise ConfigurationError(
                f"a middleware returned {type(manager).__name__}; it must return a context manager,"
                " and an async one needs an async engine"
            )
        return manager  # type: ignore[no-any-return]

    def in_one_task(self, work: Callable[[], None]) -> None:
        """Run async handlers and their middleware, which may rely on sharing an asyncio task."""
        work()

    def commit(self, commit: Commit) -> None:
        """Commit as the application's framework would, with `commit` in place of the driver's."""
        self.require_usable()
        commit(bool(self._hooks))

    def must_check_claim(self, subscription: str, token: str) -> bool:
        """False if an earlier commit on this connection has. The answer holds for the commit that follows."""
        connection = self.connection
        if connection is None or not connection.sql.is_direct:
            return True
        is_checked = connection.checked_claims.get(subscription) == token
        connection.checked_claims[subscription] = token  # a rollback takes it back
        return not is_checked

    def send_commit(self, last_statements: list[str], begin_next: bool, waits: bool = True) -> None:
        connection = self.connection
        if connection is None:
            raise TransactionError(ENDED)
        if self.postponed:
            last_statements = self._take_postponed(connection.sql) + last_statements
        self._read_answer = connection.commit(last_statements, begin_next, waits)
        self.has_sent_commit = True
        if self._read_answer is None:
            self.is_committed = True
            self._committed()
        else:
            self.awaits_answer = True

    def leave_commit_to_another(self) -> None:
        """In place of `send_commit`, if it has never begun and another transaction is to write its receipt."""
        self.has_sent_commit = True
        self.waiting_since = time.monotonic()  # which its time limit does not count

    def _take_postponed(self, sql: Sql) -> list[str]:
        collector = Collector(sql)
        for messages in self.postponed:
            messages.write(collector)
        self.postponed = ()
        return sql.dialect.with_own_rights(sql, collector.statements)

    def read_answer(self) -> None:
        """Learn the outcome of a commit that did not wait for it. Raises the error that it would have raised."""
        assert self._read_answer is not None
        try:
            self._read_answer()
            self.is_committed = True
        except Exception as error:
            raise self._own_error(error) from error
        finally:
            self.awaits_answer = False
            self._end()

    def _own_error(self, error: Exception) -> BaseException:
        """A driver's error as the application's framework would raise it."""
        return error

    def _committed(self) -> None:
        """Commit hooks may be slow, so they run without the connection."""
        self._release()

    def run_hooks(self) -> None:
        for hook in self._hooks:
            try:
                self._call_hook(hook)
            except (Exception, SystemExit) as error:
                self.note_hook_error(error)

    def note_hook_error(self, error: BaseException) -> None:
        log_hook_error(error)
        self.hook_errors.append(error)

    def raise_hook_errors(self) -> None:
        """For middleware to see. They have been logged, and every hook has had its turn."""
        if len(self.hook_errors) > 1:
            self.hook_errors.append(BaseExceptionGroup("commit hooks failed", self.hook_errors[:]))
        if self.hook_errors:
            raise self.hook_errors[-1]

    def _call_hook(self, hook: Callable[[], object]) -> None:
        require_finished(hook())

    def end(self) -> None:
        """Roll back now unless it has committed, since middleware is about to exit. `__exit__` still follows."""
        if not self.has_ended:
            self.has_ended = True
            self._end_for_middleware()

    def _end_for_middleware(self) -> None:
        if not self.is_committed:
            self.__exit__(None, None, None)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.refusal = ENDED
        if not self.awaits_answer:
            self._end()

    def _end(self) -> None:
        """Roll back unless committed, and give the connection back."""
        self._roll_back()
        self._release()
        if self._abandoned is not None:
            self._abandoned.close()

    def _roll_back(self) -> None:
        connection = self.connection
        if connection is not None and not self.is_committed and not self.lost_connection:
            open_for = time.monotonic() - (connection.begun_at or time.monotonic())
            if not connection.rollback(begin_next=connection.is_in_demand):
                self.lost_connection = True
                limit = 0.0 if self.has_own_idle_limit else connection.idle_limit
                self.outlasted_idle_limit = limit is not None and open_for >= limit
                connection.close()

    def abort(self) -> str | None:
        """See that it never commits. Returns the tag of its connection, for the caller to end at the server."""
        with self._lock:
            self.refusal = ENDED
            connection = self._abandoned = self.connection
            self.connection = None
        if connection is None:
            return None
        if connection.is_open:
            with contextlib.suppress(Exception):
                connection.driver.interrupt()
        self._pool.forget(connection)
        return connection.tag

    # Taking a connection, and giving it back.

    def _begin(self, connection: HandlerConnection) -> None:
        connection.begin(self._not_before)

    def _connect(self, start: Callable[[HandlerConnection], None]) -> None:
        """Take a connection and call `start` on it. One that was lost while it sat idle is replaced."""
        while True:
            connection = self._wait_for_connection()
            was_open = connection.is_open and not connection.is_outdated
            if not was_open and not self._open(connection):
                continue
            try:
                connection.check_out()
                start(connection)
                return
            except Exception:
                if not was_open or self.refusal is not None or connection.rollback():
                    self.refusal = self.refusal or ROLLED_BACK
                    raise
            connection.close()
            self._release()

    def _wait_for_connection(self) -> HandlerConnection:
        self.waiting_since = started = time.monotonic()
        self.first_used_at = self.first_used_at or started
        try:
            connection = self._pool.take()
        finally:
            self.waited += time.monotonic() - started
            self.waiting_since = None
        with self._lock:
            if self.refusal is None:
                self.connection = connection
                return connection
        self._pool.give_back(connection)
        raise TransactionError(self.refusal)

    def _open(self, connection: HandlerConnection) -> bool:
        """False if it cannot be opened, and there are other connections to wait for."""
        if connection.is_open:
            connection.close()
        self.has_new_connection = self.is_connecting = True
        try:
            connection.open()
        except ConnectionLost as error:
            connection.close()
            self.connection = None
            if self._pool.could_not_open(connection, summary(error)):
                return False
            self.could_not_connect, self.refusal = True, summary(error)
            raise
        finally:
            self.is_connecting = False
        self._pool.problem = None
        return True

    def _release(self) -> None:
        with self._lock:
            connection, self.connection = self.connection, None
        if connection is None:
            return
        try:
            if connection.is_open:
                connection.check_in()
                if connection.dialect.single_writer:
                    self._let_other_writers_in(connection)
        except Exception:
            connection.close()
        finally:
            self._pool.give_back(connection)

    def _let_other_writers_in(self, connection: HandlerConnection) -> None:
        """SQLite's write lock has no queue. So leave it free for long enough that other writers find it so."""
        if self.first_used_at is not None:
            connection.busy_seconds += time.monotonic() - self.first_used_at - self.waited
            if connection.busy_seconds > 0.05:
                rest, connection.busy_seconds = min(connection.busy_seconds / 4, 0.15), 0.0
                self._pool.runner.sleep(rest)


def run_on_pool(pool: ConnectionPool, work: Callable[..., T], *arguments: Any) -> T:
    """Run the library's own statements from a worker, in a transaction on one of the handlers' connections."""
    # Each of these statements takes its own snapshot and time, so a transaction that was begun early will do.
    transaction = HandlerTransaction(pool, not_before=0.0)
    with transaction:
        result = work(transaction.sql, *arguments)
        is_in_demand = transaction.connection is not None and transaction.connection.is_in_demand
        transaction.send_commit([], begin_next=is_in_demand)
    return result


def require_finished(result: object) -> None:
    """A decorator can hide that a function is async or a generator. Calling it has then run none of its body."""
    # The ids that `publish` returns can be awaited, but need not be.
    if result is None or isinstance(result, str | list):
        return
    is_suspended = inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)
    if is_suspended or isinstance(result, contextlib.ContextDecorator | contextlib.AsyncContextDecorator):
        if inspect.iscoroutine(result):
            result.close()
        raise TransactionError(
            f"the function returned {type(result).__name__}, whose work nothing awaits or iterates over;"
            " declare it and its decorators with async def and await the call, and do not yield"
        )


def log_hook_error(error: BaseException, what: str = "an on_commit callback") -> None:
    """The receipt has committed, so the error must not pass for the attempt's."""
    tracebacks.show(error)
    log.error("%s failed: %s; its message stays handled", what, origin(error))
