"""The database port: how a connection opens, a transaction runs and a handler is called.

The engine is ordinary blocking code. An adapter decides where that code runs: on the calling thread,
or in a greenlet on an event loop.
"""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from dostavka.store.dialects.base import Dialect
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")

# Each handler runs behind this savepoint, so that its failure undoes no neighbour's work.
FENCE = "SAVEPOINT dostavka_fence"
PASS_FENCE = "RELEASE SAVEPOINT dostavka_fence"
BACK_TO_FENCE = "ROLLBACK TO SAVEPOINT dostavka_fence"


class Unit(Protocol):
    """The open transaction of a group of handlers."""

    sql: Sql
    wrote: bool
    """Whether `write` has been called, so that the relay is worth waking."""

    @property
    def session(self) -> Any:
        """What a handler gets as `ctx.session`."""

    def call(self, handler: Callable[..., Any], *arguments: Any) -> None:
        """Run a handler and write out what it left pending. Raises if any of its work was undone."""

    def write(self, work: Callable[[Sql], object]) -> None:
        """Write messages for the running handler, after flushing its session, in the order of the calls."""

    def reset(self) -> None:
        """Forget everything of a handler that failed."""


class Link(Protocol):
    """One connection, opened on demand and again after a loss. For one thread at a time, except `abort`."""

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the library's own statements. Raises `DatabaseError`, `ConnectionLost` or `SchemaError`."""

    def handle(self, work: Callable[[Unit], T]) -> T:
        """Run `work` in a transaction that starts with `FENCE`, and commit. On an error, roll back and raise it.

        `ConnectionLost` is raised in its place if the connection is gone.
        """

    def listen(self, heard: Callable[[str], None], seconds: float) -> bool:
        """Pass on wake-ups from other processes for a while. False at once if there is no way to hear them."""

    def abort(self) -> bool:
        """From another thread, see that the running `handle` never commits. True if its handler ends too."""

    def close(self) -> None: ...


class Database(Protocol):
    """Thread-safe. Creating one does no I/O, and `str` of one shows no password."""

    @property
    def dialect(self) -> Dialect: ...

    def link(self, tag: str = "") -> Link:
        """With a tag, a connection kept outside the application's pool, whose transactions carry the tag.

        Without one, each call on the link borrows from the pool.
        """

    def write(
        self, session: Any, work: Callable[[Sql], T], service: str, committed: Callable[[], None] | None
    ) -> Any:
        """Run `work` in the caller's open transaction, after flushing it; call `committed` if it commits.

        Returns what `work` does, or an awaitable of it for an async session.
        Raises `TransactionError` unless that is a real transaction on the database of `service`.
        """

    def check_handler(self, handler: Callable[..., Any]) -> None:
        """Raise `ConfigurationError` if this adapter cannot call such a function."""
