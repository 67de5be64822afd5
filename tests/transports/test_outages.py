"""Networks that fail."""

import logging
import signal
import subprocess
import sys
import traceback

import pytest

from dostavka.errors import BrokerUnavailable
from dostavka.transports.rabbitmq import RabbitMQ
from tests import servers
from tests.transports.amqp import fates, message, numbered, queue_in, receive
from tests.waiting import until


def test_an_outage_is_one_line_without_the_password(caplog):
    caplog.set_level(logging.DEBUG)
    urls = [f"amqp://u:s3cret@127.0.0.1:{servers.free_port()}" for _ in range(2)]
    with pytest.raises(BrokerUnavailable) as caught:
        RabbitMQ(urls, "n").publisher()
    assert str(caught.value).count("Connection refused") == 2
    assert "\n" not in str(caught.value)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert not [record for record in caplog.records if record.levelno > logging.DEBUG]


def test_a_node_that_hangs_up_is_not_taken_for_a_wrong_password(rabbitmq, proxy):
    proxy.refuse()
    with pytest.raises(BrokerUnavailable, match=r"Cannot connect.*(handshake|cut)") as caught:
        RabbitMQ([proxy.through(rabbitmq)], "n").alarm()
    assert "password" not in str(caught.value)


def test_a_silent_node_is_passed_over_and_not_tried_again(rabbitmq, namespace, proxy):
    proxy.silence()
    broker = RabbitMQ([proxy.through(rabbitmq) + "?connection_timeout=300", rabbitmq], namespace)
    broker.declare(queue_in(namespace))
    assert broker.alarm() is None
    assert proxy.connections == 1


def test_a_handshake_that_is_given_up_ends_no_other_connection(rabbitmq, namespace, queue, proxy, closing):
    broker = RabbitMQ([proxy.through(rabbitmq) + "?connection_timeout=2000"], namespace)
    publisher = closing(broker.publisher())
    proxy.silence()
    with pytest.raises(BrokerUnavailable, match="Cannot connect"):
        broker.alarm()
    proxy.heal()
    assert fates(publisher.send([message()])) == ["confirmed"]


def test_swallowed_confirms_time_out_and_the_next_node_takes_over(rabbitmq, namespace, queue, proxy, closing):
    broker = RabbitMQ([proxy.through(rabbitmq), rabbitmq], namespace, confirm_timeout=1)
    publisher = closing(broker.publisher())
    proxy.swallow_replies()
    sent = message()
    with pytest.raises(BrokerUnavailable, match="no confirm came within 1 s"):
        publisher.send([sent])
    assert fates(closing(broker.publisher()).send([sent])) == ["confirmed"]
    assert proxy.connections == 1
    copies = receive(closing(broker.consumer(queue)), 2)
    assert [each.properties["message_id"] for each in copies] == [sent.id] * 2


def test_a_cut_connection_shows_while_idle(rabbitmq, namespace, queue, proxy, closing):
    broker = RabbitMQ([proxy.through(rabbitmq)], namespace)
    publisher, consumer = closing(broker.publisher()), closing(broker.consumer(queue))
    assert publisher.problem is None
    proxy.cut()
    assert "Lost the connection" in until(lambda: publisher.problem)
    for action in (lambda: publisher.send([message()]), lambda: consumer.take(20), consumer.ack):
        with pytest.raises(BrokerUnavailable, match="Lost the connection"):
            action()


@pytest.mark.chaos
def test_a_silent_peer_is_noticed(rabbitmq, namespace, queue, proxy, closing):
    consumer = closing(RabbitMQ([proxy.through(rabbitmq)], namespace).consumer(queue))
    proxy.silence()
    with pytest.raises(BrokerUnavailable, match="heartbeats stopped"):
        consumer.take(45)


@pytest.mark.chaos
def test_a_paused_consumer_outlives_its_heartbeat(rabbitmq, namespace, queue, publisher, closing):
    publisher.send(numbered(40, size=2**20))
    consumer = closing(RabbitMQ([rabbitmq + "?heartbeat=1"], namespace).consumer(queue))
    until(lambda: consumer._paused)
    assert not consumer._connection.wait(lambda: False, 14)  # pika would give up after 12 s of silence.
    assert [int(each.body) for each in receive(consumer, 40)] == list(range(40))


FROZEN = """
import sys
from dostavka.transports.port import Queue
from dostavka.transports.rabbitmq import RabbitMQ
consumer = RabbitMQ([sys.argv[1]], "unused").consumer(Queue(sys.argv[2]))
print(len(consumer.take(20)), flush=True)
sys.stdin.read()
"""


FORKS = """
import os, sys
from dostavka.transports.port import Queue
from dostavka.transports.rabbitmq import RabbitMQ
consumer = RabbitMQ([sys.argv[1]], "unused").consumer(Queue(sys.argv[2]))
assert consumer.take(20)
if os.fork() == 0:
    sys.stdin.read()
os._exit(0)
"""


def test_a_forked_child_does_not_keep_its_dead_parents_place(rabbitmq, broker, queue, publisher, closing):
    publisher.send([message(b"held")])
    with subprocess.Popen(
        [sys.executable, "-c", FORKS, rabbitmq, queue.name], stdin=subprocess.PIPE
    ) as parent:
        assert parent.wait() == 0
        assert [each.body for each in closing(broker.consumer(queue)).take(10)] == [b"held"]


@pytest.mark.chaos
def test_a_frozen_consumer_loses_its_place_within_a_minute(rabbitmq, broker, queue, publisher, closing):
    publisher.send([message(b"held")])
    command = [sys.executable, "-c", FROZEN, rabbitmq, queue.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as frozen:
        try:
            assert frozen.stdout.readline() == b"1\n"
            frozen.send_signal(signal.SIGSTOP)
            assert [each.body for each in closing(broker.consumer(queue)).take(60)] == [b"held"]
        finally:
            frozen.kill()


@pytest.mark.chaos
def test_a_cluster_survives_the_loss_of_the_queues_leader(closing):
    with servers.RabbitCluster() as cluster:
        broker, queue = RabbitMQ(cluster.urls, "n"), queue_in("n")
        broker.declare(queue)
        publisher, sent = closing(broker.publisher()), numbered(200)
        assert fates(publisher.send(sent[:100])) == ["confirmed"] * 100
        assert cluster.leader_of(queue.name) is cluster.nodes[0]
        cluster.nodes[0].crash()
        until(lambda: publisher.problem)
        publisher = closing(broker.publisher())
        for each in sent[100:]:  # The broker nacks until the queue has a new leader.
            until(lambda each=each: fates(publisher.send([each])) == ["confirmed"])
        consumer, arrived = closing(broker.consumer(queue)), []
        until(lambda: arrived.extend(int(each.body) for each in consumer.take(1)) or 199 in arrived)
        assert list(dict.fromkeys(arrived)) == list(range(200))
