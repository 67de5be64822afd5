"""A world for each stack, a database role, and child processes."""

import json
import os
import secrets
import threading

import pytest

from tests.faults.processes import Child
from tests.world import World


@pytest.fixture
def world(stack, namespace, new_database):
    """The world of the stack that `@on_stacks` gives the test. The database is its transport."""
    world = World(stack, None, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.fixture
def world_with_broker(stack, rabbitmq, namespace, new_database):
    world = World(stack, rabbitmq, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.fixture
def release(world):
    """An event for handlers to wait on. It is set before the world's services stop, even if the test fails."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def role(world):
    """The name of a new PostgreSQL role, which may write the `effects` table and nothing else."""
    name, admin = f"role_{secrets.token_hex(6)}", world.service("admin")
    world.query(admin, f"CREATE ROLE {name}")
    world.cleanup.callback(world.query, admin, f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")
    world.query(admin, f"GRANT ALL ON effects TO {name}")
    return name


@pytest.fixture
def python(tmp_path):
    """`python(world, *arguments)` starts a process in which `tests.isolation.apps` finds that world's catalog."""

    def start(world, *arguments):
        settings = {
            "stack": world.stack.name,
            "url": world.url("catalog"),
            "broker": world.broker,
            "namespace": world.namespace,
        }
        environment = os.environ | {"ISOLATION_APP": json.dumps(settings)}
        child = Child(arguments, environment, tmp_path / f"{secrets.token_hex(4)}.log")
        world.cleanup.callback(child.kill)
        return child

    return start
