"""Commands and their answers, as CloudEvents and in an envelope."""

from types import SimpleNamespace

import pytest

from dostavka import Command, Envelope, Event, Refusal, Retention
from dostavka.errors import ConfigurationError, ContractError
from dostavka.store.records import State
from tests.waiting import until
from tests.world import Step, record


def contracts(envelope=None, owner="catalog"):
    class Take(Command, type="take", owner=owner, key="key", envelope=envelope):
        key: str
        n: int

    class Taken(Event, type="taken", key="key", envelope=envelope):
        key: str
        n: int

    return SimpleNamespace(Take=Take, Taken=Taken)


PLAIN, SHAPED = contracts(), contracts(Envelope(source="erp", id="id", type="type"))
both_forms = pytest.mark.parametrize("form", [PLAIN, SHAPED], ids=["cloudevent", "envelope"])


def send(world, service, command, **options):
    with world.transaction(service) as work:
        return work.call("send", command, **options)


def test_publishing_a_command_sending_an_event_or_handling_anothers_is_an_error(world):
    shop = world.service("shop")
    shop.setup()
    with world.transaction(shop) as work:
        with pytest.raises(ContractError, match="use send"):
            work.publish(PLAIN.Take(key="a", n=0))
        with pytest.raises(ContractError, match="use publish"):
            work.call("send", Step(key="a", n=0))
    assert world.count(shop, "outbox") == 0
    with pytest.raises(ConfigurationError, match="belongs to catalog"):
        shop.on(PLAIN.Take)


def test_only_the_named_owner_gets_a_command(world):
    theirs = contracts(owner="audit")
    shop, catalog = world.service("shop"), world.subscriber("catalog", PLAIN.Take)
    audit = world.subscriber("audit", theirs.Take)
    world.start(catalog, audit, shop)
    for n, form in enumerate([PLAIN, theirs, PLAIN, theirs]):
        send(world, shop, form.Take(key="a", n=n))
    world.expect(catalog, {"a": [0, 2]})
    world.expect(audit, {"a": [1, 3]})


def test_a_command_outlives_the_events_that_expire_unrouted(world):
    shop = world.service("shop", retention=Retention(unrouted=3600))
    with world.start(shop):
        world.publish(shop, Step(key="a", n=0))
        send(world, shop, PLAIN.Take(key="a", n=1))
        until(lambda: world.count(shop, "outbox", State.UNROUTED) == 2)
    world.query(shop, "UPDATE dostavka_outbox SET created_at = created_at - 1e9")
    world.start(shop)
    until(lambda: world.count(shop, "outbox") == 1)
    catalog = world.subscriber("catalog", PLAIN.Take, Step)
    world.start(catalog)
    world.expect(catalog, {"a": [1]})


def answering(world, form):
    catalog = world.service("catalog")

    @world.on(catalog, form.Take)
    def take(command, ctx, work):
        record(command, ctx, work)
        if command.n < 0:
            ctx.refuse("sold out")
        ctx.reply(form.Taken(key=command.key, n=command.n))

    return catalog


def asking(world, name, form):
    service, heard = world.service(name), []
    service.on(form.Taken, Refusal, group=1)(
        lambda answer, ctx: heard.append((ctx.command_id, getattr(answer, "reason", None) or answer.key))
    )
    world.start(service)
    return service, heard


def test_two_senders_that_choose_one_id_each_match_their_own_answer(world):
    (shop, to_shop), (depot, to_depot) = asking(world, "shop", PLAIN), asking(world, "depot", PLAIN)
    catalog = answering(world, PLAIN)
    world.start(catalog)
    send(world, shop, PLAIN.Take(key="shop", n=1), id="order-1")
    send(world, depot, PLAIN.Take(key="depot", n=-1), id="order-1")
    until(lambda: len(to_depot) == 2)
    send(world, shop, PLAIN.Take(key="last", n=2), id="order-2")
    until(lambda: ("order-2", "last") in to_shop and len(to_depot) == 3 and not world.count(shop, "inbox"))
    assert set(to_shop) == {("order-1", "shop"), ("order-2", "last")}
    assert set(to_depot) == {("order-1", "sold out"), (None, "shop"), (None, "last")}
    assert world.effects(catalog) == {"shop": [1], "last": [2]}


def test_an_envelopes_id_is_one_command_for_all_senders_and_each_hears_the_answer(world):
    senders = [asking(world, name, SHAPED) for name in ("shop", "depot")]
    catalog = answering(world, SHAPED)
    world.start(catalog)
    for service, _ in senders:
        send(world, service, SHAPED.Take(key="a", n=1), id="order-1")
        send(world, service, SHAPED.Take(key="a", n=-1), id="order-2")
        send(world, service, SHAPED.Take(key="a", n=2), id=service.name)
    until(lambda: all(len(heard) >= 4 for _, heard in senders))
    for _, heard in senders:
        assert sorted(heard) == [("depot", "a"), ("order-1", "a"), ("order-2", "sold out"), ("shop", "a")]
    assert world.effects(catalog) == {"a": [1, 2, 2]}


@both_forms
@pytest.mark.parametrize("chosen", [None, "request-7"])
def test_correlation_and_causation_follow_a_chain(world, form, chosen):
    shop, catalog, chain = world.service("shop"), world.service("catalog"), []

    @catalog.on(form.Take)
    def take(command, ctx):
        chain.append(ctx)
        if command.n:
            ctx.refuse("enough")
        ctx.reply(form.Taken(key="a", n=0))

    @shop.on(form.Taken, Refusal)
    def hear(answer, ctx):
        chain.append(ctx)
        if not isinstance(answer, Refusal):
            shop.send(ctx.session, form.Take(key="a", n=1))  # not through ctx, and still in the chain

    world.start(catalog, shop)
    first = send(world, shop, form.Take(key="a", n=0), correlation_id=chosen)
    until(lambda: len(chain) == 4)
    ids = [ctx.id for ctx in chain]
    assert ids[0] == first
    assert [ctx.correlation_id for ctx in chain] == [chosen or first] * 4
    assert [ctx.causation_id for ctx in chain] == [None, *ids[:3]]
    assert [ctx.command_id for ctx in chain] == [None, ids[0], None, ids[2]]


def test_a_refusal_in_a_batch_undoes_only_its_own_command(world):
    shop, heard = asking(world, "shop", PLAIN)
    catalog = world.service("catalog")

    @world.on(catalog, PLAIN.Take, batch=True)
    def take(commands, ctx, work):
        for one in ctx.each:
            record(one.message, ctx, work)
            if one.message.n == 2:
                one.refuse("sold out")
            one.reply(PLAIN.Taken(key="a", n=0))

    with world.transaction(shop) as work:
        for n in range(5):
            work.call("send", PLAIN.Take(key=f"k{n}", n=n), id=str(n))
    world.start(catalog)
    until(lambda: len(heard) >= 5)
    assert sorted(heard) == [("0", "a"), ("1", "a"), ("2", "sold out"), ("3", "a"), ("4", "a")]
    assert world.effects(catalog) == {f"k{n}": [n] for n in (0, 1, 3, 4)}
