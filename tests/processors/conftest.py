import pytest

from dostavka.processors import clock
from tests.stacks import Blocking
from tests.world import World


@pytest.fixture(autouse=True)
def brisk_clock(monkeypatch):
    monkeypatch.setattr(clock, "PERIOD", 0.1)


@pytest.fixture
def new_world(request, namespace, new_database):
    def create(broker=False):
        url = request.getfixturevalue("rabbitmq") if broker is True else broker or None
        world = World(Blocking("postgresql"), url, namespace, new_database)
        request.addfinalizer(world.cleanup.close)
        return world

    return create


@pytest.fixture
def world(new_world):
    return new_world()
