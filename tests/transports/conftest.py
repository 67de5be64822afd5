import contextlib

import pika
import pytest

from dostavka.transports.rabbitmq import RabbitMQ
from tests import servers
from tests.transports.amqp import queue_in


@pytest.fixture
def closing():
    """`closing(thing)` returns the thing, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def broker(rabbitmq, namespace):
    return RabbitMQ([rabbitmq], namespace)


@pytest.fixture
def queue(broker, namespace):
    broker.declare(queue_in(namespace))
    return queue_in(namespace)


@pytest.fixture
def publisher(broker, closing):
    return closing(broker.publisher())


@pytest.fixture
def other_client(rabbitmq, namespace):
    """A channel of plain pika, with confirms."""
    with pika.BlockingConnection(pika.URLParameters(rabbitmq)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


@pytest.fixture
def proxy(rabbitmq):
    with servers.Proxy.to(rabbitmq) as proxy:
        yield proxy
