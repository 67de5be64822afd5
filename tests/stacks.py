"""The ways an application can use the library, behind one small interface for the conformance suite."""

import asyncio
import contextlib
import time

from greenlet import greenlet
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.with_django.stack import DJANGO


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

    def __init__(self, dialect, driver=None):
        self.dialect = dialect
        self.driver = driver
        self.name = driver or dialect

    def url(self, url):
        return make_url(url).set(drivername=f"{self.dialect}+{self.driver}") if self.driver else url

    @contextlib.contextmanager
    def database(self, url):
        """What the service takes as `database=`."""
        engine = create_engine(self.url(url))
        yield engine
        engine.dispose()

    @contextlib.contextmanager
    def transaction(self, service):
        with Session(service.database.engine) as session, session.begin():
            yield Work(service, session)

    def handler(self, function):
        """Turn `function(message, ctx, work)` into a handler of this stack's kind."""
        return lambda message, ctx: function(message, ctx, Work(ctx.service, ctx.session))


class AsyncWork(Work):
    """The same on an AsyncSession. `run` awaits for blocking code."""

    def __init__(self, service, session, run):
        super().__init__(service, session)
        self.run = run

    def execute(self, statement, **values):
        self.run(self.session.execute(text(statement), values))

    def call(self, method, *arguments, **options):
        return self.run(super().call(method, *arguments, **options))

    def savepoint(self):
        return entered(self.session.begin_nested(), self.run)

    def wait(self, event):
        deadline = time.monotonic() + 60
        while not event.is_set() and time.monotonic() < deadline:
            self.run(asyncio.sleep(0.02))


class Async:
    """SQLAlchemy's asyncio extension, with `async def` handlers."""

    def __init__(self, dialect, driver):
        self.dialect = dialect
        self.name = driver

    def url(self, url):
        return make_url(url).set(drivername=f"{self.dialect}+{self.name}")

    @contextlib.contextmanager
    def database(self, url):
        # Tests' transactions come from any thread, each with a loop of its own, so they cannot share a pool.
        yield create_async_engine(self.url(url), poolclass=NullPool)

    @contextlib.contextmanager
    def transaction(self, service):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            run = loop.run_until_complete
            with (
                entered(AsyncSession(service.database.async_engine), run) as session,
                entered(session.begin(), run),
            ):
                yield AsyncWork(service, session, run)

    def handler(self, function):
        async def handle(message, ctx):
            # Not SQLAlchemy's greenlet, so the library sees exactly what `async def` code would show it.
            child = greenlet(function)
            child.gr_context = child.parent.gr_context
            wanted = child.switch(message, ctx, AsyncWork(ctx.service, ctx.session, child.parent.switch))
            while not child.dead:
                try:
                    value = await wanted
                except BaseException as error:
                    wanted = child.throw(error)
                else:
                    wanted = child.switch(value)

        return handle


@contextlib.contextmanager
def entered(manager, run):
    """`async with`, for blocking code."""
    value = run(manager.__aenter__())
    try:
        yield value
    except BaseException as error:
        run(manager.__aexit__(type(error), error, error.__traceback__))
        raise
    run(manager.__aexit__(None, None, None))


ASYNC = [Async("postgresql", "asyncpg"), Async("postgresql", "psycopg_async"), Async("sqlite", "aiosqlite")]
PSYCOPG2 = Blocking("postgresql", "psycopg2")
STACKS = [Blocking("postgresql"), Blocking("sqlite"), Blocking("mysql"), *ASYNC, *DJANGO, PSYCOPG2]
