"""The operations tests' worlds, with a console in front of them."""

from tests.operations.conftest import brokered, cli, local, on_server, served, world

__all__ = ["brokered", "cli", "local", "on_server", "served", "world"]
