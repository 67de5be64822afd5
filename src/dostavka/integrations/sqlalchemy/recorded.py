"""Follows recorded messages through a session's flushes, savepoints, commits and rollbacks.

A message shares the fate of its entity's changes. It stays on the entity until the commit, because a rollback
gives a new entity back with its values, ready to be added again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

from sqlalchemy.orm import InstanceState, Session, SessionTransaction
from sqlalchemy.orm.attributes import instance_state

from dostavka.publishing.recording import Recorded

State = InstanceState[Any]
Writer = Callable[[Session, dict[Recorded, State]], None]
_Savepoint = ref[SessionTransaction]

# The key in `InstanceState.info`. Not an attribute of the entity, which expiry empties and pydantic guards.
_MESSAGES = "dostavka.recorded"
# An attribute of the session. Its `info` belongs to the application, which may copy or clear it.
_LEDGER = "dostavka_ledger"


def unwritten(state: State) -> list[Recorded]:
    """The entity's messages that no transaction holds."""
    return [message for message in state.info.get(_MESSAGES, ()) if not message.written]


def keep(state: State, messages: Iterable[Recorded]) -> None:
    """Put messages on an entity. One that is there already is not added again."""
    state.info.setdefault(_MESSAGES, {}).update(dict.fromkeys(messages))


def _forget(state: State | None, message: Recorded) -> None:
    if state is not None:
        state.info[_MESSAGES].pop(message, None)


@dataclass
class _Waiting:
    entity: object
    """Held here because a session lets the garbage collector take an entity that has no changes."""
    recorded_in: list[_Savepoint]


@dataclass
class _Written:
    state: ref[State]
    written_in: list[_Savepoint]
    earlier: _Waiting | None
    """Set if the message is older than the savepoint that wrote it, and so must outlive that one's rollback."""


class Ledger:
    """The recorded messages of one session's transaction."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._waiting: dict[Recorded, _Waiting] = {}
        # Weak, so that a long transaction keeps only what a rollback could give back to someone.
        self._written: WeakKeyDictionary[Recorded, _Written] = WeakKeyDictionary()
        self._committed = False

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, session: Session, state: State, messages: Iterable[Recorded]) -> None:
        waiting = _Waiting(state.obj(), _open_savepoints(session))
        for message in messages:
            known = self._waiting.get(message)
            if known is None or known.entity is not waiting.entity:
                self._waiting[message] = waiting

    def write(self, session: Session) -> None:
        """Write what waits. Call it once the entities' rows are written, so that their locks order the messages."""
        if not self._waiting:
            return
        due = {}
        for message in sorted(self._waiting, key=lambda message: message.order):
            state = instance_state(self._waiting[message].entity)
            if state.session is session and not message.written:
                due[message] = state
        savepoints = _open_savepoints(session)
        try:
            self._writer(session, due)
        finally:
            # Also after an error: the rollback must find those that were written before it.
            for message, state in due.items():
                if message.written:
                    waiting = self._waiting.pop(message)
                    earlier = None if waiting.recorded_in == savepoints else waiting
                    self._written[message] = _Written(ref(state), savepoints, earlier)
        self._waiting.clear()

    def commit(self) -> None:
        for message, written in self._written.items():
            _forget(written.state(), message)
        self._written.clear()
        self._committed = True

    def roll_back(self, session: Session, transaction: SessionTransaction | None) -> None:
        """After the rollback of a savepoint, of a flush (which takes what encloses it), or of everything."""
        savepoints = _savepoints_around(transaction)

        def is_undone(within: list[_Savepoint]) -> bool:
            return not savepoints or savepoints[0] in within

        for message, waiting in list(self._waiting.items()):
            if is_undone(waiting.recorded_in):
                del self._waiting[message]
                state = instance_state(waiting.entity)
                if state.session is session:
                    _forget(state, message)

        for message, written in list(self._written.items()):
            if not is_undone(written.written_in):
                continue
            del self._written[message]
            message.written = False
            saved = written.state()
            if written.earlier is not None and not is_undone(written.earlier.recorded_in):
                self._waiting[message] = written.earlier
            elif saved is not None and not saved.transient:
                _forget(saved, message)

    def end(self, session: Session) -> None:
        """After the outermost transaction. Closing a session rolls it back with no rollback event."""
        if not self._committed:
            self.roll_back(session, None)
        self._committed = False


def ledger_of(session: Session) -> Ledger | None:
    """Only sessions that have met a recorded message have one."""
    return getattr(session, _LEDGER, None)


def open_ledger(session: Session, writer: Writer) -> Ledger:
    setattr(session, _LEDGER, ledger := Ledger(writer))
    return ledger


def flush(session: Session) -> None:
    """Flush, and leave no recorded message waiting.

    A refresh makes an entity unchanged again, and a flush that finds no change fires no event.
    """
    session.flush()
    if ledger := ledger_of(session):
        ledger.write(session)


def _open_savepoints(session: Session) -> list[_Savepoint]:
    return _savepoints_around(session.get_nested_transaction())


def _savepoints_around(transaction: SessionTransaction | None) -> list[_Savepoint]:
    """Innermost first."""
    savepoints = []
    while transaction is not None:
        if transaction.nested:
            savepoints.append(ref(transaction))
        transaction = transaction.parent
    return savepoints
