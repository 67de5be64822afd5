"""The save hook: messages that an entity records are written by the flush that saves it.

A message shares the fate of its entity's changes. It stays on the entity until the commit, because a rollback
gives a new entity back with its values, ready to be added again.
"""

import functools
import itertools
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref

from sqlalchemy import event, inspect
from sqlalchemy.orm import InstanceState, Mapper, Session, SessionTransaction
from sqlalchemy.orm.attributes import flag_dirty, instance_state

from dostavka.contracts import Command, Event
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError
from dostavka.integrations.sqlalchemy.database import EngineDatabase
from dostavka.integrations.sqlalchemy.link import place
from dostavka.integrations.sqlalchemy.unit import queuing_unit
from dostavka.publishing.recording import Recorded, drafted, named_service, service_for

_RECORDED = "dostavka.recorded"
_Scopes = list[ref[SessionTransaction]]


class RecordsEvents:
    """A mixin for mapped classes. Set `__service__` when several services share the database."""

    __slots__ = ()
    __service__: ClassVar[Declaration | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        _install()
        super().__init_subclass__(**options)

    def record(self, message: Event | Command) -> str:
        """Have the message written in the transaction that saves this entity. Returns the message's id."""
        state: Any = inspect(self, raiseerr=False)
        if state is None:
            raise ConfigurationError(
                f"{type(self).__name__} is not mapped to a table, so nothing would save its messages;"
                " record on a mapped class, or use service.publish"
            )
        session = state.session
        service = named_service(type(self)) if session is None else _service_of(session, state.mapper)
        recorded = Recorded(message, service)
        _hold(state, [recorded])
        return recorded.id


class _Ledger:
    """The recorded messages of one session's transaction."""

    def __init__(self) -> None:
        self.waiting: dict[Recorded, object] = {}
        """With their entities, which the session itself would let the garbage collector take."""
        self.written: WeakKeyDictionary[Recorded, tuple[_Scopes, ref[InstanceState[Any]]]] = (
            WeakKeyDictionary()
        )
        """Weakly, so that a long transaction keeps only what a rollback could give back to someone."""
        self.committed = False

    def write(self, session: Session) -> None:
        due = [
            (recorded, state)
            for recorded, entity in self.waiting.items()
            if (state := instance_state(entity)).session is session and not recorded.written
        ]
        due.sort(key=lambda pair: pair[0].order)
        unit = queuing_unit(session)  # an async handler's own messages go between these, in call order
        runs = itertools.groupby(due, lambda pair: (pair[1].mapper, pair[0].order if unit else 0))
        for (mapper, order), run in runs:
            if unit is not None:
                unit.write_queued(before=order)
            states, service = dict(run), _service_of(session, mapper)
            connection = session.connection(bind_arguments={"mapper": mapper})
            service.database.write(
                connection, drafted(service, states).write, service.full_name, service.wake_relay
            )
            scopes = _scopes(session.get_nested_transaction() or session.get_transaction())
            for recorded, state in states.items():
                recorded.written = True
                self.written[recorded] = scopes, ref(state)
        self.waiting.clear()

    def commit(self) -> None:
        for recorded, (_, holder) in self.written.items():
            _drop(holder(), recorded)
        self.written.clear()
        self.committed = True

    def undo(self, session: Session, scope: ref[SessionTransaction] | None) -> None:
        """After the rollback of one savepoint, or of everything."""
        # A savepoint begins with a flush, so whatever still waits was recorded inside it.
        for recorded, entity in self.waiting.items():
            if (state := instance_state(entity)).session is session:
                _drop(state, recorded)
        self.waiting.clear()
        for recorded, (scopes, holder) in list(self.written.items()):
            if scope is None or scope in scopes:
                del self.written[recorded]
                recorded.written = False
                if (saved := holder()) is not None and not saved.transient:
                    _drop(saved, recorded)


_ledgers: WeakKeyDictionary[Session, _Ledger] = WeakKeyDictionary()


def _scopes(transaction: SessionTransaction | None) -> _Scopes:
    """The savepoints and the transaction around a point, innermost first. A flush's own is not one."""
    scopes = []
    while transaction is not None:
        if transaction.nested or transaction.parent is None:
            scopes.append(ref(transaction))
        transaction = transaction.parent
    return scopes


def _service_of(session: Session, mapper: Mapper[Any]) -> Declaration:
    engine = session.get_bind(mapper).engine
    return service_for(
        mapper.class_,
        lambda service: isinstance(service.database, EngineDatabase) and service.database.is_on(engine),
        place(engine),
    )


def _unwritten(state: InstanceState[Any]) -> list[Recorded]:
    return [recorded for recorded in state.info.get(_RECORDED, ()) if not recorded.written]


def _hold(state: InstanceState[Any], messages: list[Recorded]) -> None:
    if not messages:
        return
    # Not in the entity's own attributes, which expiry empties and pydantic guards.
    state.info.setdefault(_RECORDED, {}).update(dict.fromkeys(messages))
    if (session := state.session) is not None:
        _ledgers.setdefault(session, _Ledger()).waiting.update(dict.fromkeys(messages, state.obj()))
        if not session._flushing:
            flag_dirty(state.obj())  # also begins the transaction, whose rollback must take the message


def _drop(state: InstanceState[Any] | None, recorded: Recorded) -> None:
    if state is not None:
        state.info[_RECORDED].pop(recorded, None)


def _after_attach(session: Session, entity: object) -> None:
    if isinstance(entity, RecordsEvents):
        state = instance_state(entity)
        _hold(state, _unwritten(state))


def _after_flush(session: Session, _: object = None) -> None:
    # The entity's row is locked before its messages take their numbers, so numbers follow commit order.
    if (ledger := _ledgers.get(session)) and ledger.waiting:
        ledger.write(session)


def _before_commit(session: Session) -> None:
    if (ledger := _ledgers.get(session)) and ledger.waiting and not session._flushing:
        session.flush()


def _after_commit(session: Session) -> None:
    if (ledger := _ledgers.get(session)) and not session.in_nested_transaction():
        ledger.commit()


def _after_soft_rollback(session: Session, transaction: SessionTransaction) -> None:
    if ledger := _ledgers.get(session):
        ledger.undo(session, _scopes(transaction)[0])


def _after_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (ledger := _ledgers.get(session)):
        if not ledger.committed:
            ledger.undo(session, None)  # closing a session rolls back with no rollback event
        ledger.committed = False


@functools.cache
def _install() -> None:
    for listener in (
        _after_attach,
        _after_flush,
        _before_commit,
        _after_commit,
        _after_soft_rollback,
        _after_transaction_end,
    ):
        event.listen(Session, listener.__name__.removeprefix("_"), listener)

    # SQLAlchemy has no event for a merge, nor for a flush that finds no changed row, as after a refresh.
    flush, merge = Session.flush, Session._merge

    @functools.wraps(flush)
    def flush_and_write(session: Session, *arguments: Any, **options: Any) -> None:
        flush(session, *arguments, **options)
        _after_flush(session)

    @functools.wraps(merge)
    def merge_and_carry(session: Session, state: InstanceState[Any], *arguments: Any, **options: Any) -> Any:
        merged = merge(session, state, *arguments, **options)
        if isinstance(merged, RecordsEvents):
            # Shared, not moved: merging again repeats nothing after a commit and loses nothing after a rollback.
            _hold(instance_state(merged), _unwritten(state))
        return merged

    Session.flush = flush_and_write  # type: ignore[method-assign, assignment]
    Session._merge = merge_and_carry  # type: ignore[method-assign, assignment]
