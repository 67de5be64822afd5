"""The operations tests' worlds, with a console in front of them."""

import pytest

from tests.operations.conftest import _world, cli, local, served, world

__all__ = ["cli", "local", "on_server", "served", "world"]


@pytest.fixture(params=[("postgresql", "rabbitmq"), ("mysql", "database")], ids="-".join)
def on_server(request):
    """A world on each database server."""
    yield from _world(request, *request.param)
