"""Queues that are full, gone, wrongly declared or fed with rubbish."""

import json
import re
import struct
import threading

import pytest

from dostavka import Event, Reject, operations
from dostavka.errors import TopologyError
from dostavka.intake import feed
from dostavka.store.records import State
from dostavka.transports.port import QueueState
from dostavka.transports.rabbitmq.topology import digest_of
from tests.faults.checks import drained
from tests.transports.amqp import RawProperties, with_header
from tests.waiting import until
from tests.world import Other, Step, record, steps


def test_a_nacked_message_is_not_overtaken(world, channel):
    shop, catalog, queue = world.service("shop"), world.subscriber(), f"{world.namespace}.small"
    shop.setup()
    # With the filler in it, the queue has room for the short message and not for the long one.
    channel.queue_declare(
        queue, durable=True, arguments={"x-max-length-bytes": 5000, "x-overflow": "reject-publish"}
    )
    channel.queue_bind(queue, world.namespace, "test.step")
    catalog.subscription(queue=queue)
    world.publish(shop, Step(key="filler", n=0, note="x" * 3000))
    world.start(shop)
    drained(world, shop, "outbox")

    world.publish(shop, Step(key="a", n=0, note="x" * 3000), Step(key="a", n=1), Step(key="b", n=0))
    until(lambda: world.query(shop, "SELECT 1 FROM dostavka_outbox WHERE reason = 'nacked' AND attempts > 1"))
    assert world.count(shop, "outbox") == 2
    world.start(catalog)

    world.expect(catalog, {"filler": [0], "a": [0, 1], "b": [0]})


def event(**changes):
    fields = {"specversion": "1.0", "id": "1", "source": "stranger", "type": "test.step"}
    return json.dumps(fields | {"data": {"key": "odd", "n": 0}} | changes).encode()


BODIES = [
    b"\xff\xfe not UTF-8",
    b"not JSON \0",
    b"",
    b"[1]",
    b"[" * 100_000 + b"]" * 100_000,
    event(id="deep", data="deep").replace(b'"deep"}', b'{"a":' * 5000 + b"1" + b"}" * 5001),
    event(id="half \ud800"),
    event(id="nan", data={"key": "nan", "n": float("nan")}),
    event(id="unknown", type="test.\0" + "x" * 5000),
    event(id="large", data={"key": "large", "n": 0, "note": "x" * 2**21}),
]
# No NaN: RabbitMQ 3.10 and 4.0 close the connection that sends one.
HEADERS = [with_header(b"T" + struct.pack(">Q", 1_700_000_000_000)), with_header(b"V", name=b"\xff")]


def test_rubbish_is_kept_intact_and_holds_up_nothing(world, proxy, channel):
    shop, catalog = world.service("shop"), world.subscriber(broker=proxy.through(world.broker))
    world.start(catalog, only="handlers")
    world.start(shop)
    world.publish(shop, Step(key="good", n=0))
    world.expect(catalog, {"good": [0]})
    connections = proxy.connections

    bodies = list(BODIES)
    for body in BODIES:
        channel.basic_publish(world.namespace, "test.step", body)
    for number, raw in enumerate(HEADERS):
        bodies.append(event(id=f"header {number}"))
        channel.basic_publish(world.namespace, "test.step", bodies[-1], RawProperties(raw))
    world.publish(shop, Step(key="good", n=1))

    world.expect(catalog, {"good": [0, 1]})
    world.wait_dead(catalog, len(bodies))
    letters = operations.dead_letter_details(catalog, operations.ALL)
    assert sorted(letter.body for letter in letters) == sorted(bodies)
    assert all(letter.error for letter in letters)
    assert proxy.connections == connections


def test_an_identity_that_no_index_could_hold_does_not_stop_the_queue(world, channel):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(catalog, shop)
    long = "".join(chr(0x10000 + n * 7919 % 50_000) for n in range(3000))
    odd = [
        event(**{"id": f"{field} {len(text)}", "data": {"key": "odd", "n": 0}, field: text})
        for field in ("id", "source", "partitionkey", "correlationid")
        for text in (long, "nul \0")
    ]

    for body in odd:
        channel.basic_publish(world.namespace, "test.step", body)
    world.publish(shop, Step(key="good", n=0))

    until(lambda: "good" in world.effects(catalog) and not world.count(catalog, "inbox", State.READY))
    assert len(world.effects(catalog).get("odd", ())) + world.count(catalog, "inbox") == len(odd)


@pytest.mark.parametrize("command", ["setup", "run"])
def test_a_queue_with_other_arguments_is_one_error_with_the_fix(world, app, channel, command):
    queue = f"{world.namespace}.catalog"
    world.service("catalog").setup()
    channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "classic"})

    process = app(world, "catalog").command(command)

    [line] = process.output.splitlines()
    assert process.returncode == 1
    assert re.search(f"{queue}.*its x-[a-z-]+ is .+, and must be .+delete it", line)


def test_a_queue_deleted_under_its_consumer_is_declared_again(world, channel, caplog):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(catalog, shop)
    world.publish(shop, Step(key="a", n=0))
    world.expect(catalog, {"a": [0]})

    channel.queue_delete(catalog.full_name)
    world.publish(shop, Step(key="a", n=1))

    world.expect(catalog, {"a": [0, 1]})
    assert "had been deleted" in caplog.text


def test_a_deleted_exchange_gets_its_bindings_back(world, channel, monkeypatch):
    monkeypatch.setattr(feed, "REDECLARE", 1)
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(catalog, shop)
    world.publish(shop, Step(key="a", n=0))
    world.expect(catalog, {"a": [0]})

    channel.exchange_delete(world.namespace)
    world.publish(shop, Step(key="a", n=1))

    world.expect(catalog, {"a": [0, 1]})


def test_a_deleted_exchange_is_reported_as_a_gap_though_it_was_declared_again(world, channel):
    catalog, audit = world.subscriber(), world.subscriber("audit")
    catalog.setup()
    audit.setup()
    channel.exchange_delete(world.namespace)

    for service in (audit, catalog):
        service.setup()
        assert "dostavka resend" in operations.status(service).subscriptions[0].gap_advice
        operations.clear_gap(service)
        service.setup()
        assert not operations.status(service).subscriptions[0].gap_advice


def test_a_binding_that_is_deleted_by_hand_loses_nothing(world, channel):
    shop, catalog, audit = world.service("shop"), world.subscriber(), world.subscriber("audit")
    world.start(audit, catalog, shop)  # with audit, nothing waits as unrouted

    channel.queue_unbind(catalog.full_name, world.namespace, "test.step")
    world.publish(shop, Step(key="a", n=0))
    world.expect(catalog, {"a": [0]}, timeout=10)

    catalog.setup()
    channel.exchange_unbind(f"{catalog.full_name}.dostavka-spare", world.namespace, "test.step")
    world.publish(shop, Step(key="a", n=1))
    world.expect(catalog, {"a": [0, 1]}, timeout=10)
    assert not operations.status(catalog).subscriptions[0].gap_advice


def test_a_deleted_marker_loses_nothing_and_its_repair_is_logged(world, channel, caplog):
    shop, catalog, audit = world.service("shop"), world.subscriber(), world.subscriber("audit")
    world.start(audit, catalog, shop)  # with audit, nothing waits as unrouted
    spare, watch, owner = (f"{catalog.full_name}.dostavka-{name}" for name in ("spare", "watch", "owner"))
    deletions = [
        (channel.exchange_delete, spare),
        (channel.queue_unbind, catalog.full_name, spare, ""),
        (channel.exchange_delete, watch),
        (channel.exchange_unbind, world.namespace, watch, ""),
        (channel.exchange_delete, owner),
    ]

    for n, (delete, *names) in enumerate(deletions):
        caplog.clear()
        delete(*names)
        world.publish(shop, Step(key="a", n=n))
        world.expect(catalog, {"a": list(range(n + 1))}, timeout=10)
        catalog.setup()
        assert "had been deleted" in caplog.text, names


def test_deleting_all_of_a_queues_bindings_is_reported_as_a_gap(world, channel):
    catalog = world.subscriber()
    catalog.setup()
    channel.queue_unbind(catalog.full_name, world.namespace, "test.step")
    channel.queue_unbind(catalog.full_name, f"{catalog.full_name}.dostavka-spare", "")

    catalog.setup()

    assert "dostavka resend" in operations.status(catalog).subscriptions[0].gap_advice


def test_another_systems_exchange_that_was_deleted_and_declared_again_is_reported_as_a_gap(world, channel):
    theirs = f"{world.namespace}-theirs"

    class Theirs(Event, type="their.event", exchange=theirs):
        pass

    catalog = world.subscriber("catalog", Theirs)
    channel.exchange_declare(theirs, "direct")
    for _ in range(2):
        catalog.setup()
        catalog.setup()
        assert not operations.status(catalog).subscriptions[0].gap_advice
        channel.exchange_delete(f"{catalog.full_name}.dostavka-watched.{digest_of(theirs)}")
        catalog.setup()  # restores that marker, without which the next deletion would pass unseen
        channel.exchange_delete(theirs)
        channel.exchange_declare(theirs, "direct")

        catalog.setup()

        assert "had been deleted" in operations.status(catalog).subscriptions[0].gap_advice
        operations.clear_gap(catalog)


def test_a_queue_that_the_first_release_declared_has_no_gap(world, channel):
    catalog = world.subscriber()
    catalog.setup()
    world.query(catalog, "UPDATE dostavka_subscriptions SET declared = 1")
    for marker in ("watch", "owner", "spare"):
        channel.exchange_delete(f"{catalog.full_name}.dostavka-{marker}")

    catalog.setup()

    assert not operations.status(catalog).subscriptions[0].gap_advice


def test_a_second_service_with_the_same_subscription_name_is_refused(world):
    shop, catalog, search = world.service("shop"), world.subscriber(), world.service("search")
    world.on(search, Other, subscription="catalog")(record)
    world.start(catalog, shop)

    refusal = f"belongs to the service {catalog.full_name}, and .*search"
    with pytest.raises(TopologyError, match=refusal):
        search.setup()
    with pytest.raises(TopologyError, match=refusal):
        search.start().stop()

    world.publish(shop, Other(key="a", n=0))
    until(lambda: world.count(shop, "outbox", State.UNROUTED) == 1)


def test_a_queue_belongs_to_one_database_or_its_copy_until_another_takes_it_over(world, new_database):
    shop, catalog = world.service("shop"), world.subscriber()
    empty, restored = (world.subscriber(database=new_database("sqlite")) for _ in range(2))
    with world.start(catalog):
        until(lambda: catalog.broker.inspect(catalog.full_name).consumers)
        for service in (empty, restored):
            with pytest.raises(TopologyError, match=r"catalog on another database.*--take-over"):
                service.setup()
        with pytest.raises(TopologyError, match="stop its processes"):
            empty.setup(take_over=True)
    [(created_at,)] = world.query(catalog, "SELECT created_at FROM dostavka_subscriptions")
    restored.database.connection().run(
        lambda sql: sql.run("UPDATE {subscriptions} SET created_at = :at", at=created_at)
    )
    restored.setup()
    world.start(shop)
    world.publish(shop, Step(key="a", n=0))
    until(lambda: catalog.broker.inspect(catalog.full_name) == QueueState(1, 0))

    empty.setup(take_over=True)

    empty.setup()
    assert catalog.broker.inspect(catalog.full_name).messages == 1
    with pytest.raises(TopologyError, match="another database"):
        catalog.start().stop()


def test_the_command_in_the_report_of_a_deleted_queue_fills_the_gap(world, app, channel):
    shop, catalog, audit = world.service("shop"), world.subscriber(), world.subscriber("audit")
    with world.start(audit, shop, catalog):
        world.publish(shop, Step(key="a", n=0))
        world.expect(catalog, {"a": [0]})
    channel.queue_delete(catalog.full_name)
    world.publish(shop, Step(key="a", n=1), Step(key="a", n=2))
    world.expect(audit, {"a": [0, 1, 2]})
    drained(world, shop, "outbox")

    world.cleanup.enter_context(catalog.start())
    [subscription] = operations.status(catalog).subscriptions
    arguments = re.search("`dostavka resend PRODUCER_APP (.+?)`", subscription.gap_advice)[1].split()
    assert app(world, "shop").command("resend", *arguments).returncode == 0

    world.expect(catalog, {"a": [0, 1, 2]})
    assert world.effects(audit) == {"a": [0, 1, 2]}


def test_a_slow_subscriber_leaves_its_backlog_at_the_broker(world):
    shop, release = world.service("shop"), threading.Event()
    catalog = world.service("catalog", backlog=50, broker=f"{world.broker}?prefetch=100")
    world.cleanup.callback(release.set)

    @world.on(catalog, Step)
    def handle(event, ctx, work):
        work.wait(release)
        record(event, ctx, work)

    world.start(catalog, shop)
    events, expected = steps(keys=100, each=6)
    world.publish(shop, *events)
    drained(world, shop, "outbox")

    def accounted_for():
        stored = world.count(catalog, "inbox")
        assert stored < 50 + 100
        return stored >= 45 and stored + catalog.broker.inspect(catalog.full_name).messages == 600

    until(accounted_for)
    release.set()
    world.expect(catalog, expected)


def test_messages_behind_a_held_key_do_not_count_towards_the_backlog(world):
    shop, catalog = world.service("shop"), world.service("catalog", backlog=20)

    @world.on(catalog, Step)
    def handle(event, ctx, work):
        if event.key == "held":
            raise Reject("no")
        record(event, ctx, work)

    world.start(catalog, shop)
    world.publish(shop, *[Step(key="held", n=n) for n in range(100)])
    until(lambda: world.count(catalog, "inbox", State.PARKED) == 99)
    world.publish(shop, Step(key="free", n=0))

    world.expect(catalog, {"free": [0]})


def test_a_queue_deleted_while_intake_waits_for_room_is_declared_again(world, channel):
    shop, catalog = world.service("shop"), world.subscriber(backlog=1)
    catalog.setup()
    operations.pause(catalog)
    world.start(catalog, shop)
    world.publish(shop, Step(key="a", n=0))
    until(lambda: world.count(catalog, "inbox") == 1)

    channel.queue_delete(catalog.full_name)

    until(lambda: operations.status(catalog).subscriptions[0].gap_advice)
    until(lambda: catalog.broker.inspect(catalog.full_name))
