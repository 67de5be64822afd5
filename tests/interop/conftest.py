import pytest

from tests.interop.peer import Peer
from tests.stacks import Blocking
from tests.world import World


@pytest.fixture
def world(rabbitmq, namespace, new_database):
    world = World(Blocking("postgresql"), rabbitmq, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.fixture
def peer(rabbitmq, namespace):
    with Peer(rabbitmq, namespace) as peer:
        yield peer
