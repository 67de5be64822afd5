"""How the tenant gets from a request to its messages, from a message to its handler, and on to the database."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sqlalchemy import Connection, event, text
from sqlalchemy.orm import Session, SessionTransaction

from dostavka import Context, Publication, Reject

current_tenant: ContextVar[str] = ContextVar("current_tenant")


class TenantSession(Session):
    """Its transactions see and write only the rows of the current tenant."""


@event.listens_for(TenantSession, "after_begin")
def enter_tenant(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    # `true` makes the setting end with the transaction.
    statement = text("SELECT set_config('app.tenant', :tenant, true)")
    connection.execute(statement, {"tenant": current_tenant.get()})


def add_tenant(publication: Publication) -> None:
    """A hook on publish. Within a handler the header is there already, since it is propagated."""
    publication.headers.setdefault("tenant", current_tenant.get())


@contextmanager
def as_tenant(ctx: Context) -> Iterator[None]:
    """Middleware. It also runs around the saga's steps and timeouts, whose batches hold one tenant each."""
    if "tenant" not in ctx.headers:
        raise Reject("the message names no tenant")
    current_tenant.set(ctx.headers["tenant"])  # needs no reset: the next message gets a fresh context
    yield
