"""Each message has its own copy of the context variables, which listeners and callbacks see too."""

from contextvars import ContextVar

import pytest
from sqlalchemy import event, text

from tests.isolation.support import (
    ONCE,
    SQLALCHEMY_ON_POSTGRESQL,
    application,
    dead,
    expect,
    named,
    on_stacks,
    slow,
    start_with,
)
from tests.stacks import STACKS
from tests.waiting import until
from tests.with_django.stack import DJANGO
from tests.world import QUICKLY, Step, record, steps

tenant = ContextVar("tenant", default="nobody")


def set_tenant_after_begin(app):
    @event.listens_for(app.sessions, "after_begin")
    def set_tenant(session, transaction, connection):
        connection.execute(text("SELECT set_config('app.tenant', :tenant, true)"), {"tenant": tenant.get()})


def set_tenant_on_engine_begin(app):
    @event.listens_for(app.engine, "begin")
    def set_tenant(connection):
        cursor = connection.connection.cursor()
        cursor.execute(f"SET LOCAL app.tenant = '{tenant.get()}'")
        cursor.close()


def set_tenant_on_checkout(app):
    @event.listens_for(app.engine, "checkout")
    def set_tenant(driver_connection, pool_entry, proxy):
        cursor = driver_connection.cursor()
        cursor.execute(f"SET app.tenant = '{tenant.get()}'")
        cursor.close()


@on_stacks(SQLALCHEMY_ON_POSTGRESQL)
@pytest.mark.parametrize("each", [10, slow(100)])
@pytest.mark.parametrize(
    "recipe", [set_tenant_after_begin, set_tenant_on_engine_begin, set_tenant_on_checkout]
)
def test_rows_are_written_under_the_tenant_that_their_handler_set(world, recipe, each):
    app = application(world)
    recipe(app)

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        tenant.set(step.key)
        work.execute(
            "INSERT INTO effects (subscription, effect_key, n)"
            " VALUES ('catalog', current_setting('app.tenant'), :n)",
            n=step.n,
        )

    events, expected = steps(keys=10, each=each)
    start_with(world, app.service, events)

    def all_are_handled():
        return sum(map(len, world.effects(app.service).values())) == len(events)

    # With a checkout listener, an engine that has no pool opens a connection for every message.
    until(lambda: dead(app.service) or all_are_handled(), timeout=120)
    assert dead(app.service) == {}
    assert world.effects(app.service) == expected


@on_stacks(STACKS)
def test_a_context_variable_reaches_neither_the_next_message_nor_the_next_attempt(world):
    catalog, inherited = world.service("catalog", concurrency=1), []

    @world.on(catalog, Step, retry=QUICKLY)
    def handle(step, ctx, work):
        inherited.append(tenant.get())
        tenant.set(step.key)
        if step.n == 1 and ctx.attempt == 1:
            raise RuntimeError("once")
        record(step, ctx, work)

    events, expected = steps(keys=3, each=3)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert set(inherited) == {"nobody"}


@on_stacks(STACKS, always=["postgresql"])
def test_a_context_variable_does_not_reach_the_next_batch(world):
    catalog, inherited = world.service("catalog", concurrency=1), []

    @world.on(catalog, Step, batch=True, group=2)
    def handle(batch, ctx, work):
        inherited.append(tenant.get())
        tenant.set(batch[0].key)
        for step in batch:
            record(step, ctx, work)

    events, expected = steps(keys=2, each=4)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert set(inherited) == {"nobody"}


@on_stacks(DJANGO)
def test_djangos_on_commit_runs_in_the_language_and_time_zone_of_its_handler(world):
    from django.db import transaction
    from django.utils import timezone, translation

    catalog, inherited, mails = world.service("catalog"), set(), []
    customers = {"k0": ("de", "Europe/Berlin"), "k1": ("fr", "Europe/Paris"), "k2": ("ja", "Asia/Tokyo")}

    def locale():
        return translation.get_language(), timezone.get_current_timezone_name()

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        inherited.add(locale())
        language, zone = customers[step.key]
        translation.activate(language)
        timezone.activate(zone)
        record(step, ctx, work)
        transaction.on_commit(lambda: mails.append((step.key, locale())), using=work.alias)

    events, _ = steps(keys=3, each=20)
    start_with(world, catalog, events)

    until(lambda: len(mails) == len(events))
    assert set(mails) == set(customers.items())
    assert inherited == {locale()}


@on_stacks(named("django_postgresql"))
def test_djangos_on_commit_writes_to_the_schema_that_its_handler_chose(world):
    """As django-tenants does it: the tenant is an attribute of the connection, applied before each statement."""
    from django.db import transaction

    catalog = world.service("catalog")
    events, expected = steps(keys=3, each=10)
    for schema in expected:
        world.query(catalog, f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.mails (recipient text)")

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        connection = work.session
        connection.tenant_schema = step.key

        def mail():
            from django.db import connections

            current = connections[work.alias]
            with current.cursor() as cursor:
                cursor.execute(f"INSERT INTO {current.tenant_schema}.mails VALUES (%s)", [step.key])

        transaction.on_commit(mail, using=work.alias)

    start_with(world, catalog, events)

    def mails():
        return {schema: world.query(catalog, f"SELECT recipient FROM {schema}.mails") for schema in expected}

    until(lambda: sum(map(len, mails().values())) == len(events), message=mails)
    assert mails() == {schema: [(schema,)] * 10 for schema in expected}
