"""Deleting a test's queues and exchanges. AMQP cannot list them, so their names are collected."""

import pika

# Tried for every namespace, because a queue that a child process declares goes unseen.
COMMON_SUBSCRIPTIONS = ("audit", "catalog", "editorial", "consumer", "receiver", "sender")

_queues = set()


def forget_later(url, queue):
    """Have a queue deleted when the test that uses the `namespace` fixture ends."""
    _queues.add((url, queue))


def forget_namespace(url, namespace, queues=(), exchanges=()):
    """Delete a namespace's exchange, its usual queues, those named, and those given to `forget_later`."""
    registered = {queue for broker, queue in _queues if broker == url}
    _queues.clear()
    usual = [f"{namespace}.{subscription}" for subscription in COMMON_SUBSCRIPTIONS]
    usual += [f"{queue}.dostavka-checkpoint" for queue in usual] + [f"{namespace}.shop.dostavka-answers"]
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        for queue in {*usual, *queues, *registered}:
            try:
                channel.queue_delete(queue)
            except pika.exceptions.ChannelClosedByBroker:  # Exclusive, so it goes with its connection.
                channel = connection.channel()
        for exchange in {namespace, *exchanges}:
            channel.exchange_delete(exchange)
