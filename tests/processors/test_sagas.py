"""What a saga's step knows, and how answers and timeouts find it. The conformance suite has every stack."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import create_model
from sqlalchemy import text

from dostavka import Command, Envelope, Event, Refusal, Retry, operations
from dostavka.errors import ConfigurationError
from dostavka.processors import Publish, source
from dostavka.testing import Harness
from dostavka.transports.answers import RETURNED_KEY
from tests.docs import DOCS
from tests.isolation.support import Effect
from tests.processors.support import Reading, piped, reading, readings
from tests.stacks import Blocking
from tests.testing_kit.conftest import UNREACHABLE
from tests.world import Other, Step, World


class Ask(Command, type="saga.ask", owner="catalog", envelope=Envelope(source="erp", id="id")):
    refused: bool = False


class Told(Event, type="saga.told"):
    pass


@pytest.fixture
def world(new_database):
    world = World(Blocking("sqlite"), UNREACHABLE, "shop", new_database)
    with world.cleanup:
        yield world


def owner(world, **options):
    catalog = world.service("catalog", **options)
    catalog.on(Ask)(lambda command, ctx: ctx.refuse("no") if command.refused else ctx.reply(Told()))
    return catalog


def asking(heard):
    """A step that yields one command of each kind for a `Reading`, and notes their answers in its state."""

    def step(event, ctx):
        if isinstance(event, Reading):
            return [Ask(), Ask(refused=True)]
        assert ctx.command_id is not None
        ctx.state = sorted([*(ctx.state or []), type(event).__name__])
        heard[ctx.key] = ctx.state
        return []

    return step


@pytest.mark.parametrize("changes_of_key", [0, 1, 2])
def test_keyless_answers_reach_only_the_step_and_key_that_yielded_their_commands(world, changes_of_key):
    shop, catalog, heard, heard_by_other = world.service("shop"), owner(world), {}, {}
    stream = source("saga", Reading, Told, Refusal)
    for _ in range(changes_of_key):
        stream = stream.key_by(lambda event: event.group)  # an answer has no such field
    # With a timer, values wait for their turn after a change of key. No timer can follow a second one.
    on_timer = (lambda name, ctx: None) if changes_of_key < 2 else None
    stream = stream.stateful(list[str], asking(heard), on_timer=on_timer)
    stream.to(Publish()).attach(shop)
    source("other", Step, Told, Refusal).stateful(list[str], asking(heard_by_other)).to().attach(shop)

    with Harness(shop, catalog, hostile=True, seed=1) as harness:
        world.publish(shop, reading("a", 0, group="g"), reading("b", 0, group="h"))
        harness.advance(60 if changes_of_key else 0)
    assert heard == {key: ["Refusal", "Told"] for key in ("gh" if changes_of_key else "ab")}
    assert heard_by_other == {}


def test_a_timeout_continues_the_chain_that_set_it_whichever_message_fires_it(world):
    shop = world.service("shop", propagate_headers=["tenant", "request"])
    heard = {}

    def start(event, ctx):
        if event.what == "open":
            ctx.set_timer("limit", after=600)

    def give_up(name, ctx):
        ctx.publish(Other(key=f"{ctx.key} published for {ctx.headers['tenant']}", n=0))
        yield Other(key=f"{ctx.key} yielded", n=0)

    readings().stateful(int, start, on_timer=give_up).to(Publish()).attach(shop)
    shop.on(Other)(lambda event, ctx: heard.update({event.key: (ctx.correlation_id, dict(ctx.headers))}))
    with Harness(shop) as harness:
        with world.transaction(shop) as work:
            work.publish(reading("quiet", 0, "open"), id="1", headers={"tenant": "acme", "other": "x"})
            work.publish(reading("busy", 0, "open"), id="2", headers={"tenant": "zenith"})
            work.publish(reading("busy", 700), headers={"request": "7"})
        harness.advance(700)
    assert heard == {
        "quiet published for acme": ("1", {"tenant": "acme"}),
        "quiet yielded": ("1", {"tenant": "acme"}),
        "busy published for zenith": ("2", {"tenant": "zenith"}),
        "busy yielded": ("2", {"tenant": "zenith"}),
    }


@pytest.mark.parametrize("changes_key", [False, True])
def test_every_call_has_an_idempotency_key_that_a_retry_repeats(world, changes_key):
    shop, keys = world.service("shop"), {}

    def note(call, ctx):
        is_first_try = call not in keys
        keys.setdefault(call, set()).add(ctx.idempotency_key)
        ctx.session.execute(text("INSERT INTO effects VALUES (NULL, 'shop', :call, 0)"), {"call": call})
        if is_first_try:
            raise ConnectionError

    def on_word(word, ctx):
        note(word, ctx)
        ctx.set_timer(f"after {word}", after=10)

    words = readings().flat_map(lambda event: event.what.split())
    stream = (words.key_by(len) if changes_key else words).stateful(int, on_word, on_timer=note)
    stream.to().attach(shop, retry=Retry(attempts=20, delay=1))
    with Harness(shop) as harness:
        world.publish(shop, reading("a", 0, "x y"), reading("a", 50, "z"))
        harness.advance(3000, raising=False)

    assert world.effects(shop) == {call: [0] for call in ("x", "y", "z", "after x", "after y", "after z")}
    assert {len(tried) for tried in keys.values()} == {1}
    assert len(set.union(*keys.values())) == 6


def test_a_timer_that_the_last_release_stored_still_fires(world):
    shop, keys = world.service("shop"), []
    stream = readings().stateful(
        int,
        lambda event, ctx: ctx.set_timer("limit", after=10),
        on_timer=lambda name, ctx: keys.append(ctx.idempotency_key),
    )
    stream.to().attach(shop)
    with Harness(shop) as harness:
        world.publish(shop, reading("a", 0), reading("b", 0))
        harness.drain()
        assert (
            world.query(shop, "UPDATE dostavka_states SET pending = json_remove(pending, '$.triggers')") == 2
        )
        harness.advance(60)
    assert len(set(keys)) == 2


def test_a_refusal_needs_none_of_the_fields_that_time_reads(world):
    shop, catalog, heard = world.service("shop"), owner(world), {}
    stream = source("saga", Reading, Refusal, time=lambda event: event.at)
    stream.stateful(list[str], asking(heard), on_timer=lambda name, ctx: None).to(Publish()).attach(shop)
    with Harness(shop, catalog) as harness:
        world.publish(shop, Reading(key="a", at=datetime.now(UTC)))
        with world.transaction(shop) as work:
            work.call("send", Ask(refused=True))
        harness.drain()
    assert heard == {"a": ["Refusal"]}


@pytest.mark.parametrize("header", ["", "[", "7", '["x"]', '["NAME",-1,"a"]', '["NAME",0,""]', "[" * 5000])
def test_a_malformed_return_key_is_ignored(world, header):
    shop, keys = world.service("shop"), []
    source("saga", Step).stateful(int, lambda event, ctx: keys.append(ctx.key)).to().attach(shop)
    with Harness(shop) as harness:
        headers = {RETURNED_KEY: header.replace("NAME", shop.subscription("saga").lasting_name)}
        harness.deliver(Step(key="own", n=0), properties={"headers": headers})
        harness.drain()
    assert keys == ["own"]


def test_an_answer_finds_a_saga_that_was_renamed_while_it_was_on_its_way(new_database, namespace):
    world, heard = World(Blocking("sqlite"), None, namespace, new_database), {}

    def shop_with(name):
        shop = world.service("shop")
        stream = source(name, Reading, Told, Refusal)
        stream.stateful(list[str], asking(heard), on_timer=lambda name, ctx: None).to(Publish()).attach(shop)
        return shop

    with world.cleanup:
        old, new, catalog = shop_with("old"), shop_with("new"), owner(world)
        with world.start(old):
            [first] = world.publish(old, Reading(key="a", at=datetime.now(UTC) + timedelta(hours=1)))
            operations.settled(first, old, timeout=30)
        operations.rename(new, "old", "new")
        world.start(new, catalog)
        operations.settled(first, new, catalog, timeout=30)
    assert heard == {"a": ["Refusal", "Told"]}


def test_a_step_may_take_a_role_that_cannot_write_the_librarys_tables(new_world):
    world = new_world()
    shop = world.service("shop")

    def step(event, ctx):
        ctx.session.execute(text("SET LOCAL ROLE pg_monitor"))
        ctx.state = ctx.publish(Other(key="a", n=0))

    saga = source("saga", Step).stateful(str, step).to().attach(shop)
    with Harness(shop) as harness:
        world.publish(shop, Step(key="a", n=0))
        harness.drain()
        assert saga.state(str, "a") and harness.published(Other)


def test_a_file_has_idempotency_keys_and_no_session():
    events = [reading("a", 0), reading("a", 1)]
    assert len(set(piped(readings().stateful(int, lambda event, ctx: [ctx.idempotency_key]), events))) == 2
    assert "Harness" in piped(readings().stateful(int, lambda event, ctx: [ctx.session]), events, "error")[0]


def test_a_processor_that_starts_now_takes_a_delayed_event_that_falls_due_later(new_database, namespace):
    world, heard = World(Blocking("sqlite"), None, namespace, new_database), []
    with world.cleanup:
        shop, catalog = world.service("shop"), world.service("catalog")
        stream = source("saga", Step).key_by(lambda event: "all")
        stream.stateful(int, lambda event, ctx: heard.append(event.n)).to().attach(catalog, start="now")
        shop.setup()
        with world.transaction(shop) as work:
            ids = [work.publish(Step(key="a", n=0)), work.publish(Step(key="a", n=1), delay=3600)]
        catalog.setup()
        shop.database.dialect.advance(3600)
        world.start(shop, catalog)
        for message_id in ids:
            operations.settled(message_id, shop, catalog, timeout=30)
        assert heard == [1]
        with pytest.raises(ConfigurationError, match='"earliest" or "now"'):
            catalog.subscription("saga", start="today")


def test_the_manuals_saga_pays_compensates_and_times_out(world):
    names = {}
    for name in ("ReserveStock", "Charge", "ReleaseStock", "Refund"):
        names[name] = contract(Command, name, owner="catalog", key="order_id")
    names |= {"OrderPlaced": contract(Event, "OrderPlaced", key="order_id")}
    names |= {name: contract(Event, name) for name in ("StockReserved", "Charged")}
    shop, catalog = world.service("shop"), world.service("catalog")
    code = re.search(r"```python\n(.*?)```", (DOCS / "how-to/saga.md").read_text(), re.DOTALL)[1]
    row = lambda order_id, outcome: Effect(subscription="shop", effect_key=f"{order_id}: {outcome}", n=0)  # noqa: E731
    exec(code, {**names, "service": shop, "OrderOutcome": row})
    catalog.on(names["ReserveStock"])(lambda command, ctx: ctx.reply(names["StockReserved"]()))

    @catalog.on(names["Charge"], retry=Retry(delay=1300, max_delay=1300))
    def charge(command, ctx):
        if command.order_id == "poor":
            ctx.refuse("declined")
        if command.order_id == "slow" and ctx.attempt == 1:
            raise ConnectionError
        ctx.reply(names["Charged"]())

    with Harness(shop, catalog) as harness:
        world.publish(shop, *(names["OrderPlaced"](order_id=key) for key in ("good", "poor", "slow")))
        harness.advance(2000, raising=False)
        assert set(world.effects(shop)) == {"good: paid", "poor: declined", "slow: timed out"}
        assert [one.order_id for one in harness.published(names["ReleaseStock"])] == ["poor", "slow"]
        assert [one.order_id for one in harness.published(names["Refund"])] == ["slow"]


def contract(kind, name, **keywords):
    keywords["type"] = f"manual.{name}"
    return create_model(name, __base__=kind, __cls_kwargs__=keywords, order_id=(str, ""), sku=(str, ""))
