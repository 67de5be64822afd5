import pytest

from tests.world import World


@pytest.fixture
def world_on(namespace, new_database):
    """`world_on(stack)` gives a world whose database is its transport."""
    worlds = []

    def create(stack):
        worlds.append(World(stack, None, namespace, new_database))
        return worlds[-1]

    yield create
    for world in worlds:
        world.cleanup.close()
