"""What Django does not tell: whether a transaction is the application's own, and what became of it."""

import contextlib
from collections.abc import Callable
from typing import Any

from django.db import transaction

from dostavka.integrations.django import compat


def in_atomic(connection: Any) -> bool:
    """A TestCase's wrapping transaction does not count, since production will not have it."""
    return bool(connection.atomic_blocks) and not compat.is_from_test_case(connection.atomic_blocks[-1])


def in_test_case(connection: Any) -> bool:
    return bool(connection.atomic_blocks) and compat.is_from_test_case(connection.atomic_blocks[0])


def forbid_commit(connection: Any, error: Exception) -> None:
    """As after a failed save: if the caller hides the error, its change cannot commit without its message.

    Entering Django's context manager around every write would cost more than the rest of our checks.
    """
    with contextlib.suppress(Exception), transaction.mark_for_rollback_on_error(connection.alias):
        raise error


class Ledger:
    """What must happen when one connection's transaction commits, or rolls back in whole or in part."""

    def __init__(self) -> None:
        self.undoers: list[Callable[[], None]] = []
        """Each is called if what the transaction had done when it was added is rolled back."""
        self.wakers: dict[str, Callable[[], None]] = {}
        """By service. Each is called after the next commit."""
        self._marks: dict[str, int] = {}

    def mark(self, savepoint: str) -> None:
        self._marks[savepoint] = len(self.undoers)

    def undo(self, savepoint: str | None = None) -> None:
        # A savepoint that has no mark is older than the ledger.
        start = 0 if savepoint is None else self._marks.get(savepoint, 0)
        while len(self.undoers) > start:
            self.undoers.pop()()
        if savepoint is None:
            self._marks.clear()

    def commit(self) -> None:
        self.undoers.clear()
        self._marks.clear()
        while self.wakers:
            self.wakers.popitem()[1]()


def ledger_of(connection: Any) -> Ledger:
    if "dostavka_ledger" not in vars(connection):
        connection.dostavka_ledger = Ledger()
        compat.report_transactions(connection, connection.dostavka_ledger)
    ledger: Ledger = connection.dostavka_ledger
    return ledger
