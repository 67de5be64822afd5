"""The ways an application can use the library, behind one small interface for the conformance suite."""

import contextlib

from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session


class Work:
    """An open transaction, as the application or a handler sees it."""

    def __init__(self, service, session):
        self.service = service
        self.session = session

    def execute(self, statement, **values):
        self.session.execute(text(statement), values)

    def call(self, method, *arguments, **options):
        """Call `publish`, `publish_many`, `send` or `cancel` in this transaction."""
        return getattr(self.service, method)(self.session, *arguments, **options)

    def publish(self, event, **options):
        return self.call("publish", event, **options)

    def savepoint(self):
        return self.session.begin_nested()

    def wait(self, event):
        """Wait for a `threading.Event` as a slow handler of this stack would."""
        event.wait(60)


class Blocking:
    """SQLAlchemy without asyncio."""

    def __init__(self, dialect):
        self.dialect = dialect
        self.name = dialect

    @contextlib.contextmanager
    def database(self, url):
        """What the service takes as `database=`."""
        engine = create_engine(url)
        yield engine
        engine.dispose()

    @contextlib.contextmanager
    def transaction(self, service):
        with Session(service.database.engine) as session, session.begin():
            yield Work(service, session)

    def handler(self, function):
        """Turn `function(message, ctx, work)` into a handler of this stack's kind."""
        return lambda message, ctx: function(message, ctx, Work(ctx.service, ctx.session))


STACKS = [Blocking("postgresql"), Blocking("sqlite"), Blocking("mysql")]
