import contextlib

import pytest

from tests.stacks import STACKS, Blocking
from tests.testing_kit.conftest import new_service  # noqa: F401
from tests.world import World


@pytest.fixture
def new_world(namespace, new_database):
    with contextlib.ExitStack() as cleanup:

        def create(stack, broker=None):
            world = World(
                Blocking(stack) if isinstance(stack, str) else stack, broker, namespace, new_database
            )
            cleanup.enter_context(world.cleanup)
            return world

        yield create


@pytest.fixture
def world(new_world):
    return new_world("postgresql")


@pytest.fixture(params=STACKS, ids=lambda stack: stack.name)
def every_world(request, new_world):
    return new_world(request.param)
