"""What needs a broker of its own: limits, permissions, TLS and alarms. Also on RabbitMQ 4."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from dostavka.errors import BrokerUnavailable, TopologyError
from dostavka.store.records import route_to
from dostavka.transports.rabbitmq import RabbitMQ
from tests import servers
from tests.transports.amqp import fates, message, numbered, receive
from tests.waiting import until

KINDS = [servers.chosen("rabbitmq"), pytest.param(servers.RabbitMQ4, marks=pytest.mark.chaos)]


@pytest.fixture(scope="module", params=KINDS)
def server(request):
    config = {
        "max_message_size": 2**20,
        "ssl_options.verify": "verify_peer",
        "ssl_options.fail_if_no_peer_cert": "false",
    }
    with request.param(config, tls=True) as server:
        yield server


@pytest.fixture
def broker(server, namespace):
    return RabbitMQ([server.url], namespace)


@contextlib.contextmanager
def memory_alarm(server):
    server.ctl("set_vm_memory_high_watermark", "0.000001")
    try:
        yield
    finally:
        server.ctl("set_vm_memory_high_watermark", "0.6")


def test_a_message_over_the_brokers_limit_is_refused_alone(broker, queue, publisher, closing):
    good = numbered(100)
    outcomes = publisher.send([message(b"x" * (2**20 + 1)), *good])
    assert fates(outcomes) == ["refused", *["confirmed"] * 100]
    assert "is larger than" in outcomes[0].reason
    assert [each.body for each in receive(closing(broker.consumer(queue)), 100)] == [m.body for m in good]


def test_redeliveries_neither_delete_nor_reorder(broker, queue, publisher, closing):
    publisher.send(numbered(3))
    for _ in range(25):
        consumer = closing(broker.consumer(queue))
        assert consumer.take(20)[0].body == b"0"
        consumer.close()
    assert [each.body for each in receive(closing(broker.consumer(queue)), 3)] == [b"0", b"1", b"2"]


def test_a_wrong_login_is_told_from_an_outage(server):
    with pytest.raises(BrokerUnavailable, match="check the user name and password") as caught:
        RabbitMQ([server.url.replace(f":{servers.PASSWORD}@", ":s3cret@")], "n").declare()
    assert "s3cret" not in str(caught.value)
    with pytest.raises(BrokerUnavailable, match="virtual host 'nowhere' does not exist"):
        RabbitMQ([server.url.replace("%2F", "nowhere")], "n").declare()


def test_a_user_who_may_only_publish(server, namespace, queue, closing):
    server.ctl("add_user", "writer", "secret")
    broker = RabbitMQ([f"amqp://writer:secret@127.0.0.1:{server.port}"], namespace)
    with pytest.raises(BrokerUnavailable, match="user 'writer' may not use the virtual host"):
        broker.publisher()
    server.ctl("set_permissions", "writer", "^$", f"^{namespace}$", "^$")
    outcomes = closing(broker.publisher()).send([message(route=route_to("amq.topic", "k")), message()])
    assert fates(outcomes) == ["refused", "confirmed"]
    assert "403 ACCESS_REFUSED" in outcomes[0].reason
    server.ctl("set_permissions", "writer", f"^{namespace}$", "^$", "^$")
    with pytest.raises(BrokerUnavailable, match="403 ACCESS_REFUSED"):
        closing(broker.publisher()).send([message()])
    server.ctl("set_permissions", "writer", "^$", f"^{namespace}$", "^$")
    assert broker.alarm() is None
    for action in (broker.declare, broker.consumer):
        with pytest.raises(TopologyError, match=f"refuses user 'writer' the use of queue '{queue.name}'"):
            action(queue)


def test_tls_carries_a_backlog_larger_than_the_buffer(server, namespace, queue, closing):
    identity = f"certfile={server.folder}/server.pem&keyfile={server.folder}/server.key"
    identity += "&verify=verify_peer&channel_max=16"  # as in RabbitMQ's own examples
    broker = RabbitMQ([f"{server.tls_url}?cacertfile={server.ca_file}&{identity}"], namespace)
    sent = numbered(60, size=500_000)
    assert fates(closing(broker.publisher()).send(sent)) == ["confirmed"] * 60
    consumer = closing(broker.consumer(queue))
    assert "CN=localhost" in server.ctl("list_connections", "peer_cert_subject")
    until(lambda: consumer._paused)
    assert not consumer._connection.wait(lambda: len(consumer._connection.reader.messages) > 40, 0.3)
    assert [each.body for each in receive(consumer, 60)] == [each.body for each in sent]


def test_tls_verifies_the_certificate_and_the_host_name(server):
    by_address = f"{server.tls_url.replace('localhost', '127.0.0.1')}?cacertfile={server.ca_file}"
    for url, reason in [
        (server.tls_url, "certificate was rejected .*cacertfile"),
        (by_address, "certificate was rejected .*mismatch"),
        (f"{server.tls_url}?cacertfile={server.folder}/none.pem", "No such file.*cacertfile"),
        (server.url.replace("amqp:", "amqps:"), "TLS port"),
    ]:
        with pytest.raises(BrokerUnavailable, match=reason):
            RabbitMQ([url], "n").alarm()
    assert RabbitMQ([f"{by_address}&server_name_indication=localhost"], "n").alarm() is None


@pytest.mark.parametrize("seconds", [1.5, pytest.param(14, marks=pytest.mark.chaos)])
def test_an_alarm_holds_a_send_until_it_clears_or_the_publisher_closes(
    server, namespace, queue, closing, seconds
):
    broker = RabbitMQ([f"{server.url}?heartbeat=1"], namespace, confirm_timeout=1)
    assert broker.alarm() is None
    consumer = closing(broker.consumer(queue))
    closing(broker.publisher()).send([message(b"early")])
    pool = ThreadPoolExecutor()
    with memory_alarm(server):
        assert "memory" in until(broker.alarm)
        patient, leaving = closing(broker.publisher()), closing(broker.publisher())
        held = pool.submit(patient.send, numbered(20, size=500_000))
        interrupted = pool.submit(leaving.send, [message(route="nobody")])
        until(lambda: patient.problem == leaving.problem == "blocked: low on memory")
        assert receive(consumer, 1)[0].body == b"early"
        assert not wait([held, interrupted], seconds).done
        leaving.close()
        assert isinstance(interrupted.exception(5), BrokerUnavailable)
    assert fates(held.result(30)) == ["confirmed"] * 20
    pool.shutdown()
    assert (patient.problem, broker.alarm()) == (None, None)
    assert [int(each.body) for each in receive(consumer, 20)] == list(range(20))
