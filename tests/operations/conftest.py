"""A world on each transport, and the command line pointed at its services."""

import json
import sys
import types

import pytest
from click.testing import CliRunner

from dostavka.cli import main
from tests.stacks import Blocking
from tests.world import World


def _world(request, dialect, transport):
    broker = request.getfixturevalue("rabbitmq") if transport == "rabbitmq" else None
    namespace, new_database = map(request.getfixturevalue, ("namespace", "new_database"))
    world = World(Blocking(dialect), broker, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.fixture(params=[("postgresql", "rabbitmq"), ("sqlite", "database")], ids="-".join)
def world(request):
    yield from _world(request, *request.param)


@pytest.fixture(params=[("postgresql", "rabbitmq"), ("mysql", "database")], ids="-".join)
def on_server(request):
    """A world on each database server."""
    yield from _world(request, *request.param)


@pytest.fixture(params=["postgresql", "mysql"])
def brokered(request):
    """A world on each database server, with RabbitMQ."""
    yield from _world(request, request.param, "rabbitmq")


@pytest.fixture
def local(request):
    yield from _world(request, "sqlite", "database")


@pytest.fixture
def served(request):
    yield from _world(request, "postgresql", "rabbitmq")


class Cli:
    """`cli("status", service)` runs the command, with each service standing for its APP."""

    def __init__(self, module):
        self._module = module

    def __call__(self, *arguments, code=0, input=None):
        result = CliRunner().invoke(
            main, list(map(self._word, arguments)), input=input, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        assert "never-print" not in result.output
        return result

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def error(self, *arguments, code=1):
        (line,) = self(*arguments, code=code).stderr.splitlines()
        return line

    def _word(self, argument):
        if isinstance(argument, str):
            return argument
        setattr(self._module, argument.name, argument)
        return f"apps:{argument.name}"


@pytest.fixture
def cli(monkeypatch):
    module = types.ModuleType("apps")
    monkeypatch.setitem(sys.modules, "apps", module)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Cli(module)
