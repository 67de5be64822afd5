"""Refuses `bulk_save_objects` for entities whose messages it would drop.

That call fires no event, and never shows the entities to the session. All that it does with one is read its
values through `InstanceState.dict`, so an entity that has messages to lose gets a state that notices.
"""

from typing import Any

from sqlalchemy.orm import InstanceState

from dostavka.errors import TransactionError
from dostavka.integrations.sqlalchemy import compat, recorded
from dostavka.publishing.skipped_code import calls_record

_BULK_MODULE = "sqlalchemy.orm.bulk_persistence"


class WatchedState(InstanceState[Any]):
    """Pickled entities name this class, so it must stay importable from here."""

    __slots__ = ()

    @property
    def dict(self) -> Any:
        # An entity in a session is safe: the commit writes its messages.
        if self.session_id is None and compat.module_of_caller() == _BULK_MODULE:
            _refuse_if_messages_are_lost(self)
        return super().dict


def watch(state: recorded.State) -> None:
    state.__class__ = WatchedState


def records_on_insert(state: recorded.State) -> bool:
    """Whether a listener records when a flush inserts an entity of this class."""
    events = state.mapper.dispatch
    if not (events.before_insert or events.after_insert):
        return False
    listeners = [*events.before_insert, *events.after_insert]
    return any(calls_record(listener, state.class_) for listener in listeners)


def _refuse_if_messages_are_lost(state: recorded.State) -> None:
    name = state.class_.__name__
    if recorded.unwritten(state):
        lost = f"the messages that this {name} has recorded"
    elif state.transient and records_on_insert(state):
        lost = f"the messages that {name}'s insert listener records"
    else:
        return
    raise TransactionError(
        f"bulk_save_objects would drop {lost}; use session.add_all, which also inserts in batches"
    )
