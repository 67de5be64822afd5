"""Each page under docs/systems, and each sample message, through real servers."""

import gzip
import io
import json
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from cloudevents.core.bindings import rabbitmq as sdk
from cloudevents.core.v1.event import CloudEvent
from pydantic import Field

from dostavka import Command, Envelope, Event, operations
from dostavka.processors import Pipe
from dostavka.webhooks import GitHub, StandardWebhooks
from tests.interop.pages import System
from tests.samples import OTHER_SYSTEMS
from tests.servers import forget_later
from tests.waiting import until
from tests.webhooks.clients import asgi, asgi_client, django_client
from tests.webhooks.senders import SECRET, from_github, from_standard, from_stripe, signed_by_stripe
from tests.with_django.stack import configure
from tests.world import QUICKLY, Rollback

NINE = datetime(2026, 11, 2, 9, tzinfo=UTC)


@pytest.fixture
def system(world, tmp_path, monkeypatch):
    forget_later(world.broker, f"{world.namespace}.billing")
    return System(world, tmp_path, monkeypatch)


def overhear(service, *contracts, **options):
    """Add a handler beside a page's own, and return the contexts that it gets."""
    heard = []
    service.on(*contracts, **options)(lambda message, ctx: heard.append(ctx))
    return heard


def skipped(service):
    return sum(one.dropped for one in operations.status(service).subscriptions)


def test_celery_both_ways_with_a_real_worker_and_client(world, system, peer):
    page = system.page("celery", BROKER_URL=world.broker)
    page.write("tasks.py", page.files["tasks.py"] + "app.conf.worker_enable_remote_control = False\n")
    mail, moved = f"{world.namespace}-mail", f"{world.namespace}-moved"
    for name in ("mail", "moved"):
        peer.queue(name, peer.exchange(name, "direct"))  # as Celery declares them, and gone after the test
    billing, tasks = system.load(page, "billing.py"), system.load(page, "tasks.py")
    world.cleanup.callback(tasks.app.close)
    heard = overhear(system.service, billing.Charge, subscription="tasks")
    world.start(system.service)

    log = page.folder / "worker.log"
    quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat", f"--logfile={log}"]
    command = ["celery", "-q", "-A", "tasks", "worker", "--pool=solo", f"--queues={mail}", *quiet]
    with page.start(*command) as worker:
        with pytest.raises(Rollback), world.transaction(system.service) as work:
            billing.mark_paid(work.session, 1)
            raise Rollback
        first = tasks.charge.delay(42, cents=500)
        tasks.charge.apply_async((42, 500), task_id=first.id)
        second = tasks.charge.apply_async((43, 1), compression="gzip")
        (tasks.charge.s(44, 1) | tasks.charge.s(1)).delay()
        sample = OTHER_SYSTEMS["celery"]
        peer.send("", moved, sample["body"], **sample["properties"])
        until(lambda: log.exists() and log.read_text().count("receipt for") == 3, 60, log.read_text)
        worker.kill()  # its own shutdown takes ten seconds

    assert {ctx.id: (ctx.message.order_id, ctx.message.cents) for ctx in heard} == {
        first.id: (42, 500),
        second.id: (43, 1),
        sample["properties"]["headers"]["id"]: (42, 1250),
    }
    receipts = sorted(
        line.partition("receipt for ")[2] for line in log.read_text().splitlines() if "receipt for" in line
    )
    assert receipts == [f"order {n}, paid in {datetime.now(UTC).year}" for n in (42, 42, 43)]
    assert system.status() == "paid"
    world.wait_dead(system.service)
    assert "sent with chain" in operations.dead_letters(system.service)[0].error


def test_masstransit(world, system, peer):
    handlers, sample = system.load(system.page("masstransit"), "handlers.py"), OTHER_SYSTEMS["masstransit"]
    exchange, envelope = peer.exchange(sample["exchange"], "fanout"), handlers.envelopes.masstransit("shop")

    class AnyOrder(Event, type="urn:message:Shop:IOrderEvent", envelope=envelope, exchange=exchange):
        order_id: str = Field(alias="orderId")

    heard = overhear(system.service, AnyOrder, handlers.OrderCancelled)
    world.start(system.service)
    peer.send(exchange, "", sample["body"] | {"host": {"machineName": "a"}}, **sample["properties"])
    system.expect("cancelled")
    [ctx] = heard
    assert (type(ctx.message), ctx.id) == (handlers.OrderCancelled, sample["body"]["messageId"])
    assert ctx.time == NINE.replace(microsecond=765432)

    theirs = peer.queue("theirs", exchange)
    [id] = world.publish(system.service, ctx.message)
    message = peer.receive(theirs)
    body = json.loads(message.body)
    assert message.content_type == sample["properties"]["content_type"]
    assert body.keys() == sample["body"].keys()
    assert (uuid.UUID(body["messageId"]), body["message"]) == (uuid.UUID(id), {"orderId": "42"})
    assert body["messageType"] == ["urn:message:Shop:OrderCancelled"]


def test_nservicebus(world, system, peer):
    handlers = system.load(system.page("nservicebus"), "handlers.py")
    exchange, heard = (
        peer.exchange("Shop:OrderShipped", "fanout"),
        overhear(system.service, handlers.OrderShipped),
    )
    world.start(system.service)
    assembly = "Shop, Version=1.0.0.0, Culture=neutral, PublicKeyToken=null"
    headers = {
        "NServiceBus.MessageId": "m-1",
        "NServiceBus.EnclosedMessageTypes": f"Shop.ExpressShipped, {assembly};Shop.OrderShipped, {assembly}",
        "NServiceBus.TimeSent": "2026-11-02 09:00:00:000123 Z",
    }
    peer.send(exchange, "", b'\xef\xbb\xbf{"OrderId":"42"}', headers=headers, type="Shop.ExpressShipped")
    system.expect("shipped")
    assert (heard[0].id, heard[0].key, heard[0].time) == ("m-1", "42", NINE.replace(microsecond=123))

    theirs = peer.queue("theirs", exchange)
    [id] = world.publish(system.service, heard[0].message)
    message = peer.receive(theirs)
    assert (message.message_id, message.headers["NServiceBus.MessageId"]) == (id, id)
    assert message.headers["NServiceBus.EnclosedMessageTypes"] == "Shop.OrderShipped"
    assert message.headers["NServiceBus.MessageIntent"] == "Publish"
    assert json.loads(message.body) == {"OrderId": "42"}


def test_spring_and_gzip(world, system, peer):
    handlers, exchange = system.load(system.page("spring"), "handlers.py"), peer.exchange("orders")

    class OrderRefunded(handlers.OrderPaid, type="com.example.OrderRefunded"):
        pass

    heard = overhear(system.service, handlers.OrderPaid, OrderRefunded)
    world.start(system.service)
    sample, zipped = OTHER_SYSTEMS["spring"], OTHER_SYSTEMS["gzip, before it is compressed"]
    peer.send(exchange, "order.paid", sample["body"], **sample["properties"])
    system.expect("paid")
    properties = zipped["properties"] | {"type": "com.example.OrderRefunded"}
    body = json.dumps(zipped["body"]).encode()
    peer.send(exchange, "order.paid", gzip.compress(body), **properties)
    peer.send(
        exchange, "order.paid", gzip.compress(body.ljust(2 << 20)), **properties | {"message_id": "big"}
    )
    world.wait_dead(system.service)
    assert "decompresses to more than the limit" in operations.dead_letters(system.service)[0].error
    until(lambda: len(heard) == 2)
    assert [(ctx.id, ctx.message) for ctx in heard] == [
        ("spring-1", handlers.OrderPaid(orderId=42)),
        ("zipped-1", OrderRefunded(orderId=42)),
    ]

    theirs = peer.queue("theirs", exchange)
    world.publish(system.service, heard[0].message)
    message = peer.receive(theirs)
    assert (message.content_type, json.loads(message.body)) == ("application/json", sample["body"])
    assert message.headers["__TypeId__"] == "com.example.OrderPaid"


def test_debeziums_changes(world, system, peer):
    handlers, exchange = system.load(system.page("debezium"), "handlers.py"), peer.exchange("debezium")
    heard = overhear(system.service, handlers.OrderDeleted, subscription="changes")
    world.start(system.service)
    delete = OTHER_SYSTEMS["debezium delete"]["body"]
    update = delete | {"op": "u", "after": {"id": 42}}
    tombstone = OTHER_SYSTEMS["debezium tombstone"]["body"].encode()
    for body in (update, delete, delete | {"ts_ms": 1}, tombstone):
        peer.send(exchange, "", body)
    system.expect("deleted")
    until(lambda: skipped(system.service) == 2 and world.count(system.service, "inbox") == 0)
    assert [(ctx.message.id, ctx.time) for ctx in heard] == [(42, NINE.replace(microsecond=875000))]


def test_debeziums_outbox_router(world, system, peer):
    handlers, exchange = system.load(system.page("debezium"), "outbox_handlers.py"), peer.exchange("debezium")
    heard = overhear(system.service, handlers.OrderCreated)
    world.start(system.service)

    def with_schema(value):
        return json.dumps({"schema": {"type": "string"}, "payload": value})

    payload = {"order_id": "42"}
    forms = [(json.dumps, json.dumps(payload)), (with_schema, json.dumps(payload)), (json.dumps, payload)]
    for number, (spell, value) in enumerate(forms):
        headers = {"id": spell(f"e-{number}"), "eventType": spell("OrderCreated")}
        peer.send(exchange, "", spell(value).encode(), headers=headers)
    system.expect("created")
    until(lambda: len(heard) == 3)
    assert [(ctx.id, ctx.key) for ctx in heard] == [(f"e-{number}", "42") for number in range(3)]


def test_cloudevents_of_any_data_and_in_batches(world, system, peer):
    page, sample = system.page("cloudevents"), OTHER_SYSTEMS["cloudevents with text"]
    system.load(page, "handlers.py")
    heard = []
    system.service.on_any("sensor.*")(lambda message, ctx: heard.append(message.data))
    world.start(system.service)
    peer.send(world.namespace, "sensor.read", sample["body"], **sample["properties"])
    system.expect("kept at 18.25")

    def event(id, content_type, data):
        attributes = {"id": id, "source": "/plant", "type": "sensor.read", "datacontenttype": content_type}
        return CloudEvent(attributes | {"partitionkey": "a"}, data)

    kinds = {"application/xml": "<a/>", "image/png": b"\x89PNG", "application/json": {"a": 1}}
    for write in (sdk.to_binary_event, sdk.to_structured_event):
        for content_type, data in kinds.items():
            sent = write(event(write.__name__ + content_type, content_type, data))
            peer.send(
                world.namespace,
                "sensor.read",
                sent.body,
                headers=sent.headers,
                content_type=sent.content_type,
            )
    member = sample["body"] | {"datacontenttype": None, "partitionkey": "a"}
    batch = [member, member | {"id": "b1", "data": [1]}, {"id": "broken"}, member | {"id": "b2", "data": 0}]
    peer.send(world.namespace, "sensor.read", batch, content_type="application/cloudevents-batch+json")
    wanted = ["18.25", *kinds.values(), *kinds.values(), [1], 0]
    until(lambda: heard == wanted, 30, lambda: heard)
    world.wait_dead(system.service)

    readings = system.load(page, "readings.py").readings
    [output] = Pipe(readings, io.BytesIO(json.dumps(sample["body"]).encode()))
    assert (output.kind, json.loads(output.data)) == ("result", "18.25")


SERVE = """
import asyncio

async def serve():
    await broker.start()
    print("ready")
    await asyncio.Event().wait()

asyncio.run(serve())
"""


def test_a_real_faststream_subscriber_gets_our_events_decoded(world, system):
    class Paid(Event, type="order.paid"):
        order_id: int

    page = system.page("faststream", BROKER_URL=world.broker)
    for queue in ("paid", "packed"):
        forget_later(world.broker, f"{world.namespace}-{queue}")
    world.start(system.service)
    command = [sys.executable, "-u", "-c", page.files["subscriber.py"] + SERVE]
    with subprocess.Popen(command, env=page.env, stdout=subprocess.PIPE, text=True) as subscriber:
        try:
            printed = (line.strip() for line in subscriber.stdout if line.startswith(("ready", "pa")))
            assert next(printed) == "ready"
            packed = system.load(page, "contracts.py").OrderPacked(order_id=2)
            world.publish(system.service, Paid(order_id=1), packed)
            assert {next(printed), next(printed)} == {"paid 1", "packed 2"}
        finally:
            subscriber.kill()


@pytest.mark.parametrize("framework", ["fastapi", "django"])
def test_stripes_webhooks(world, system, framework):
    handlers = system.load(system.page("stripe"), "handlers.py")
    page = system.page("webhooks", STRIPE_SECRET=SECRET)
    if framework == "fastapi":
        post = asgi_client(system.load(page, "web.py").app, "/webhooks/stripe")
    else:
        configure()
        post = django_client(system.load(page, "urls.py"), "/webhooks/stripe")
    heard = overhear(system.service, handlers.ChargeSucceeded, subscription="stripe")
    world.start(system.service)
    assert post(*signed_by_stripe(json.dumps(OTHER_SYSTEMS["stripe"]["body"]))).status_code == 200
    charge = {"id": "ch_1", "object": "charge", "metadata": {"order": "42"}}
    assert post(*from_stripe("evt_2", "charge.succeeded", charge)).status_code == 200
    system.expect("paid")
    assert [(ctx.id, ctx.key, ctx.time) for ctx in heard] == [("evt_2", "ch_1", NINE)]
    assert (skipped(system.service), operations.dead_letters(system.service)) == (1, [])


def test_githubs_webhooks(world, system):
    system.load(system.page("github"), "handlers.py")
    world.start(system.service)
    post = asgi(system.service, GitHub(SECRET), "github")
    issue = {"issue": {"id": 7, "number": 42, "title": "1 + 1 = 2 & é"}, "sender": {}}

    def as_form(document):
        return urlencode({"payload": json.dumps(document)})

    assert post(*from_github("d-1", "ping", {"zen": "Keep it simple."})).status_code == 200
    assert post(*from_github("d-2", "issues.opened", issue)).status_code == 200
    assert post(*from_github("d-3", "issues.closed", issue, encode=as_form)).status_code == 200
    system.expect("closed")
    assert skipped(system.service) == 2


def test_standard_webhooks(world, system):
    system.load(system.page("standard-webhooks"), "handlers.py")
    world.start(system.service)
    post = asgi(system.service, StandardWebhooks(SECRET), "courier")
    assert post(*from_standard("msg_1", "parcel.delivered", {"order": "42"})).status_code == 200
    system.expect("delivered")


def test_an_amqp_caller_is_answered_in_its_queue_where_that_is_allowed(world, peer):
    class Reserve(
        Command, type="reserve", owner="catalog", envelope=Envelope(source="erp", id=Envelope.MESSAGE_ID)
    ):
        sku: str

    class Reserved(Event, type="reserved"):
        sku: str

    catalog, answers, private = world.service("catalog"), peer.queue("answers"), peer.queue("private")
    catalog.subscription(reply_to=[f"{world.namespace}-ans*", "amq.rabbitmq.reply-to.*"])

    @catalog.on(Reserve, retry=QUICKLY)
    def reserve(command, ctx):
        ctx.reply(Reserved(sku=command.sku))
        if command.sku == "sold":
            ctx.refuse("sold out")
        if ctx.attempt == 1:
            raise ValueError("this attempt's answer must not leave")

    world.start(catalog)
    everyone, sample = peer.queue("everyone", world.namespace, "reserved"), OTHER_SYSTEMS["amqp request"]
    peer.send(world.namespace, "reserve", sample["body"], **sample["properties"] | {"reply_to": answers})
    reply = peer.receive(answers)
    assert (reply.correlation_id, json.loads(reply.body)["data"]) == ("call-1", {"sku": "lamp"})

    peer.send(world.namespace, "reserve", {"sku": "sold"}, message_id="m-10", reply_to=answers)
    refusal = peer.receive(answers)
    assert (refusal.correlation_id, refusal.type) == ("m-10", "dostavka.refused")
    assert json.loads(refusal.body)["data"]["reason"] == "sold out"

    peer.send(world.namespace, "reserve", {"sku": "B-2"}, message_id="m-11", reply_to=private)
    assert json.loads(peer.receive(everyone).body)["data"] == {"sku": "B-2"}
    assert [catalog.broker.inspect(queue).messages for queue in (private, answers)] == [0, 0]

    direct = peer.call(world.namespace, "reserve", {"sku": "C-3"}, message_id="m-12")
    assert json.loads(direct.body)["data"] == {"sku": "C-3"}
    until(lambda: world.count(catalog, "outbox") == 0)
