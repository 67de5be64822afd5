"""Runs an attempt inside the application's middleware."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from dostavka.declarations.hooks import Middleware
from dostavka.handling.context import HandlerContext
from dostavka.handling.transaction import HandlerTransaction

F = TypeVar("F", bound=Callable[..., object])


def hears_outcome_later(middleware: F) -> F:
    """Marks a middleware of the library's own that may exit before the commit's outcome is known.

    It learns the outcome through `HandlerTransaction.report_outcome`.
    """
    vars(middleware)["hears_outcome_later"] = True
    return middleware


def needs_outcome(middleware: Sequence[Middleware]) -> bool:
    """An application's middleware must see a commit's error, and exit before its thread runs another message."""
    return not all(hasattr(one, "hears_outcome_later") for one in middleware)


def run_within(
    middleware: Sequence[Middleware],
    context: HandlerContext,
    transaction: HandlerTransaction,
    work: Callable[[], None],
) -> None:
    """Call `work`, which commits, with the first middleware outermost.

    The transaction has ended before any of them exits, so that one may write elsewhere without meeting its locks.
    """

    def run_from(index: int) -> None:
        error = None
        with transaction.as_plain_manager(middleware[index](context)):
            try:
                if index + 1 < len(middleware):
                    run_from(index + 1)
                else:
                    work()
                    transaction.raise_hook_errors()
            except BaseException as raised:
                error = raised
                raise
            finally:
                transaction.end()
        if error is not None:
            raise error  # the middleware has swallowed it, but that does not bring the work back

    run_from(0)
