"""The choice of stacks, and the steps that these tests share. Only the library's public names are used."""

import asyncio
import time
from dataclasses import dataclass

import pytest
from sqlalchemy import Engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from dostavka import Retry, Service, operations
from tests.stacks import STACKS, Async, AsyncWork
from tests.waiting import until
from tests.with_django.stack import DJANGO, DjangoWork

ONCE = Retry(attempts=1)

ASYNC = [stack for stack in STACKS if isinstance(stack, Async)]
SQLALCHEMY = [stack for stack in STACKS if stack not in DJANGO]
POSTGRESQL = [stack for stack in STACKS if stack.dialect == "postgresql"]
SQLALCHEMY_ON_POSTGRESQL = [stack for stack in POSTGRESQL if stack in SQLALCHEMY]
SERVERS = [stack for stack in STACKS if stack.dialect != "sqlite"]

# One stack of each integration: blocking SQLAlchemy, asyncio and Django.
MAIN = ("postgresql", "asyncpg", "django_postgresql")


def named(*names):
    return [stack for stack in STACKS if stack.name in names]


def on_stacks(stacks, always=MAIN):
    """Run a test on each of `stacks`. Those not named in `always` are marked `chaos`, to keep `make test` short."""
    cases = [
        pytest.param(stack, id=stack.name, marks=() if stack.name in always else pytest.mark.chaos)
        for stack in stacks
    ]
    return pytest.mark.parametrize("stack", cases)


def slow(*values):
    """A test case that runs only under `make chaos`."""
    return pytest.param(*values, marks=pytest.mark.chaos)


class Base(DeclarativeBase):
    pass


class Effect(Base):
    """A row of the world's `effects` table, for handlers that use the ORM."""

    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    subscription: Mapped[str] = mapped_column(default="catalog")
    effect_key: Mapped[str]
    n: Mapped[int]


@dataclass
class Application:
    """A service that was given a session factory, and the objects on which SQLAlchemy's listeners go."""

    service: Service
    engine: Engine
    sessions: object


def application(world, session_class=None, options=lambda engine: {}):
    """The catalog, on a `sessionmaker` or an `async_sessionmaker`. `options` gives the factory's arguments."""
    engine = new_engine(world, world.url("catalog"))
    arguments = {"bind": engine} | options(engine)
    if world.stack in ASYNC:
        sessions = session_class or sessionmaker()
        factory = async_sessionmaker(sync_session_class=sessions, **arguments)
        engine = engine.sync_engine
    else:
        if session_class:
            arguments["class_"] = session_class
        factory = sessions = sessionmaker(**arguments)
    return Application(world.service("catalog", database=factory), engine, sessions)


def new_engine(world, url):
    return world.cleanup.enter_context(world.stack.database(url))


def with_session(work, function):
    """Call `function` with a handler's `Session`, or with the one inside its `AsyncSession`."""
    if isinstance(work, AsyncWork):
        return work.run(work.session.run_sync(function))
    return function(work.session)


def scalar(work, statement):
    """The first value of a query in a handler's transaction."""
    if isinstance(work, DjangoWork):
        with work.session.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchone()[0]
    return with_session(work, lambda session: session.scalar(text(statement)))


def call_outside(work, seconds):
    """Take as long as a call to another service would, without blocking an async handler's loop."""
    if isinstance(work, AsyncWork):
        work.run(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


def start_with(world, service, events):
    """Start a service that has already published these events to itself, so that they arrive together."""
    service.setup()
    world.publish(service, *events)
    return world.cleanup.enter_context(service.start())


def dead(service):
    """The error of each dead letter, by its key."""
    return {letter.key: letter.error for letter in operations.dead_letters(service)}


def expect(world, service, effects, dead_keys=(), subscription=None, timeout=30):
    """Wait until the effects and the dead letters are exactly these. Any other dead letter fails at once."""

    def reached():
        letters = dead(service)
        assert set(letters) <= set(dead_keys), f"unexpected dead letters: {letters}"
        return set(letters) == set(dead_keys) and world.effects(service, subscription) == effects

    def instead():
        return f"the effects are {str(world.effects(service, subscription))[:1000]}; dead: {dead(service)}"

    until(reached, timeout, instead)


def status(service):
    """The status of a service's only subscription."""
    [subscription] = operations.status(service, broker_timeout=None).subscriptions
    return subscription


def stays(condition, seconds):
    """Check for a while that something does not change. There is no event to wait for when nothing may happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.05)
    assert condition()
