import pytest

from dostavka.errors import TopologyError
from dostavka.transports.port import Binding, Queue, QueueState
from tests.transports.amqp import fates, message, queue_in, receive
from tests.waiting import until


def test_declaring_is_repeatable_and_restores_a_deleted_queue(broker, namespace, other_client):
    queue = queue_in(namespace)
    broker.declare()
    assert broker.inspect(queue.name) is None
    broker.declare(queue)
    broker.declare(queue)
    other_client.queue_delete(queue.name)
    broker.declare(queue)
    assert broker.inspect(queue.name) == QueueState(0, 0)


def test_inspect_counts_messages_and_consumers(broker, queue, publisher, closing):
    publisher.send([message(), message()])
    until(lambda: broker.inspect(queue.name) == QueueState(2, 0))
    receive(closing(broker.consumer(queue)), 2)
    until(lambda: broker.inspect(queue.name) == QueueState(0, 1))


def test_a_queue_with_other_arguments_is_one_clear_error(broker, namespace, other_client):
    queue = queue_in(namespace)
    arguments = {"x-queue-type": "quorum", "x-single-active-consumer": True, "x-delivery-limit": 5}
    other_client.queue_declare(queue.name, durable=True, arguments=arguments)
    expected = f"queue '{queue.name}' .* x-delivery-limit is '5', and must be '2000000000'; .*delete it"
    with pytest.raises(TopologyError, match=expected):
        broker.declare(queue)


def test_an_exchange_of_another_type_is_one_clear_error(broker, namespace, other_client):
    other_client.exchange_declare(namespace, "fanout", durable=True)
    for action in (broker.declare, broker.publisher):
        with pytest.raises(TopologyError, match=f"'{namespace}' .* type is 'fanout', and must be 'topic'"):
            action()


def test_a_foreign_exchange_is_bound_but_never_declared(broker, namespace, other_client, closing):
    foreign = f"{namespace}-foreign"
    queue = Queue(f"{namespace}.receiver", (Binding(foreign, "k"),))
    for _ in range(2):
        with pytest.raises(TopologyError, match=f"exchange '{foreign}'.* does not exist"):
            broker.declare(queue)
    other_client.exchange_declare(foreign, "direct")
    broker.declare(queue)
    other_client.basic_publish(foreign, "k", b"theirs")
    assert receive(closing(broker.consumer(queue)), 1)[0].body == b"theirs"


def test_a_foreign_queue_is_read_but_never_declared_or_bound(
    broker, namespace, other_client, publisher, closing
):
    queue = Queue(f"{namespace}.theirs", queue_in(namespace).bindings, owned=False)
    for action in (broker.declare, broker.consumer):
        with pytest.raises(TopologyError, match="belongs to another system"):
            action(queue)
    other_client.queue_declare(queue.name, durable=True)
    broker.declare(queue)
    assert fates(publisher.send([message()])) == ["unrouted"]
    other_client.basic_publish("", queue.name, b"theirs")
    assert receive(closing(broker.consumer(queue)), 1)[0].body == b"theirs"


def test_unbinding_stops_delivery_and_forgives_what_is_missing(broker, namespace, queue, publisher):
    broker.unbind(f"{namespace}.missing", queue.bindings)
    assert fates(publisher.send([message()])) == ["confirmed"]
    broker.unbind(queue.name, [Binding(f"{namespace}-none", "k"), Binding(namespace, "k"), *queue.bindings])
    assert fates(publisher.send([message()])) == ["unrouted"]


@pytest.mark.parametrize(("name", "reason"), [("é" * 128, "256 bytes"), ("amq.ours", "reserved prefix")])
def test_an_impossible_queue_name_is_explained(broker, name, reason):
    with pytest.raises(TopologyError, match=reason):
        broker.declare(Queue(name))
