"""Handlers' sessions: from the application's own factory, with only the end of the transaction changed."""

import copy
from typing import Any, Protocol, Self

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, sessionmaker


class Owner(Protocol):
    """The handler's transaction, as its session sees it."""

    is_finishing: bool
    """True once the worker commits or rolls back, when the session's methods do what they usually do."""

    def connection_for(self, bind: Engine | Connection) -> Engine | Connection: ...
    def on_rollback(self) -> None: ...
    def on_new_savepoint(self) -> None: ...


class DefaultSession(Session):
    """For a service that was given no factory."""

    def exec(self, statement: Any, **options: Any) -> Any:
        """As on SQLModel's session."""
        result = self.execute(statement, **options)
        return result.scalars() if type(statement).__name__ == "SelectOfScalar" else result


def for_handlers(factory: Any) -> Any:
    """A factory like this `sessionmaker` or `Session` class, whose sessions are also `HandlerSession`s.

    They are of a subclass, so the application's listeners and methods all apply.
    """
    if not isinstance(factory, sessionmaker):
        return type(factory.__name__, (HandlerSession, factory), {})
    twin = copy.copy(factory)
    twin.class_ = for_handlers(factory.class_)
    return twin


class HandlerSession(Session):
    """A handler's `commit`, `close` and `begin` leave the transaction open, since its receipt is not in it yet."""

    dostavka_owner: Owner

    def get_bind(self, *arguments: Any, **options: Any) -> Engine | Connection:
        return self.dostavka_owner.connection_for(super().get_bind(*arguments, **options))

    def connection(self, bind_arguments: Any = None, *arguments: Any, **options: Any) -> Connection:
        if bind_arguments and bind_arguments.get("bind") is not None:  # which would pass `get_bind` by
            bind_arguments = bind_arguments | {
                "bind": self.dostavka_owner.connection_for(bind_arguments["bind"])
            }
        return super().connection(bind_arguments, *arguments, **options)

    def begin(self, nested: bool = False) -> Any:
        if not self.in_transaction():
            root = super().begin()
            if not nested:
                return root
        if not nested:
            return _Block(self)
        savepoint = super().begin(nested=True)
        self.dostavka_owner.on_new_savepoint()
        return savepoint

    def commit(self) -> None:
        if self.dostavka_owner.is_finishing:
            super().commit()
        else:
            self.flush()

    def rollback(self) -> None:
        self.dostavka_owner.on_rollback()
        super().rollback()

    def close(self) -> None:
        if self.dostavka_owner.is_finishing or not self.is_active:
            super().close()
        else:
            self.flush()  # `with ctx.session:` must not drop what it added
            self.expunge_all()


class _Block:
    """`with session.begin():` in a handler. It is part of the transaction that is open already."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.commit = session.flush
        self.rollback = session.rollback

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.commit()
        else:
            self.rollback()
