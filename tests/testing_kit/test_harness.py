import json
from datetime import timedelta

import pytest
from sqlalchemy import create_engine
from sqlalchemy.exc import IntegrityError

from dostavka import Command, Envelope, Event, Refusal, Reject, Retry, Service, operations
from dostavka.errors import ConfigurationError, ContractError, TransactionError
from dostavka.processors import Publish, source
from dostavka.testing import Harness
from dostavka.testing import harness as harness_module
from tests.testing_kit.conftest import effects, keep, publish
from tests.world import Other, Step, steps

ONE = Step(key="a", n=1)


class Charge(Command, type="test.charge", owner="billing"):
    amount: int


class Legacy(
    Event, type="legacy", exchange="theirs", envelope=Envelope(source="erp", id=Envelope.MESSAGE_ID)
):
    key: str
    n: int


@pytest.fixture
def shop(new_service):
    return new_service("shop")


def test_a_drain_follows_commands_answers_and_foreign_formats(shop, new_service):
    billing, answers = new_service("billing", namespace="dostavka"), []
    shop.on(Step)(lambda event, ctx: ctx.send(Charge(amount=event.n)))
    shop.on(Refusal)(lambda event, ctx: answers.append(event.reason))
    shop.on(Legacy, subscription="erp")(keep)

    @billing.on(Charge)
    def charge(command, ctx):
        if command.amount > 1:
            ctx.refuse("too much")
        ctx.publish(Legacy(key="a", n=command.amount))

    with Harness(shop, billing) as harness:
        publish(shop, ONE, Step(key="a", n=2))
        harness.drain()
        assert [type(one) for one in harness.published()] == [Step, Step, Charge, Charge, Legacy, Refusal]
        assert harness.published(Legacy) == [Legacy(key="a", n=1)]
    assert (answers, effects(shop)) == (["too much"], [1])


def test_another_namespace_hears_nothing(shop, new_service):
    other = new_service("other", namespace="elsewhere")
    other.on(Step)(keep)
    with Harness(shop, other) as harness:
        publish(shop, ONE)
        harness.drain()
        assert (harness.published(), effects(other)) == ([ONE], [])


def test_a_backlog_is_drained_in_order(shop):
    shop.on(Step)(keep)
    with Harness(shop) as harness:
        publish(shop, *steps(1, 1200)[0])
        harness.drain()
    assert effects(shop) == list(range(1200))


def test_retries_wait_for_the_clock_and_end_in_a_dead_letter_that_can_be_replayed(shop):
    broken = ValueError("broken")

    @shop.on(Step, retry=Retry(attempts=4, delay=0.01, factor=10))
    def handle(event, ctx):
        if broken and event.n == 1:
            raise broken
        keep(event, ctx)

    with Harness(shop) as harness:
        message_id = harness.deliver(ONE)
        harness.deliver(Step(key="a", n=2))
        with pytest.raises(ValueError, match="raising=False"):
            harness.drain()
        harness.drain()
        harness.advance(0.005)
        assert len(harness.failures) == 1
        harness.advance(timedelta(days=400), raising=False)
        assert [(one.attempt, one.dead) for one in harness.failures] == [(n, n == 4) for n in (1, 2, 3, 4)]
        (letter,) = harness.dead_letters()
        assert (letter.id, letter.key, letter.subscription, letter.error) == (message_id, "a", "shop", broken)
        assert effects(shop) == []

        broken = None
        operations.replay(shop, operations.ALL)
        harness.drain()
        assert (effects(shop), harness.dead_letters()) == ([1, 2], [])


def test_an_outage_that_trips_the_subscription_ends_too(shop):
    down = True

    @shop.on(Step)
    def handle(event, ctx):
        if down:
            raise OSError
        keep(event, ctx)

    with Harness(shop) as harness:
        publish(shop, *steps(25, 1)[0])
        harness.advance(3, raising=False)
        assert operations.status(shop).subscriptions[0].tripped_at
        down = False
        harness.advance(60)
    assert len(effects(shop)) == 25


def test_only_the_guilty_message_of_a_batch_fails(shop):
    @shop.on_batch(Step)
    def handle(events, ctx):
        if any(event.key == "k2" for event in events):
            raise Reject("no")

    with Harness(shop) as harness:
        publish(shop, *steps(5, 1)[0])
        with pytest.raises(Reject):
            harness.drain()
        assert [(one.key, one.reason) for one in harness.failures] == [("k2", "rejected")]


def test_an_error_of_the_commit_is_raised(shop):
    with shop.database.engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA foreign_keys = ON")
        connection.exec_driver_sql(
            "CREATE TABLE t (id PRIMARY KEY, up REFERENCES t DEFERRABLE INITIALLY DEFERRED)"
        )
    shop.on(Step)(lambda event, ctx: ctx.session.connection().exec_driver_sql("INSERT INTO t VALUES (1, 2)"))
    with Harness(shop) as harness:
        harness.deliver(ONE)
        with pytest.raises(IntegrityError, match="FOREIGN KEY") as raised:
            harness.drain()
        assert raised.value.statement is None, "no statement of the handler failed"


def test_bytes_are_read_as_intake_reads_them(shop):
    shop.on(Step)(keep)
    shop.on(Legacy, subscription="erp")(keep)
    event = {
        "specversion": "1.0",
        "id": "1",
        "source": "go",
        "type": "test.step",
        "data": {"key": "a", "n": 1},
    }
    with Harness(shop) as harness:
        for _ in range(2):
            harness.deliver(json.dumps(event).encode(), properties={"routing_key": "test.step"})
        harness.deliver(b'{"key": "a", "n": 2}', to="erp", id="7")
        harness.drain()
        assert (effects(shop), harness.published()) == ([1, 2], [])

        harness.deliver(b"\xff", to="shop")
        harness.deliver(json.dumps(event | {"id": "2", "schemaversion": 9}).encode(), to="shop")
        with pytest.raises(ContractError):
            harness.drain()
        assert [one.reason for one in harness.dead_letters()] == ["unreadable", "contract"]


def test_a_processor_times_out_alike_in_every_test(shop):
    def on_event(event, ctx):
        ctx.state = event.n
        ctx.set_timer("late", after=900)

    def on_timer(name, ctx):
        yield Other(key=ctx.key, n=ctx.state)

    source("saga", Step).stateful(int, on_event, on_timer=on_timer).to(Publish()).attach(shop)
    shop.on(Other)(lambda event, ctx: event.n < 5 and ctx.publish(Other(key="b", n=5), delay=100))
    for hostile in (False, True):
        with Harness(shop, hostile=hostile) as harness:
            harness.deliver(ONE)
            harness.advance(899)
            assert harness.published() == []
            harness.advance(111)
            assert harness.published() == [Other(key="a", n=1), Other(key="b", n=5)]


def test_at_counts_by_the_harness_clock(shop):
    with Harness(shop) as harness:
        harness.advance(50)
        publish(shop, ONE, at=harness.now + timedelta(hours=1))
        harness.advance(3599)
        assert harness.published() == []
        harness.advance(1)
        assert harness.published() == [ONE]


def test_hostile_mode_exposes_an_effect_that_repeats_and_names_its_seed(shop):
    mails, charges = [], set()

    @shop.on(Step)
    def handle(event, ctx):
        mails.append(event.n)
        charges.add(ctx.idempotency_key)
        keep(event, ctx)

    def scenario(**options):
        mails.clear()
        with Harness(shop, **options) as harness:
            publish(shop, *steps(1, 8)[0])
            harness.drain()
            assert mails == list(range(8))

    scenario()
    seen = []
    for seed in (5, 5, 6):
        with pytest.raises(AssertionError, match=f"seed={seed}"):
            scenario(hostile=True, seed=seed)
        seen.append(sorted(mails))
    assert seen[0] == seen[1] != seen[2]
    assert (effects(shop), len(charges)) == (4 * list(range(8)), 4 * 8)


def test_hostile_duplicates_expose_an_id_that_is_not_stable(shop):
    numbers = iter(range(100))

    class Shaky(Event, type="shaky", envelope=Envelope(source="erp", id=lambda *_: next(numbers))):
        key: str
        n: int

    shop.on(Shaky)(keep)
    for seed in range(4):
        with Harness(shop, hostile=True, seed=seed) as harness:
            harness.deliver(b'{"key": "a", "n": %d}' % seed)
            harness.drain()
    assert effects(shop) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_everything_is_restored_after_an_error(shop):
    shop.on(Step)(keep)
    owners = shop, shop.database, shop.database.dialect, shop.subscription()
    before = [dict(vars(one)) for one in owners]
    with pytest.raises(KeyError), Harness(shop) as harness:
        harness.advance(5)
        raise KeyError
    assert [vars(one) for one in owners] == before


@pytest.mark.parametrize("static", [True, False])
def test_an_open_transaction_in_memory_is_not_committed(shop, static):
    service = shop if static else Service("shop", database=create_engine("sqlite://"))
    with Harness(service) as harness:
        with service.database.engine.connect() as connection:
            service.publish(connection, ONE)
            with pytest.raises(TransactionError, match="commit it or roll it back"):
                harness.published()
        assert harness.published() == []
    service.database.engine.dispose()


def test_an_endless_chain_is_named(shop, monkeypatch):
    monkeypatch.setattr(harness_module, "MAX_ROUNDS", 5)
    shop.on(Step)(lambda event, ctx: ctx.publish(event))
    with Harness(shop) as harness:
        harness.deliver(ONE)
        with pytest.raises(AssertionError, match=r"loop among test\.step"):
            harness.drain()


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda harness, shop: harness.deliver(Other(key="a", n=1)), "takes 'test.other'"),
        (lambda harness, shop: harness.deliver(ONE, to="nobody"), "it has shop, audit"),
        (lambda harness, shop: harness.deliver(b"{}"), "give to="),
        (lambda harness, shop: harness.deliver("{}"), "or bytes, not str"),
        (lambda harness, shop: harness.advance(-1), "at least 0"),
        (lambda harness, shop: harness.published(shop), "contract's class"),
        (lambda harness, shop: harness.published(by="shop"), "one of the harness's services"),
        (lambda harness, shop: Harness(shop).__enter__(), "in a harness already"),
        (lambda harness, shop: Harness(shop).drain(), "not open"),
        (lambda harness, shop: Harness(shop, seed=1), "hostile=True"),
        (
            lambda harness, shop: (shop.on(Step, subscription="late")(keep), harness.drain()),
            "before the harness",
        ),
    ],
)
def test_misuse_is_explained(shop, misuse, advice):
    shop.on(Step)(keep)
    shop.on(Step, subscription="audit")(keep)
    with Harness(shop) as harness, pytest.raises(ConfigurationError, match=advice):
        misuse(harness, shop)
    assert {one.namespace for one in shop.handled} == {"dostavka"}


def test_a_running_service_is_refused(new_database):
    service = Service("shop", database=new_database("sqlite"))
    service.setup()
    with service.start(), pytest.raises(ConfigurationError, match="is running"):
        Harness(service).__enter__()
