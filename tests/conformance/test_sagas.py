"""A saga whose answers have other keys than its own, or none."""

from dostavka import Command, Event, Refusal, operations
from dostavka.processors import source
from tests.conformance.conftest import mostly_in_chaos
from tests.stacks import Work
from tests.with_django.stack import DJANGO, DjangoWork
from tests.world import Step, record


class Started(Event, type="saga.started", key="order", key_space="orders"):
    order: str


class Hold(Command, type="saga.hold", owner="catalog", key="sku"):
    sku: str


class Held(Event, type="saga.held", key="sku"):
    sku: str


class Pay(Command, type="saga.pay", owner="catalog"):
    cents: int


@mostly_in_chaos
def test_replies_and_refusals_return_to_the_key_that_asked(world):
    shop, catalog = world.service("shop"), world.service("catalog")
    world.on(catalog, Hold)(lambda command, ctx, work: ctx.reply(Held(sku=command.sku)))
    world.on(catalog, Pay)(lambda command, ctx, work: ctx.refuse("declined"))
    other_subscribers_keys = []
    world.on(shop, Held)(lambda event, ctx, work: other_subscribers_keys.append(ctx.key))

    def checkout(event, ctx):
        """Its state is the id of the command that it waits for."""
        assert ctx.command_id == ctx.state
        number = (Started, Held, Refusal).index(type(event))
        work = DjangoWork(shop) if world.stack in DJANGO else Work(shop, ctx.session)
        work.execute(
            "INSERT INTO effects (subscription, effect_key, n) VALUES ('shop', :key, :n)",
            key=ctx.key,
            n=number,
        )
        ctx.state = ctx.send((Hold(sku="A-1"), Pay(cents=5))[number]) if number < 2 else None

    saga = source("checkout", Started, Held, Refusal).stateful(str, checkout).to().attach(shop)
    world.start(shop, catalog)
    with world.transaction(shop) as work:
        not_the_sagas = work.call("send", Pay(cents=1))
    for message_id in [not_the_sagas, *world.publish(shop, Started(order="1"), Started(order="é 2"))]:
        operations.settled(message_id, shop, catalog, timeout=30)

    assert world.effects(shop) == {"1": [0, 1, 2], "é 2": [0, 1, 2]}
    assert other_subscribers_keys == ["A-1", "A-1"]
    assert saga.state(str, "1") is None


@mostly_in_chaos
def test_a_subscription_that_starts_now_passes_over_older_events_and_no_command(world):
    shop, catalog = world.service("shop"), world.subscriber("catalog")
    world.on(catalog, Pay)(lambda command, ctx, work: record(Step(key="paid", n=command.cents), ctx, work))
    catalog.subscription(start="now")
    shop.setup()
    world.publish(shop, Step(key="a", n=0), Step(key="b", n=0))
    with world.transaction(shop) as work:
        work.call("send", Pay(cents=5))
    catalog.setup()
    world.publish(shop, Step(key="a", n=1))
    world.start(shop, catalog)
    world.expect(catalog, {"a": [1], "paid": [5]})
