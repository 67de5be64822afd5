"""One suite for every database, transport and integration."""

import pytest

from tests.stacks import STACKS
from tests.world import World

PAIRS = [(stack, transport) for stack in STACKS for transport in ("rabbitmq", "database")]


@pytest.fixture(params=PAIRS, ids=lambda pair: f"{pair[0].name}-{pair[1]}")
def world(request, namespace, new_database):
    stack, transport = request.param
    broker = request.getfixturevalue("rabbitmq") if transport == "rabbitmq" else None
    world = World(stack, broker, namespace, new_database)
    with world.cleanup:
        yield world
