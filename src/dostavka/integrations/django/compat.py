"""Every private name of Django that we use. None has a public substitute.

`tests/test_guest.py` checks that they exist, and `pyproject.toml` bounds Django's version.
"""

from collections.abc import Callable
from typing import Any, Protocol

_FAILED = 3  # libpq's status of a transaction whose COMMIT will roll back without an error


def is_from_test_case(block: Any) -> bool:
    """Whether an atomic block is the one that a TestCase wraps its tests in."""
    return bool(block._from_testcase)


def state_of(instance: Any) -> Any:
    """A model instance's bookkeeping. It is copied and pickled with the instance, and is none of its fields."""
    return instance._state


def table_owner(model: Any) -> Any:
    """The model whose table has a row for every instance: the topmost parent, and never a proxy."""
    concrete = model._meta.concrete_model
    return [concrete, *concrete._meta.get_parent_list()][-1]


def loaded_instances(queryset: Any) -> list[Any]:
    """What a query set has loaded so far. Iterating over it would load the rest."""
    return queryset._result_cache or []


def receivers_of(signal: Any, sender: type) -> list[Any]:
    blocking, asynchronous = signal._live_receivers(sender)
    return [*blocking, *asynchronous]


class TransactionListener(Protocol):
    def mark(self, savepoint: str) -> None: ...
    def undo(self, savepoint: str | None = None) -> None: ...
    def commit(self) -> None: ...


def report_transactions(connection: Any, listener: TransactionListener) -> None:
    """Tell a listener of one connection's savepoints, rollbacks and commits. Other connections are untouched.

    `on_commit` cannot serve. It is silent about rollbacks, does not follow `savepoint_rollback`, is refused
    outside `atomic`, and is cancelled by an earlier callback's error.
    """
    commit = connection._commit

    def commit_and_report() -> None:
        info = getattr(connection.connection, "info", None)
        will_roll_back = getattr(info, "transaction_status", None) == _FAILED
        commit()
        if will_roll_back:
            listener.undo()
        else:
            listener.commit()

    connection._commit = commit_and_report
    connection._rollback = _preceded(connection._rollback, listener.undo)
    connection._close = _preceded(connection._close, listener.undo)
    connection._savepoint = _preceded(connection._savepoint, listener.mark)
    connection._savepoint_rollback = _preceded(connection._savepoint_rollback, listener.undo)


def _preceded(method: Callable[..., Any], report: Callable[..., None]) -> Callable[..., Any]:
    def report_and_call(*arguments: Any) -> Any:
        report(*arguments)
        return method(*arguments)

    return report_and_call


def call_after_row_is_saved(model: Any, saved: Callable[[Any, str], None]) -> None:
    """Have a model of ours call `saved(instance, alias)` between its statement and the `post_save` signal."""

    def _save_table(self: Any, *arguments: Any, **options: Any) -> Any:
        updated = super(model, self)._save_table(*arguments, **options)
        saved(self, options.get("using") or arguments[4])
        return updated

    model._save_table = _save_table


def call_before_bulk_write(model: Any, check: Callable[[Any, str], None]) -> None:
    """Have a model of ours call `check(instance, "bulk_create" or "bulk_update")`, whatever the manager."""

    def _prepare_related_fields_for_save(self: Any, operation_name: str, *rest: Any, **options: Any) -> None:
        if operation_name != "save":
            check(self, operation_name)
        super(model, self)._prepare_related_fields_for_save(operation_name, *rest, **options)

    model._prepare_related_fields_for_save = _prepare_related_fields_for_save
