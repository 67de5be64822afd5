"""Worlds to break, and the processes that die in them."""

import contextlib

import pika
import pytest

from dostavka.intake import feed
from tests import servers
from tests.faults.processes import App
from tests.stacks import Blocking
from tests.world import World


@pytest.fixture(autouse=True)
def no_routine_redeclaring(monkeypatch):
    """It would open connections that tests count, and could hide a recovery that fails."""
    monkeypatch.setattr(feed, "REDECLARE", 3600)


@pytest.fixture
def new_world(namespace, new_database):
    """`databases` gives the URL of each new database, for a world on another server or behind a proxy."""
    with contextlib.ExitStack() as cleanup:

        def create(broker, dialect="postgresql", databases=new_database):
            world = World(Blocking(dialect), broker, namespace, databases)
            cleanup.enter_context(world.cleanup)
            return world

        yield create


@pytest.fixture
def world(rabbitmq, new_world):
    return new_world(rabbitmq)


@pytest.fixture(params=["postgresql", "sqlite"])
def local(request, new_world):
    """A world without a broker, for faults that lie wholly within a transaction."""
    return new_world(None, request.param)


@pytest.fixture
def app(tmp_path):
    """`app(world, name)` is that service as the `dostavka` command sees it."""
    return lambda world, name, **settings: App(world, name, tmp_path, settings)


@pytest.fixture
def proxy(rabbitmq):
    with servers.Proxy.to(rabbitmq) as proxy:
        yield proxy


@pytest.fixture
def channel(world):
    """Another AMQP client, with confirms."""
    with pika.BlockingConnection(pika.URLParameters(world.broker)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel
