import pytest

from tests.world import World


@pytest.fixture
def world(request, namespace, new_database):
    """A stack that the test names with `on`, and no broker."""
    world = World(request.param, None, namespace, new_database)
    with world.cleanup:
        yield world
