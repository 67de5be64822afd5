import json

import pytest

from dostavka.store.records import route_to
from dostavka.transports.rabbitmq import publisher as publishing
from tests.transports.amqp import fates, message, numbered, receive
from tests.waiting import until


def test_another_client_reads_the_properties(queue, publisher, other_client):
    sent = message(b"body", correlation_id="é", headers_json='{"traceparent": "00-é"}')
    assert fates(publisher.send([sent])) == ["confirmed"]
    _, found, body = next(other_client.consume(queue.name))
    assert (body, found.delivery_mode, found.headers["traceparent"]) == (b"body", 2, "00-é")
    assert (found.message_id, found.type, found.app_id) == (sent.id, sent.type, sent.source)
    assert (found.content_type, found.correlation_id) == (sent.content_type, "é")


def test_waves_of_every_size_arrive_whole_and_in_order(broker, queue, publisher, closing):
    waves = [[], [message(b"")], numbered(2000), numbered(12, size=2**20), [message()]]
    for wave in waves:
        assert fates(publisher.send(wave)) == ["confirmed"] * len(wave)
    sent = [(each.id, each.body) for wave in waves for each in wave]
    deliveries = receive(closing(broker.consumer(queue)), len(sent))
    assert [(each.properties["message_id"], each.body) for each in deliveries] == sent


@pytest.fixture
def endless_runs(monkeypatch):
    monkeypatch.setattr(publishing, "LONGEST_RUN", 3600)


def test_one_call_sends_wave_after_wave(broker, queue, publisher, closing, endless_runs):
    first, *others = waves = [numbered(8, size=100_000), numbered(3), *([one] for one in numbered(20))]
    sent = [each.id for wave in waves for each in wave]
    assert fates(publisher.send(first, others)) == ["confirmed"] * len(sent)
    deliveries = receive(closing(broker.consumer(queue)), len(sent))
    assert [each.properties["message_id"] for each in deliveries] == sent


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("trouble", ["full queue", "no queue", "no exchange", "unencodable", "bad header"])
def test_no_wave_follows_one_that_was_not_wholly_taken(
    broker, namespace, queue, publisher, other_client, closing, endless_runs, trouble, before
):
    full = f"{namespace}.full"
    other_client.queue_declare(
        full, durable=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
    )
    fields, fate = {
        "full queue": ({"route": route_to("", full)}, "nacked"),
        "no queue": ({"route": "nobody"}, "unrouted"),
        "no exchange": ({"route": route_to(f"{namespace}-foreign", "k")}, "unrouted"),
        "unencodable": ({"id": "é" * 128}, "refused"),
        "bad header": ({"headers_json": '{"CC": "not a list"}'}, "refused"),
    }[trouble]
    first, *others = [[one] for one in (*numbered(before), message(**fields), message(b"too early"))]

    assert fates(publisher.send(first, others)) == ["confirmed"] * before + [fate]

    publisher.send([message(b"last")])
    deliveries = receive(closing(broker.consumer(queue)), before + 1)
    assert [each.body for each in deliveries] == [*(each.body for each in numbered(before)), b"last"]


def test_waves_that_were_confirmed_count_though_the_connection_is_then_lost(
    queue, publisher, endless_runs, monkeypatch
):
    publish = publishing.frames.publish

    def cut_at_the_third(one, *more):
        if one.body == b"2":
            publisher._connection.close(wait=False)
        return publish(one, *more)

    monkeypatch.setattr(publishing.frames, "publish", cut_at_the_third)
    first, *others = [[one] for one in numbered(4)]
    assert fates(publisher.send(first, others)) == ["confirmed"] * 2
    assert publisher.is_lost


def test_a_return_is_matched_to_its_own_message(queue, publisher):
    routes = ["nobody", "thing.happened", route_to("", queue.name), route_to("", "nobody"), "nobody"]
    outcomes = publisher.send([message(route=route, id="same") for route in routes])
    assert fates(outcomes) == ["unrouted", "confirmed", "confirmed", "unrouted", "unrouted"]
    assert fates(publisher.send([message(id="same")])) == ["confirmed"]


def test_a_full_queue_nacks_only_its_own_messages(namespace, queue, publisher, other_client):
    full = f"{namespace}.full"
    other_client.queue_declare(
        full, durable=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
    )
    outcomes = publisher.send(
        [message(route=route) for route in [route_to("", full), "thing.happened"] * 200]
    )
    assert fates(outcomes) == ["nacked", "confirmed"] * 200
    for _ in range(20):
        assert fates(publisher.send([message(route=route_to("", full)), message()])) == [
            "nacked",
            "confirmed",
        ]
    until(lambda: len(publisher._connection.stream._channels) <= 2, message="replaced channels stay open")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"id": "é" * 128}, "message id takes 256 bytes"),
        ({"route": "r" * 256}, "routing key takes 256 bytes"),
        ({"correlation_id": "\ud800"}, "lone surrogate"),
        ({"headers_json": json.dumps({"big": "x" * 140_000})}, "one frame holds"),
        ({"headers_json": '{"number": 1}'}, "object of strings"),
        ({"headers_json": '{"CC": "not a list"}'}, "406 PRECONDITION_FAILED"),
    ],
)
def test_a_message_that_amqp_cannot_carry_is_refused_alone(queue, publisher, fields, reason):
    outcomes = publisher.send([message(), message(**fields), message(route="nobody"), message()])
    assert fates(outcomes) == ["confirmed", "refused", "unrouted", "confirmed"]
    assert reason in outcomes[1].reason
    assert publisher.problem is None


def test_a_missing_foreign_exchange_is_unrouted_until_it_appears(
    broker, namespace, queue, publisher, other_client
):
    foreign = f"{namespace}-foreign"
    stray = message(route=route_to(foreign, "k"))
    # The long tail is still being written when the channel closes.
    outcomes = publisher.send([stray, *numbered(60, size=100_000), stray])
    assert fates(outcomes) == ["unrouted", *["confirmed"] * 60, "unrouted"]
    assert foreign in outcomes[-1].reason

    assert fates(publisher.send([*numbered(50), stray])) == ["confirmed"] * 50 + ["unrouted"]
    until(lambda: broker.inspect(queue.name).messages == 110, message="a known bad route caused duplicates")

    other_client.exchange_declare(foreign, "direct")
    other_client.queue_bind(queue.name, foreign, "k")
    assert fates(publisher.send([stray, stray])) == ["confirmed"] * 2


def test_our_own_exchange_is_declared_again(broker, namespace, queue, publisher, other_client):
    other_client.exchange_delete(namespace)
    assert fates(publisher.send(numbered(3))) == ["unrouted"] * 3
    other_client.queue_bind(queue.name, namespace, "thing.happened")
    assert fates(publisher.send(numbered(3))) == ["confirmed"] * 3
