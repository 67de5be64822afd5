"""One suite for every database, transport and integration."""

import pytest

from tests.stacks import STACKS
from tests.world import World

TRANSPORTS = "rabbitmq", "database"


def pair(number, stack, transport):
    """`make test` runs the first stack on both transports, and the others on each in turn. `make chaos` has the rest."""
    is_quick = number == 0 or transport == TRANSPORTS[number % 2]
    return pytest.param((stack, transport), marks=() if is_quick else pytest.mark.chaos)


PAIRS = [pair(number, stack, transport) for number, stack in enumerate(STACKS) for transport in TRANSPORTS]

_FEW = ("postgresql", "rabbitmq"), ("asyncpg", "database"), ("django_sqlite", "database")
mostly_in_chaos = pytest.mark.parametrize(
    "world",
    [
        pytest.param(
            (stack, transport),
            id=f"{stack.name}-{transport}",
            marks=() if (stack.name, transport) in _FEW else pytest.mark.chaos,
        )
        for stack in STACKS
        for transport in TRANSPORTS
    ],
    indirect=True,
)
"""For a long test: `make test` runs it on one stack of each integration, and `make chaos` on all other pairs."""


@pytest.fixture(params=PAIRS, ids=lambda pair: f"{pair[0].name}-{pair[1]}")
def world(request, namespace, new_database):
    stack, transport = request.param
    broker = request.getfixturevalue("rabbitmq") if transport == "rabbitmq" else None
    world = World(stack, broker, namespace, new_database)
    with world.cleanup:
        yield world
