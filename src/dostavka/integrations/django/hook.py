"""The save hook: messages that a model instance records are written by the save or delete that follows.

A rollback leaves an instance's changed fields in memory, ready to be saved again, so it leaves its messages too.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from django.db import connections, router, transaction

from dostavka.contracts import Message
from dostavka.declarations.declaration import Declaration
from dostavka.integrations.django.compat import state_of
from dostavka.integrations.django.database import DjangoDatabase
from dostavka.integrations.django.transactions import forbid_commit, in_atomic, ledger_of
from dostavka.publishing.drafts import current_headers, with_propagated
from dostavka.publishing.recording import Recorded, drafted, named_service, service_for

deleting: ContextVar[tuple[Any, ...]] = ContextVar("dostavka_deleting", default=())
"""The instances whose own `delete` method is running."""


class _Held(Recorded):
    undone = False
    """Whether the transaction in which it was recorded or written has rolled back."""

    def follow(self, connection: Any) -> None:
        self.undone = False
        ledger_of(connection).undoers.append(functools.partial(_undo, weakref.ref(self)))

    def repeats(self, message: Message, headers: Mapping[str, str] | None) -> bool:
        is_same = self.undone and self._message == message
        return is_same and self._headers == with_propagated(current_headers.get(), headers)


def _undo(reference: Callable[[], _Held | None]) -> None:
    if (held := reference()) is not None:
        held.written, held.undone = False, True


def _held(instance: Any) -> tuple[_Held, ...]:
    # Not in the instance's own attributes, which people copy and serialise as its fields.
    return getattr(state_of(instance), "dostavka", ())


def record(instance: Any, message: Message, headers: Mapping[str, str] | None) -> str:
    connection = connections[router.db_for_write(type(instance), instance=instance)]
    # A retry that runs the same code on the same instance records the same message again.
    held = next((one for one in _held(instance) if one.repeats(message, headers)), None)
    if held is None:
        held = _Held(message, named_service(type(instance)), headers, connection)
        kept = [one for one in _held(instance) if not one.written or _is_open(instance)]
        state_of(instance).dostavka = (*kept, held)
    held.undone = False
    if connection.in_atomic_block:
        held.follow(connection)
    # A post_delete receiver is recording, after ours has run. No save or delete of this instance will follow.
    block = getattr(state_of(instance), "dostavka_deleted_in", None)
    if block is not None and block in connections[block.using].atomic_blocks:
        write(instance, block.using)
    return held.id


def _is_open(instance: Any) -> bool:
    """Whether a rollback could still give the instance's written messages back."""
    connection = connections[state_of(instance).db or "default"]
    return connection.in_atomic_block or not connection.autocommit


def forget_undone(instance: Any) -> None:
    state_of(instance).dostavka = tuple(one for one in _held(instance) if not one.undone)


def has_unwritten(instance: Any) -> bool:
    return any(not one.written for one in _held(instance))


def write_after_delete(instance: Any, alias: str) -> None:
    """Call within the atomic block that Django deletes in. Until that ends, `record` writes at once."""
    state_of(instance).dostavka_deleted_in = connections[alias].atomic_blocks[-1]
    write(instance, alias)


def write(instance: Any, alias: str) -> None:
    """Call after the row is written: its lock makes the messages' numbers follow commit order."""
    due = [one for one in _held(instance) if not one.written]
    if not due:
        return
    connection = connections[alias]
    try:
        service = _service_of(type(instance), alias)
        for one in due:
            one.follow(connection)
        service.database.write(alias, drafted(service, due).write, service.full_name, service.wake_relay)
    except Exception as error:
        forbid_commit(connection, error)
        raise
    for one in due:
        one.written = True


def _service_of(model: type, alias: str) -> Declaration:
    return service_for(
        model,
        lambda service: isinstance(service.database, DjangoDatabase) and service.database.alias == alias,
        lambda: f"the alias {alias!r}",
    )


def writing(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Make `save` or `delete` one transaction with all that is recorded before it returns."""

    @functools.wraps(method)
    def and_write(instance: Any, *arguments: Any, **options: Any) -> Any:
        given = arguments[0] if arguments and name == "delete" else options.get("using")
        named = given if isinstance(given, str) and given in connections else None
        alias = named or router.db_for_write(type(instance), instance=instance)
        token = deleting.set((*deleting.get(), instance)) if name == "delete" else None
        try:
            with contextlib.nullcontext() if in_atomic(connections[alias]) else transaction.atomic(alias):
                result = method(instance, *arguments, **options)
                write(instance, (name != "delete" and state_of(instance).db) or alias)
        except BaseException:
            for one in _held(instance):
                one.undone = not one.written
            raise
        finally:
            if token is not None:
                deleting.reset(token)
        return result

    vars(and_write)["writes_messages"] = and_write
    return and_write
