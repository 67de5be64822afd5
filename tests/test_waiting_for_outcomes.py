"""`Service.answer` and `operations.settled`: their edges. The conformance suite runs them on every stack."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest

from dostavka import Command, Envelope, Event, Refusal, Reject, Retention, Retry, Service, operations
from dostavka.errors import ConfigurationError, ContractError, NoAnswer, SchemaError
from dostavka.handling.flusher import Flusher
from dostavka.runtime.retention import Cleaner
from dostavka.store import answers as kept_answers
from dostavka.testing import Harness
from dostavka.waiting.listener import Patience
from tests.servers import Proxy, RabbitMQ
from tests.stacks import Blocking
from tests.testing_kit.conftest import UNREACHABLE
from tests.waiting import until
from tests.world import Other, Step, World


class Quote(Command, type="test.quote", owner="catalog", key="key"):
    key: str
    n: int = 0


class Quoted(Event, type="test.quoted", key="key"):
    key: str
    n: int


ERP = Envelope(source="erp", id=Envelope.MESSAGE_ID, data="payload")


class Weigh(Command, type="test.weigh", owner="catalog", envelope=ERP):
    key: str


class Weighed(Event, type="test.weighed", envelope=ERP):
    grams: int


@pytest.fixture
def new_world(request, namespace, new_database):
    def create(dialect="sqlite", broker=None):
        broker = request.getfixturevalue("rabbitmq") if broker is True else broker
        world = World(Blocking(dialect), broker, namespace, new_database)
        request.addfinalizer(world.cleanup.close)
        return world

    return create


@pytest.fixture
def world(new_world):
    """For a harness. Each service has a database of its own."""
    return new_world(broker=UNREACHABLE)


def owner(world):
    catalog = world.service("catalog")

    @catalog.on(Quote)
    def quote(command, ctx):
        if command.n < 0:
            ctx.refuse("no price")
        ctx.reply(Quoted(key=command.key, n=command.n))

    catalog.on(Weigh)(lambda command, ctx: ctx.reply(Weighed(grams=5)))
    return catalog


def send(world, service, command, **options):
    with world.transaction(service) as work:
        return work.call("send", command, **options)


def test_an_answer_waits_at_the_broker_for_the_senders_next_relay_and_its_handler_gets_it_too(new_world):
    world = new_world("sqlite", broker=True)
    shop, catalog = world.subscriber("shop", Quoted), owner(world)
    catalog.setup()
    with world.start(shop):
        ids = [send(world, shop, command) for command in (Quote(key="a", n=7), Weigh(key="a"))]
        until(lambda: world.count(shop, "outbox") == 0)
    world.start(catalog)
    world.start(world.subscriber("shop", Quoted))

    assert [shop.answer(one, timeout=30) for one in ids] == [Quoted(key="a", n=7), Weighed(grams=5)]
    world.expect(shop, {"a": [7]})
    [reply] = operations.trace(ids[0], shop, catalog, by="id").messages[0].caused
    assert reply.type == "test.quoted"


def test_waiters_are_woken_and_share_their_looks(new_world, monkeypatch):
    world = new_world("postgresql")
    # With polling all but off, only a wake-up can end a wait before its timeout.
    monkeypatch.setattr(Patience, "_LISTENING", 120)
    looks, find = [], kept_answers.find
    monkeypatch.setattr(kept_answers, "find", lambda *arguments: looks.append(1) or find(*arguments))
    shop, catalog, may_go = world.service("shop"), owner(world), threading.Event()
    catalog.on(Quote)(lambda command, ctx: may_go.wait(60))
    world.start(shop, catalog)
    world.cleanup.callback(may_go.set)
    web_shop, web_catalog = world.service("shop"), world.service("catalog")
    with world.transaction(web_shop) as work:
        ids = [work.call("send", Quote(key="a", n=n)) for n in range(50)]

    async def all_answers():
        return await asyncio.gather(*(web_shop.answer_async(one, timeout=100) for one in ids))

    with ThreadPoolExecutor(2) as threads:
        answers = threads.submit(asyncio.run, all_answers())
        ends = threads.submit(operations.settled, ids[0], web_shop, web_catalog, timeout=100)
        until(lambda: web_shop.waiting.listener.is_listening and web_catalog.waiting.listener.is_listening)
        time.sleep(0.5)
        looks_while_idle = len(looks)
        may_go.set()
        assert [answer.n for answer in answers.result(30)] == list(range(50))
        assert [end.outcome for end in ends.result(30)] == ["handled"]
    assert looks_while_idle < 25


def test_a_wait_outlasts_a_lost_connection_and_an_outage_ends_in_a_timeout(new_world):
    world = new_world("postgresql")
    shop, catalog = world.service("shop"), owner(world)
    world.start(shop, catalog)
    with Proxy.to(world.url("shop")) as proxy:
        web = Service("shop", database=proxy.through(world.url("shop")), namespace=world.namespace)
        assert web.answer(send(world, shop, Quote(key="a", n=1)), timeout=30).n == 1
        proxy.cut()
        assert web.answer(send(world, shop, Quote(key="a", n=2)), timeout=30).n == 2
    with pytest.raises(NoAnswer, match="could be read"):
        web.answer("any", timeout=0.1)
    with pytest.raises(operations.Unsettled, match="cannot tell"):
        operations.settled("any", web, timeout=0.1)


def test_a_cancelled_wait_disturbs_no_other(new_world):
    world = new_world()
    shop, catalog = world.service("shop"), owner(world)
    world.start(shop)
    command_id = send(world, shop, Quote(key="a", n=1))

    async def wait_twice():
        cancelled, kept = (asyncio.create_task(shop.answer_async(command_id, timeout=30)) for _ in range(2))
        await asyncio.sleep(0.05)
        cancelled.cancel()
        await asyncio.to_thread(world.start, catalog)
        return await kept

    assert asyncio.run(wait_twice()) == Quoted(key="a", n=1)


def test_in_a_harness_a_wait_runs_the_services_and_moves_the_clock(world):
    shop, catalog = world.service("shop"), world.service("catalog")

    @catalog.on(Quote, retry=Retry(delay=60))
    def quote(command, ctx):
        ctx.reply(Quoted(key="a", n=ctx.attempt))
        ctx.reply(Quoted(key="a", n=99))
        if ctx.attempt == 1:
            raise KeyError("not yet")

    with Harness(shop, catalog, hostile=True, seed=1) as harness:
        command_id = send(world, shop, Quote(key="a"))
        with pytest.raises(TimeoutError):
            shop.answer(command_id)
        assert asyncio.run(shop.answer_async(command_id, timeout=100)) == Quoted(key="a", n=2)
        assert [event.n for event in harness.published(by=catalog)] == [2, 99]
        with pytest.raises(KeyError):
            harness.drain()


def test_an_id_belongs_to_its_sender_and_a_repeat_has_the_first_answer(new_world):
    world = new_world()
    shop, kiosk, catalog = world.service("shop"), world.service("kiosk"), owner(world)
    with Harness(shop, kiosk, catalog):
        for service, n in ((shop, 1), (kiosk, -1), (shop, 3)):
            send(world, service, Quote(key="a", n=n), id="same")
        assert shop.answer("same") == Quoted(key="a", n=1)
        assert isinstance(kiosk.answer("same", Quoted), Refusal)
        assert operations.outcome(catalog, "same", source="kiosk") == "refused"
        receptions = [one.receptions[0] for one in operations.trace("same", catalog, by="id").messages]
        assert [one.was_refused for one in receptions] == [False, True]


def test_the_class_of_a_reply_is_never_guessed(world):
    class One(Event, type="test.twice"):
        pass

    class Another(Event, type="test.twice"):
        pass

    shop, catalog = world.service("shop"), world.service("catalog")
    catalog.on(Quote)(lambda command, ctx: ctx.reply(One()))
    with Harness(shop, catalog):
        command_id = send(world, shop, Quote(key="a"))
        with pytest.raises(ConfigurationError, match=r"Another, .*One all declare test\.twice"):
            shop.answer(command_id)
        with pytest.raises(ContractError, match=r"answered with test\.twice"):
            shop.answer(command_id, Quoted)
        assert type(shop.answer(command_id, Quoted, Another)) is Another


def test_answers_expire_can_be_forgotten_and_can_be_turned_off(world):
    shop, catalog = world.service("shop", retention=Retention(answers=60)), owner(world)
    kiosk = world.service("kiosk", retention=Retention(answers=0))
    with Harness(shop, kiosk, catalog) as harness:
        kept, erased = (send(world, shop, Quote(key=key, n=-1)) for key in ("bob", "ann"))
        send(world, kiosk, Quote(key="a"))
        harness.drain()
        assert world.query(kiosk, "SELECT count(*) FROM dostavka_answers") == [(0,)]
        operations.forget("ann", shop)
        assert world.query(shop, "SELECT command_id FROM dostavka_answers") == [(kept,)] != [(erased,)]
        harness.advance(61)
        Cleaner(shop, shop.database.connection()).trim()
        assert world.query(shop, "SELECT command_id FROM dostavka_answers") == []


def test_a_wait_that_cannot_work_says_why_at_once(world):
    shop = world.service("shop")

    async def on_a_loop():
        shop.answer("id")

    for call, advice in [
        (lambda: asyncio.run(on_a_loop()), "await answer_async"),
        (lambda: shop.answer(None), "id that send returned"),
        (lambda: shop.answer("id", 5), "timeout=5"),
        (lambda: shop.answer("id", timeout=-1), "timeout="),
        (lambda: world.service("shop", retention=Retention(answers=0)).answer("id"), "keeps no answers"),
    ]:
        with pytest.raises(ConfigurationError, match=advice):
            call()
    with pytest.raises(SchemaError):
        shop.answer("id", timeout=60)
    with pytest.raises(operations.OperationError, match="name the services"):
        operations.settled("id", shop, 5)
    shop.on(Step)(lambda event, ctx: shop.answer("id"))
    with Harness(shop) as harness, pytest.raises(ConfigurationError, match="a handler cannot wait"):
        harness.deliver(Step(key="a", n=0))
        harness.drain()


def test_settled_names_the_caused_message_that_blocks_the_chain(new_world):
    world = new_world()
    shop, catalog, audit = (world.service(name) for name in ("shop", "catalog", "audit"))
    catalog.on(Step)(lambda event, ctx: ctx.publish(Other(key=event.key, n=event.n), id=f"effect-{event.n}"))
    is_broken = True

    @audit.on_any("test.other")
    def keep(message, ctx):
        if is_broken:
            raise Reject("no room")

    audit.setup()
    world.start(shop, catalog)
    first, second = world.publish(shop, Step(key="a", n=1), Step(key="a", n=2))
    assert len(operations.settled(second, shop, catalog, timeout=30)) == 1
    with pytest.raises(operations.Unsettled, match=r"caused test\.other 'effect-1'") as stopped:
        operations.settled(first, shop, catalog, audit, timeout=0.1)
    assert (stopped.value.message_id, stopped.value.wait.service) == ("effect-1", "audit")

    world.start(audit)
    for message_id, state in ((first, "dead"), (second, "held")):
        with pytest.raises(operations.Unsettled, match=r"cannot settle.*no room.*dead replay") as blocked:
            operations.settled(message_id, shop, catalog, audit, timeout=120)
        assert blocked.value.wait.state == state
    assert operations.outcome(audit, "effect-1") == "dead"

    is_broken = False
    operations.discard(audit, operations.ALL)
    assert [end.outcome for end in operations.settled(first, catalog, audit)] == ["handled", "discarded"]
    assert [end.id for end in operations.settled(second, catalog, audit, timeout=30)] == [second, "effect-2"]
    with pytest.raises(operations.Unsettled, match="commit its transaction"):
        operations.settled("never written", shop, timeout=0)


def test_settled_waits_for_a_delayed_effect_unless_it_is_skipped_or_cancelled(world):
    shop = world.subscriber("shop", Other)

    @shop.on(Step)
    def remind(event, ctx):
        ctx.publish(Other(key=event.key, n=event.n), id=f"reminder-{event.key}", delay=60)

    shop.on(Quoted)(lambda event, ctx: ctx.cancel(f"reminder-{event.key}"))
    with Harness(shop):
        kept, cancelled = world.publish(shop, Step(key="a", n=1), Step(key="b", n=1))
        assert len(operations.settled(kept, shop, skip_delayed=True)) == 1
        with pytest.raises(operations.Unsettled, match="scheduled"):
            operations.settled(kept, shop)
        with world.transaction(shop) as work:
            work.publish(Quoted(key="b", n=0), delay=10)
        assert len(operations.settled(cancelled, shop, timeout=20)) == 1
        assert len(operations.settled(kept, shop, timeout=60)) == 2
    assert world.effects(shop) == {"a": [1]}


def test_settled_follows_every_message_of_a_wide_chain(world):
    shop, catalog = world.service("shop"), world.service("catalog")
    shop.on(Step)(lambda event, ctx: ctx.publish_many(Other(key=str(n), n=n) for n in range(1100)))
    catalog.on_batch(Other)(lambda events, ctx: None)
    with Harness(shop, catalog):
        [first] = world.publish(shop, Step(key="a", n=0))
        assert len(operations.settled(first, shop, catalog)) == 1101


def test_a_commit_that_is_not_yet_durable_has_not_settled(new_world, monkeypatch):
    world, may_flush, flush = new_world("postgresql"), threading.Event(), Flusher.flush
    monkeypatch.setattr(Flusher, "flush", lambda flusher: may_flush.wait(60) and flush(flusher))
    shop, catalog = world.service("shop"), world.subscriber("catalog")
    catalog.setup()
    world.start(shop)
    # With a backlog, the first commit skips the wait for the disk.
    first, *_ = world.publish(shop, *(Step(key="a", n=n) for n in range(5)))
    until(lambda: world.count(catalog, "inbox") == 5)
    world.start(catalog)
    world.cleanup.callback(may_flush.set)
    world.expect(catalog, {"a": list(range(5))})

    assert operations.outcome(catalog, first) == "waiting"
    with pytest.raises(operations.Unsettled, match="durable"):
        operations.settled(first, shop, catalog, timeout=0.1)
    may_flush.set()
    assert [end.outcome for end in operations.settled(first, shop, catalog, timeout=30)] == ["handled"]


@pytest.mark.chaos
def test_answers_come_again_after_their_queue_is_deleted(new_world):
    world = new_world("sqlite", broker=True)
    shop, catalog = world.service("shop"), owner(world)
    world.start(shop, catalog)
    assert shop.answer(send(world, shop, Quote(key="a", n=1)), timeout=30).n == 1
    with pika.BlockingConnection(pika.URLParameters(world.broker)) as connection:
        connection.channel().queue_delete(f"{shop.full_name}.dostavka-answers")
    assert shop.answer(send(world, shop, Quote(key="a", n=2)), timeout=30).n == 2


@pytest.mark.chaos
def test_a_sender_who_may_only_publish_stays_ready_and_is_told_why_it_gets_no_answers(new_world, caplog):
    with RabbitMQ() as server:
        world = new_world("sqlite", broker=server.url)
        server.ctl("add_user", "writer", "secret")
        server.ctl("set_permissions", "writer", "^$", f"^{world.namespace}$", "^$")
        shop = world.service("shop", broker=f"amqp://writer:secret@127.0.0.1:{server.port}")
        catalog = owner(world)
        with world.start(catalog), world.start(shop) as runtime:
            command_id = send(world, shop, Quote(key="a"))
            until(lambda: operations.has_handled(catalog, command_id))
            until(lambda: "shop cannot wait for answers" in caplog.text)
            assert "set_permissions" in caplog.text
            assert runtime.health().ready
