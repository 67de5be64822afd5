"""Types that a subscription has no contract for: skipped, or given to a pattern."""

import json

import pytest

from dostavka import Envelope, Event, Raw, Retry, envelopes, operations
from dostavka.errors import ConfigurationError, ContractError
from dostavka.operations import ALL
from dostavka.testing import Harness
from tests.stacks import Blocking, Work
from tests.waiting import until
from tests.world import Other, Step, World, record


class AnyStep(Event, type="test.step", key="key", routing_key="test.*"):
    key: str
    n: int
    note: str = ""


class StepV2(Step, version=2):
    pass


@pytest.fixture(params=["broker", "postgresql", "mysql", "sqlite"])
def anywhere(request, namespace, new_database):
    """Through the broker, and through each database alone."""
    broker = request.getfixturevalue("rabbitmq") if request.param == "broker" else None
    world = World(Blocking("postgresql" if broker else request.param), broker, namespace, new_database)
    with world.cleanup:
        yield world


def dropped(service):
    return operations.status(service).subscriptions[0].dropped


def test_other_types_are_counted_and_hold_no_key_but_an_unknown_version_is_kept(anywhere):
    shop, catalog = anywhere.service("shop"), anywhere.subscriber("catalog", AnyStep)
    catalog.subscription(other_types="skip")
    anywhere.start(shop, catalog)
    events = Other(key="a", n=9), Step(key="a", n=0), Other(key="a", n=9), Step(key="a", n=1)
    anywhere.publish(shop, *events, StepV2(key="b", n=0))
    anywhere.expect(catalog, {"a": [0, 1]})
    anywhere.wait_dead(catalog)
    assert "unknown version 2" in operations.dead_letters(catalog)[0].error
    until(lambda: dropped(catalog) == 2)


def test_a_replay_drops_what_was_kept_before_skipping_was_turned_on(world):
    shop, catalog = world.service("shop"), world.subscriber("catalog", AnyStep)
    world.start(shop, catalog)
    world.publish(shop, Other(key="a", n=9), Step(key="a", n=0))
    world.wait_dead(catalog)
    catalog.subscription(other_types="skip")
    operations.replay(catalog, ALL)
    world.expect(catalog, {"a": [0]})
    assert dropped(catalog) == 1


def test_a_pattern_gets_the_other_types_in_their_keys_order(anywhere):
    shop, audit = anywhere.service("shop"), anywhere.subscriber("audit")

    @anywhere.on(audit, Raw.matching("test.#"))
    def record_raw(message, ctx, work):
        assert (message.type, message.version) == ("test.other", 1)
        record(Other(**message.data), ctx, work)

    anywhere.start(shop, audit)
    anywhere.publish(shop, *((Step, Other)[n % 2](key="a", n=n) for n in range(6)))
    anywhere.expect(audit, {"a": list(range(6))})


def record_after_a_failure(message, ctx):
    """Each key's first message fails once. Only its key keeps the later ones from overtaking the retry."""
    if message.data["n"] == 0 and ctx.attempt == 1:
        raise ConnectionError
    record(Other(key=message.data["key"], n=message.data["n"]), ctx, Work(ctx.service, ctx.session))


ERP = Envelope(source="erp", id="id", type="type", data="data")


class Moved(Event, type="test.moved", key="key", envelope=ERP):
    key: str
    n: int


def of_three_types():
    return [(Step, Other, Moved)[n % 3](key=key, n=n) for n in range(6) for key in "ab"]


def test_on_any_keeps_each_keys_order_through_a_retry(anywhere):
    shop, audit = anywhere.service("shop"), anywhere.service("audit")
    audit.on_any("test.moved", envelope=ERP, retry=Retry(delay=0.2))(record_after_a_failure)
    audit.on_any("test.*", retry=Retry(delay=0.2))(record_after_a_failure)
    anywhere.start(shop, audit)
    anywhere.publish(shop, *of_three_types())
    anywhere.expect(audit, {key: list(range(6)) for key in "ab"})


def test_on_any_keeps_that_order_in_the_harness(new_database):
    world = World(Blocking("sqlite"), None, "shop", new_database)
    with world.cleanup:
        shop, audit = world.service("shop"), world.service("audit")
        audit.on_any("test.moved", envelope=ERP)(record_after_a_failure)
        audit.on_any("test.*")(record_after_a_failure)
        with Harness(shop, audit) as harness:
            world.publish(shop, *of_three_types())
            harness.advance(60, raising=False)
        assert world.effects(audit) == {key: list(range(6)) for key in "ab"}


@pytest.mark.parametrize("envelope", [None, ERP], ids=["cloudevents", "envelope"])
def test_on_any_orders_another_systems_messages_by_a_place_in_their_body(world, peer, envelope):
    audit = world.service("audit")
    audit.on_any("test.*", envelope=envelope, key="data.key", retry=Retry(delay=0.2))(record_after_a_failure)
    world.start(audit)
    attributes = {} if envelope else {"specversion": "1.0", "source": "erp"}
    for n in range(4):
        body = {**attributes, "id": str(n), "type": f"test.kind{n}", "data": {"key": "a", "n": n}}
        peer.send(world.namespace, body["type"], body)
    world.expect(audit, {"a": [0, 1, 2, 3]})


@pytest.mark.parametrize("pattern", ["#", "#.paid", "*.*.*", "to.#"])
def test_a_pattern_that_could_take_a_waiting_command_is_refused(world, pattern):
    audit = world.service("audit")
    with pytest.raises(ConfigurationError, match="routing keys of commands"):
        audit.on_any(pattern)(lambda message, ctx: None)
    audit.on_any(pattern, exchange="erp")(lambda message, ctx: None)


def test_wrong_options_name_their_fix(world):
    shop = world.service("shop")
    with pytest.raises(ConfigurationError, match='"keep" or "skip"'):
        shop.subscription(other_types="ignore")
    with pytest.raises(ConfigurationError, match="patterns of queue names"):
        shop.subscription(reply_to=True)
    with pytest.raises(ContractError, match="no pattern"):
        shop.on_any("order*")
    with (
        pytest.raises(ContractError, match="correlation_id= holds a control"),
        world.transaction(shop) as work,
    ):
        work.publish(Step(key="a", n=0), correlation_id="a\nb")


def test_the_harness_delivers_webhooks_and_skips_as_intake_does(world):
    class Charged(Event, type="charge.succeeded", key="id", envelope=envelopes.stripe()):
        id: str

    service, heard = world.service("billing"), []
    service.subscription(other_types="skip")
    service.on(Charged)(lambda charge, ctx: heard.append(charge))
    with Harness(service) as harness:
        harness.deliver(json.dumps({"id": "evt_1", "type": "charge.updated"}).encode())
        harness.deliver(Charged(id="ch_1"))
        harness.drain()
    assert heard == [Charged(id="ch_1")]
