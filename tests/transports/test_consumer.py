import base64
import struct
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from dostavka.errors import BrokerUnavailable, TopologyError
from tests.transports.amqp import RawProperties, message, numbered, queue_in, receive, with_header
from tests.waiting import until


def test_only_what_was_taken_is_acknowledged(broker, queue, publisher, closing):
    publisher.send(numbered(1500))
    first = closing(broker.consumer(queue))
    until(lambda: len(first._connection.reader.messages) == 1500)
    assert len(first.take(5)) == 1000
    first.ack()
    first.ack()
    assert len(first.take(5)) == 500
    first.close()
    second = closing(broker.consumer(queue))
    assert [int(each.body) for each in receive(second, 500)] == list(range(1000, 1500))
    assert second.take(0.05) == []


def test_one_consumer_is_active_and_the_next_takes_over(broker, queue, publisher, closing):
    first, second = closing(broker.consumer(queue)), closing(broker.consumer(queue))
    publisher.send(numbered(10))
    receive(first, 10)
    first.close()
    publisher.send([message(b"next")])
    assert receive(second, 1)[0].body == b"next"


def test_undecodable_properties_do_not_stop_the_queue(broker, queue, other_client, closing):
    undecodable = [  # No NaN: RabbitMQ 3.10 drops the connection that sends one.
        with_header(b"T" + struct.pack(">Q", 1_700_000_000_000)),
        with_header(b"V", name=b"\xff"),
        b"\x00\x80\x01\xff",
    ]
    for raw in undecodable:
        other_client.basic_publish("", queue.name, b"\xff", RawProperties(raw))
    other_client.basic_publish("", queue.name, b"good")
    *bad, good = receive(closing(broker.consumer(queue)), 4)
    assert [(each.body, "undecodable" in each.properties) for each in bad] == [(b"\xff", True)] * 3
    assert undecodable[0][6:] in base64.b64decode(bad[0].properties["raw"])
    assert (good.body, "undecodable" in good.properties) == (b"good", False)


def test_memory_is_bounded_while_nobody_takes(broker, queue, publisher, closing):
    for _ in range(8):
        publisher.send(numbered(10, size=2**20))
    tracemalloc.start()
    try:
        consumer = closing(broker.consumer(queue))
        until(lambda: consumer._paused)
        assert not consumer._connection.wait(lambda: len(consumer._connection.reader.messages) > 20, 1)
        seen = 0
        while seen < 80:
            sizes = [len(each.body) for each in consumer.take(20)]
            assert 0 < sum(sizes) <= 8 * 2**20
            seen += len(sizes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * 2**20


def test_a_deleted_queue_ends_the_consumer(broker, queue, other_client, closing):
    consumer = closing(broker.consumer(queue))
    other_client.queue_delete(queue.name)
    with pytest.raises(BrokerUnavailable, match=f"cancelled the consumer of '{queue.name}'"):
        consumer.take(20)


def test_a_closed_channel_ends_the_consumer(broker, queue, closing):
    consumer = closing(broker.consumer(queue))
    consumer._taken_tag = 99  # The broker answers an unknown tag by closing the channel.
    consumer.ack()
    with pytest.raises(BrokerUnavailable, match=r"closed the channel .*406"):
        consumer.take(20)


def test_a_missing_queue_names_setup(broker, namespace):
    with pytest.raises(TopologyError, match="dostavka setup"):
        broker.consumer(queue_in(namespace))


def test_closing_interrupts_take_and_leaves_no_thread(broker, queue):
    before = set(threading.enumerate())
    consumer = broker.consumer(queue)
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(consumer.take, 60)
        until(taking.running)
        consumer.close()
        consumer.close()
        assert isinstance(taking.exception(10), BrokerUnavailable)
    assert set(threading.enumerate()) <= before
