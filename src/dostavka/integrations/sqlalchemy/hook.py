"""The save hook: messages that an entity records are written by the flush that saves it."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

from sqlalchemy import event, inspect
from sqlalchemy.orm import Mapper, Session, SessionTransaction
from sqlalchemy.orm.attributes import flag_dirty, instance_state

from dostavka.contracts import Command, Event
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError
from dostavka.integrations.sqlalchemy import bulk, compat, recorded
from dostavka.integrations.sqlalchemy.database import EngineDatabase
from dostavka.integrations.sqlalchemy.engines import place
from dostavka.integrations.sqlalchemy.recorded import State, ledger_of
from dostavka.integrations.sqlalchemy.transaction import transaction_of
from dostavka.publishing.recording import Recorded, drafted, named_service, service_for


class RecordsEvents:
    """A mixin for mapped classes, whose instances can then record events and commands.

        class Order(RecordsEvents, Base):
            def pay(self) -> None:
                self.paid = True
                self.record(OrderPaid(order_id=self.id))

    Set `__service__` on the class when several services share the database.
    """

    __slots__ = ()
    __service__: ClassVar[Declaration | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        _listen_to_sessions()
        super().__init_subclass__(**options)

    def record(self, message: Event | Command, *, headers: Mapping[str, str] | None = None) -> str:
        """Have the message written in the transaction that saves this entity. Returns the message's id.

        The message is checked, and its fields are fixed, at once. A rollback drops it with the changes of a
        saved entity, and leaves it on a new entity that can be added again.

        Args:
            message: An event or a command.
            headers: As for `Service.publish`.
        """
        state: Any = inspect(self, raiseerr=False)
        if state is None:
            raise ConfigurationError(
                f"{type(self).__name__} is not mapped to a table, so nothing would save its messages;"
                " record on a mapped class, or use service.publish"
            )
        session = state.session
        service = named_service(type(self)) if session is None else _service_of(session, state.mapper)
        checked = Recorded(message, service, headers, session)
        _hold(state, [checked])
        return checked.id


def _hold(state: State, messages: list[Recorded]) -> None:
    """Keep messages on an entity, and have its session write them."""
    if not messages:
        return
    recorded.keep(state, messages)
    bulk.watch(state)
    session = state.session
    if session is None:
        return
    ledger = ledger_of(session) or recorded.open_ledger(session, _write)
    ledger.add(session, state, messages)
    if not compat.is_flushing(session):
        flag_dirty(state.obj())  # also begins the transaction, whose rollback must take the messages


def _write(session: Session, due: dict[Recorded, State]) -> None:
    """Write messages in the order given, with one statement for each run of one class."""
    # An async handler's own messages go between these, in call order.
    handler = transaction_of(session)
    interleaves = handler is not None and handler.has_queued_writes
    runs = itertools.groupby(due, lambda message: (due[message].mapper, message.order if interleaves else 0))
    for (mapper, order), run in runs:
        if handler is not None:
            handler.write_queued(before=order)
        messages = list(run)
        service = _service_of(session, mapper)
        connection = session.connection(bind_arguments={"mapper": mapper})
        write = drafted(service, messages).write
        if not isinstance(service.database, EngineDatabase):
            raise ConfigurationError(f"{mapper.class_.__name__}.__service__ must be a service on SQLAlchemy")
        service.database.write_on(connection, session, write, service.full_name, service.wake_relay)
        for message in messages:
            message.written = True


def _service_of(session: Session, mapper: Mapper[Any]) -> Declaration:
    engine = session.get_bind(mapper).engine
    return service_for(
        mapper.class_,
        lambda service: isinstance(service.database, EngineDatabase) and service.database.is_on(engine),
        lambda: place(engine),
    )


# Events of the classes that have the mixin.


@event.listens_for(RecordsEvents, "expire", propagate=True, raw=True)
def _stay_dirty(state: State, attributes: object) -> None:
    """Expiry forgets that an entity has changes, and the next flush would then pass its messages by."""
    session = state.session
    # A commit or rollback also expires entities, and has made the session inactive by then.
    if session is not None and session.is_active and ledger_of(session) and state.obj() is not None:
        _hold(state, recorded.unwritten(state))


@event.listens_for(RecordsEvents, "init", propagate=True, raw=True)
def _watch_new_entity(state: State, arguments: object, options: object) -> None:
    if bulk.records_on_insert(state):
        bulk.watch(state)


@event.listens_for(RecordsEvents, "mapper_configured", propagate=True)
def _follow_merges(mapper: Mapper[Any], entity_class: type) -> None:
    """A merge has no event, but calls `merge` on each of the class's properties.

    The primary key's property takes the job on. One of our own would show in `mapper.attrs`, from which
    serialisers and admin pages make their fields.
    """
    primary_key: Any = mapper.get_property_by_column(mapper.primary_key[0])
    if not hasattr(primary_key, "merges_messages"):  # a parent class's mapper may share the property
        primary_key.__class__ = _merging_messages(primary_key.__class__)


@functools.cache
def _merging_messages(property_class: Any) -> Any:
    class PrimaryKeyProperty(property_class):  # type: ignore[misc]
        __slots__ = ()
        inherit_cache = True
        merges_messages = True

        def merge(self, session: Session, source: State, values: Any, target: State, *rest: Any) -> None:
            super().merge(session, source, values, target, *rest)
            # Shared, not moved: merging again repeats nothing after a commit, and loses nothing after a rollback.
            _hold(target, recorded.unwritten(source))

    return PrimaryKeyProperty


# Events of every session. Each returns at once for a session that has met no recorded message.


def _after_attach(session: Session, entity: object) -> None:
    if isinstance(entity, RecordsEvents):
        state = instance_state(entity)
        _hold(state, recorded.unwritten(state))


def _after_flush(session: Session, context: object) -> None:
    if ledger := ledger_of(session):
        ledger.write(session)


def _before_commit(session: Session) -> None:
    if (ledger := ledger_of(session)) and ledger.has_waiting and not compat.is_flushing(session):
        recorded.flush(session)


def _after_commit(session: Session) -> None:
    if (ledger := ledger_of(session)) and not session.in_nested_transaction():
        ledger.commit()


def _after_soft_rollback(session: Session, transaction: SessionTransaction) -> None:
    if ledger := ledger_of(session):
        ledger.roll_back(session, transaction)


def _after_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    ledger = ledger_of(session)
    if ledger is None:
        return
    if transaction.parent is None:
        ledger.end(session)
    elif ledger.has_waiting and _has_flushed_everything(session, transaction):
        # The application's own flush listeners ran after ours and recorded more. No other flush may follow.
        ledger.write(session)


def _has_flushed_everything(session: Session, ended: SessionTransaction) -> bool:
    succeeded = compat.is_flushing(session) and not ended.nested and session.is_active
    return succeeded and not (session.new or session.dirty or session.deleted)


@functools.cache
def _listen_to_sessions() -> None:
    event.listen(Session, "after_attach", _after_attach)
    event.listen(Session, "after_flush", _after_flush)
    event.listen(Session, "before_commit", _before_commit)
    event.listen(Session, "after_commit", _after_commit)
    event.listen(Session, "after_soft_rollback", _after_soft_rollback)
    event.listen(Session, "after_transaction_end", _after_transaction_end)
