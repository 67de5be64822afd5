import json

import pytest
from django.db import connections, router

from tests.with_django.models import Account, Entry, Pinned, Savings
from tests.with_django.stack import DJANGO
from tests.world import World


@pytest.fixture(params=DJANGO, ids=lambda stack: stack.dialect)
def world(request, namespace, new_database):
    world = World(request.param, None, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.fixture
def service(world, monkeypatch):
    """A service that is set up, on the alias to which all models are routed."""
    service = world.service("bank")
    alias = service.database.alias

    class Router:
        def db_for_read(self, model, **hints):
            return alias

        db_for_write = db_for_read

    monkeypatch.setattr(router, "routers", [Router()])
    with connections[alias].schema_editor() as editor:
        for model in (Account, Savings, Entry, Pinned):
            editor.create_model(model)
    service.setup()
    return service


@pytest.fixture
def alias(service):
    return service.database.alias


@pytest.fixture
def outbox(world, service):
    """Gives the numbers of the steps in the outbox, in order."""
    statement = "SELECT body FROM dostavka_outbox ORDER BY seq"
    return lambda: [json.loads(bytes(body))["data"]["n"] for (body,) in world.query(service, statement)]
