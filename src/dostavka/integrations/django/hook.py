"""The save hook: messages that a model instance records are written by the save or delete that follows.

A rollback leaves an instance's changed fields in memory, ready to be saved again, so it leaves its messages too.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from django.db import connections, router, transaction

from dostavka.contracts import Message
from dostavka.declarations.declaration import Declaration
from dostavka.integrations.django.compat import state_of
from dostavka.integrations.django.database import DjangoDatabase
from dostavka.integrations.django.transactions import in_atomic, ledger_of
from dostavka.publishing.recording import Recorded, drafted, named_service, service_for


class _Held(Recorded):
    undone = False
    """Whether the transaction in which it was recorded or written has rolled back."""

    def follow(self, connection: Any) -> None:
        self.undone = False
        ledger_of(connection).undoers.append(functools.partial(_undo, weakref.ref(self)))

    def repeats(self, message: Message) -> bool:
        return self.undone and self._message == message


def _undo(reference: Callable[[], _Held | None]) -> None:
    if (held := reference()) is not None:
        held.written, held.undone = False, True


def _held(instance: Any) -> tuple[_Held, ...]:
    # Not in the instance's own attributes, which people copy and serialise as its fields.
    return getattr(state_of(instance), "dostavka", ())


def record(instance: Any, message: Message) -> str:
    connection = connections[router.db_for_write(type(instance), instance=instance)]
    # A retry that runs the same code on the same instance records the same message again.
    held = next((one for one in _held(instance) if one.repeats(message)), None)
    if held is None:
        held = _Held(message, named_service(type(instance)))
        kept = [one for one in _held(instance) if not one.written or _is_open(instance)]
        state_of(instance).dostavka = (*kept, held)
    held.undone = False
    if connection.in_atomic_block:
        held.follow(connection)
    return held.id


def _is_open(instance: Any) -> bool:
    """Whether a rollback could still give the instance's written messages back."""
    connection = connections[state_of(instance).db or "default"]
    return connection.in_atomic_block or not connection.autocommit


def forget_undone(instance: Any) -> None:
    state_of(instance).dostavka = tuple(one for one in _held(instance) if not one.undone)


def write(instance: Any, alias: str) -> None:
    """Call after the row is written: its lock makes the messages' numbers follow commit order."""
    if due := [one for one in _held(instance) if not one.written]:
        with transaction.mark_for_rollback_on_error(alias):
            service = _service_of(type(instance), alias)
            for one in due:
                one.follow(connections[alias])
            service.database.write(alias, drafted(service, due).write, service.full_name, service.wake_relay)
        for one in due:
            one.written = True


def _service_of(model: type, alias: str) -> Declaration:
    return service_for(
        model,
        lambda service: isinstance(service.database, DjangoDatabase) and service.database.alias == alias,
        f"the alias {alias!r}",
    )


def writing(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Make `save` or `delete` one transaction with all that is recorded before it returns."""

    @functools.wraps(method)
    def and_write(instance: Any, *arguments: Any, **options: Any) -> Any:
        given = arguments[0] if arguments and name == "delete" else options.get("using")
        named = given if isinstance(given, str) and given in connections else None
        alias = named or router.db_for_write(type(instance), instance=instance)
        try:
            with contextlib.nullcontext() if in_atomic(connections[alias]) else transaction.atomic(alias):
                result = method(instance, *arguments, **options)
                write(instance, (name != "delete" and state_of(instance).db) or alias)
        except BaseException:
            for one in _held(instance):
                one.undone = not one.written
            raise
        return result

    vars(and_write)["writes_messages"] = and_write
    return and_write
