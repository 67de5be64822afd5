import pytest

from tests.stacks import Blocking
from tests.world import World


@pytest.fixture
def world(request, namespace, new_database):
    """With no broker."""
    world = World(getattr(request, "param", Blocking("sqlite")), None, namespace, new_database)
    with world.cleanup:
        yield world
