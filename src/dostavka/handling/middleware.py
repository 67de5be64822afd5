"""Runs an attempt inside the application's middleware."""

from collections.abc import Callable, Sequence

from dostavka.declarations.hooks import Middleware
from dostavka.handling.context import HandlerContext
from dostavka.handling.transaction import HandlerTransaction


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
