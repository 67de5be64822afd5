"""The operations tests' worlds, with a console in front of them."""

from tests.operations.conftest import cli, local, on_server, served, world

__all__ = ["cli", "local", "on_server", "served", "world"]
