"""What a handler publishes when it runs again, after its database has forgotten its first run."""

import uuid
from itertools import cycle

import pytest
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from dostavka import RecordsEvents, RetryAfter, operations
from dostavka.processors import Publish, source
from tests.faults.checks import drained
from tests.isolation.support import on_stacks
from tests.stacks import STACKS
from tests.waiting import until
from tests.with_django.models import Account
from tests.with_django.stack import Django
from tests.world import Other, Step, World


def forget_everything(world, service):
    """As the restore of a backup from before its first message would."""
    drained(world, service, "inbox")
    drained(world, service, "outbox")
    for table in ("dostavka_receipts", "dostavka_sent", "effects"):
        world.query(service, f"DELETE FROM {table}")


def test_after_a_restore_subscribers_take_no_message_twice_and_miss_none_that_differs(rabbitmq, new_world):
    world = new_world(rabbitmq)
    shop, catalog, search = world.service("shop"), world.service("catalog"), world.subscriber("search", Other)
    run = 1

    @world.on(catalog, Step)
    def handle(step, ctx, work):
        ctx.publish_many([Other(key="a", n=0), Other(key="a", n=0)])
        ctx.publish(Other(key="a", n=run))

    world.start(search, catalog, shop)
    world.publish(shop, Step(key="a", n=0))
    world.expect(search, {"a": [0, 0, 1]})

    forget_everything(world, catalog)
    run = 2
    operations.fill(catalog, "catalog", shop)

    world.expect(search, {"a": [0, 0, 1, 2]}, timeout=10)


def ids_of_two_attempts(world, publish, **options):
    """Attempts and runs are alike to an id, and an attempt is quicker to repeat."""
    catalog, ids = world.service("catalog"), []

    @world.on(catalog, Step, **options)
    def handle(step, ctx, work):
        ids.append(publish(catalog, ctx, work))
        if len(ids) == 1:
            raise RetryAfter(0)

    world.start(catalog)
    world.publish(catalog, Step(key="a", n=0))
    until(lambda: len(ids) >= 2)
    return ids[:2]


@on_stacks(STACKS, always=["postgresql", "asyncpg", "django_sqlite"])
def test_the_service_gives_the_same_id_again_in_the_handlers_transaction(stack, namespace, new_database):
    world = World(stack, None, namespace, new_database)

    with world.cleanup:
        first, second = ids_of_two_attempts(
            world, lambda service, ctx, work: work.publish(Other(key="a", n=0))
        )

    assert first == second
    assert uuid.UUID(first).version == 7


class Base(DeclarativeBase):
    pass


class Effect(RecordsEvents, Base):
    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)


def test_the_save_hook_gives_the_same_id_again(new_world):
    def publish(service, ctx, work):
        ctx.session.add(effect := Effect())
        return effect.record(Other(key="a", n=0))

    first, second = ids_of_two_attempts(new_world(None), publish)

    assert first == second


def test_djangos_save_hook_gives_the_same_id_again(namespace, new_database):
    world = World(Django("sqlite"), None, namespace, new_database)

    def publish(service, ctx, work):
        account = Account(name="a")
        account._state.db = service.database.alias
        return account.record(Other(key="a", n=0))

    with world.cleanup:
        first, second = ids_of_two_attempts(world, publish)

    assert first == second


@pytest.mark.chaos
def test_a_processor_gives_the_same_id_again(new_world):
    world = new_world(None)
    catalog, search = world.service("catalog"), world.subscriber("search", Other)
    source("echo", Step).map(lambda step: Other(key="a", n=step.n)).to(Publish()).attach(catalog)
    world.start(search, catalog)
    world.publish(catalog, Step(key="a", n=0))
    world.expect(search, {"a": [0]})
    drained(world, catalog, "outbox")

    world.query(catalog, "DELETE FROM dostavka_receipts WHERE type = 'test.step'")
    assert operations.fill(catalog, "echo", catalog).added == 1
    world.publish(catalog, Step(key="a", n=1))

    world.expect(search, {"a": [0, 1]}, timeout=10)


def test_a_batch_gives_the_same_ids_again_through_its_messages_contexts(new_world):
    def publish(service, ctx, work):
        return ctx.each[0].publish(Other(key="a", n=0)), ctx.publish(Other(key="a", n=0))

    first, second = ids_of_two_attempts(new_world(None), publish, batch=True)

    assert first[0] == second[0]
    assert len({first[0], first[1], second[1]}) == 3


def test_what_each_attempt_commits_in_a_transaction_of_its_own_is_a_new_message(new_world):
    def publish(service, ctx, work):
        with Session(service.database.engine) as session, session.begin():
            return service.publish(session, Other(key="a", n=0))

    first, second = ids_of_two_attempts(new_world(None), publish)

    assert first != second


@pytest.mark.parametrize("option", ["delay", "headers"])
def test_the_same_data_with_other_options_is_a_new_message(new_world, option):
    values = cycle([1, 2] if option == "delay" else [{"tenant": "a"}, {"tenant": "b"}])

    first, second = ids_of_two_attempts(
        new_world(None), lambda service, ctx, work: ctx.publish(Other(key="a", n=0), **{option: next(values)})
    )

    assert first != second


def echo(step, ctx, work):
    ctx.publish(Other(key="a", n=0))


def test_equal_messages_of_other_causes_handlers_and_subscriptions_all_count(new_world):
    world = new_world(None)
    catalog, search = world.service("catalog"), world.subscriber("search", Other)
    world.on(catalog, Step)(echo)
    world.on(catalog, Step)(lambda *arguments: echo(*arguments))
    world.on(catalog, Step, subscription="second")(echo)
    world.start(search, catalog)

    world.publish(catalog, Step(key="a", n=0), Step(key="a", n=0))

    world.expect(search, {"a": [0] * 6}, timeout=10)


def test_a_rebuild_publishes_everything_anew(new_world):
    """Or else a subscriber would take only what the new code has changed, and end on an old value."""
    world = new_world(None)
    catalog, search = world.service("catalog"), world.subscriber("search", Other)
    world.on(catalog, Step)(echo)
    world.start(search, catalog)
    world.publish(catalog, Step(key="a", n=0))
    world.expect(search, {"a": [0]})

    operations.fill(catalog, "catalog", catalog, rebuild=True)

    world.expect(search, {"a": [0, 0]}, timeout=10)


def test_an_id_that_is_used_again_after_its_receipt_has_expired_causes_new_messages(new_world):
    world = new_world(None)
    catalog, search = world.service("catalog"), world.subscriber("search", Other)
    world.on(catalog, Step)(echo)
    world.start(search, catalog)

    for effects in ([0], [0, 0]):
        world.query(catalog, "DELETE FROM dostavka_receipts WHERE id = 'daily-report'")
        with world.transaction(catalog) as work:
            work.publish(Step(key="a", n=0), id="daily-report")
        world.expect(search, {"a": effects}, timeout=10)
