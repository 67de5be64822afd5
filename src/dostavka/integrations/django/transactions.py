"""What Django does not tell: whether a transaction is the application's own, and what became of it."""

from collections.abc import Callable
from typing import Any

_FAILED = 3  # libpq's status of a transaction whose COMMIT will roll back without an error


def in_atomic(connection: Any) -> bool:
    """A TestCase's wrapping transaction does not count, since production will not have it."""
    return bool(connection.atomic_blocks) and not connection.atomic_blocks[-1]._from_testcase


def in_test_case(connection: Any) -> bool:
    return bool(connection.atomic_blocks) and connection.atomic_blocks[0]._from_testcase


class Ledger:
    """Follows one connection's commits, rollbacks and savepoints.

    `on_commit` cannot serve: it is silent about rollbacks, and one callback's error cancels the rest.
    """

    def __init__(self, connection: Any) -> None:
        self.undoers: list[Callable[[], None]] = []
        self.wakers: dict[str, Callable[[], None]] = {}
        self._marks: dict[str, int] = {}
        commit = connection._commit

        def commit_and_tell() -> None:
            failed = getattr(getattr(connection.connection, "info", None), "transaction_status", 0) == _FAILED
            commit()
            self.undo() if failed else self.commit()

        connection._commit = commit_and_tell
        _precede(connection, "_rollback", self.undo)
        _precede(connection, "_close", self.undo)
        _precede(connection, "_savepoint", self.mark)
        _precede(connection, "_savepoint_rollback", self.undo)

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
        connection.dostavka_ledger = Ledger(connection)
    ledger: Ledger = connection.dostavka_ledger
    return ledger


def _precede(connection: Any, name: str, note: Callable[..., None]) -> None:
    method = getattr(connection, name)

    def noted(*arguments: Any) -> Any:
        note(*arguments)
        return method(*arguments)

    setattr(connection, name, noted)
