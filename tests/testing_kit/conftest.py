import contextlib

import pytest
from sqlalchemy import StaticPool, create_engine, text

from dostavka import Service
from tests.stacks import Work
from tests.world import record

UNREACHABLE = "amqp://127.0.0.1:1"
"""Named by the services, and never connected to."""


@pytest.fixture
def new_service():
    """A service that names a broker, on an in-memory database of its own with an `effects` table."""
    with contextlib.ExitStack() as cleanup:

        def create(name, **options):
            engine = create_engine("sqlite://", poolclass=StaticPool)
            cleanup.callback(engine.dispose)
            with engine.begin() as connection:
                connection.exec_driver_sql("CREATE TABLE effects (subscription, effect_key, n)")
            return Service(name, **{"database": engine, "broker": UNREACHABLE} | options)

        yield create


def publish(service, *events, **options):
    with service.database.engine.begin() as connection:
        return service.publish_many(connection, events, **options)


def keep(message, ctx):
    record(message, ctx, Work(ctx.service, ctx.session))


def effects(service):
    with service.database.engine.connect() as connection:
        return list(connection.scalars(text("SELECT n FROM effects ORDER BY rowid")))
