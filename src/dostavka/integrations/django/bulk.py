"""Bulk operations and cascades, which call no `save` or `delete`. Each writes the messages or is refused."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from django.db import connections
from django.db.models import Model, QuerySet, signals

from dostavka.errors import TransactionError
from dostavka.integrations.django import compat, hook
from dostavka.publishing.skipped_code import calls_record

_skipping = ContextVar("dostavka_skipping_events", default=False)
_OR_SKIP = "or run it within `with dostavka.django.models.skipping_events():` to do without them"

# For each running QuerySet.delete, known by its atomic block: the loaded instances with messages, by primary key.
_loaded: WeakKeyDictionary[object, dict[object, list[Any]]] = WeakKeyDictionary()


@contextlib.contextmanager
def skipping_events() -> Iterator[None]:
    """Allow the bulk operations and cascades that are otherwise refused because they would lose messages.

        with transaction.atomic(), skipping_events():
            Invoice.objects.bulk_create(invoices)
            service.publish_many("default", events)

    `save`, `delete` and signal receivers that do run still write what they record.
    """
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def check_write(instance: Any, operation: str) -> None:
    """Refuse `bulk_create` or `bulk_update`, before its first statement, if it would lose a message.

    Writing them instead would be a guess: with `ignore_conflicts`, nobody knows which rows were written.
    """
    if _skipping.get():
        return
    model = type(instance)
    receivers = [
        *compat.receivers_of(signals.pre_save, model),
        *compat.receivers_of(signals.post_save, model),
    ]
    if hook.has_unwritten(instance):
        lost = f"the messages that this {model.__name__} has recorded"
    elif _an_override_records(model, "save", model.__mro__):
        lost = f"the messages that {model.__name__}.save records"
    elif any(calls_record(receiver, model) for receiver in receivers):
        lost = f"the messages that a receiver of {model.__name__}'s save signals records"
    else:
        return
    raise TransactionError(f"{operation} would drop {lost}; call save() on each instance, {_OR_SKIP}")


def follow_deletes(model: type[Model]) -> None:
    """Django sends these signals for every row that it deletes, whatever the manager, and in cascades too."""
    signals.pre_delete.connect(_check_delete, model)
    signals.post_delete.connect(_write_after_delete, model)


def _check_delete(sender: Any, instance: Any, origin: object = None, **_: Any) -> None:
    if _skipping.get():
        return
    # An override has not been skipped if it is what asked for this row's deletion.
    callers = [one for one in (origin, *hook.deleting.get()) if _is_same_row(one, instance)]
    skipped = [base for base in sender.__mro__ if not any(isinstance(one, base) for one in callers)]
    if _an_override_records(sender, "delete", skipped):
        raise TransactionError(
            f"a bulk or cascading delete would drop the messages that {sender.__name__}.delete records; record"
            f" them in a pre_delete receiver, call delete() on each instance, {_OR_SKIP}"
        )


def _write_after_delete(sender: Any, instance: Any, using: str, origin: object = None, **_: Any) -> None:
    # QuerySet.delete loads the rows again, and so does not see what the caller's own instances have recorded.
    if isinstance(origin, QuerySet) and origin.model is sender:
        block = connections[using].atomic_blocks[-1]
        if block not in _loaded:
            _loaded[block] = {}
            for one in filter(hook.has_unwritten, compat.loaded_instances(origin)):
                _loaded[block].setdefault(one.pk, []).append(one)
        for callers_own in _loaded[block].get(instance.pk, ()):
            hook.write(callers_own, using)
    hook.write_after_delete(instance, using)


def _is_same_row(other: object, instance: Any) -> bool:
    return isinstance(other, compat.table_owner(type(instance))) and bool(other.pk == instance.pk)


def _an_override_records(model: type, method: str, classes: Iterable[type]) -> bool:
    return any(calls_record(vars(one).get(method), model) for one in classes)
