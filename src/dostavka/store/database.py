"""The database port: how a connection opens, and how the engine's code is run.

The engine is ordinary blocking code. An integration decides where that code runs: on the calling
thread, or in a greenlet on an event loop.
"""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from dostavka.store.dialects.base import Dialect
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")


class LibraryConnection(Protocol):
    """A connection for the library's own statements, opened on demand and again after a loss.

    One thread at a time may use it.
    """

    def run(self, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work` with the connection. Raises `DatabaseError`, `ConnectionLost` or `SchemaError`."""

    def listen(self, heard: Callable[[str], None], seconds: float) -> bool:
        """Pass on wake-ups from other processes for a while. False at once if there is no way to hear them."""

    def close(self) -> None: ...


class Database(Protocol):
    """Thread-safe. Creating one does no I/O, and `str` of one shows no password.

    It is also a `handling.engine.Stack`, which says how its handlers run.
    """

    @property
    def dialect(self) -> Dialect: ...

    def connection(self, tag: str = "") -> LibraryConnection:
        """With a tag, a connection kept outside the application's pool, which others can find by the tag.

        Without one, each call borrows from the pool.
        """

    def write(
        self, session: Any, work: Callable[[Sql], T], service: str, committed: Callable[[], None] | None
    ) -> Any:
        """Run `work` in the caller's open transaction, after flushing it; call `committed` if it commits.

        Returns what `work` does, or an awaitable of it for an async session.
        Raises `TransactionError` unless that is a real transaction on the database of `service`.
        """

    def check_handler(self, handler: Callable[..., Any]) -> None:
        """Raise `ConfigurationError` if this integration cannot call such a function."""
