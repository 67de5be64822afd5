"""Another system, on an AMQP client that shares no code with ours."""

import asyncio
import contextlib
import json

import aio_pika

from tests.waiting import until


class Peer(contextlib.ExitStack):
    def __init__(self, url, namespace):
        super().__init__()
        self._namespace = namespace
        self._run = self.enter_context(asyncio.Runner()).run
        self._connection = self._run(aio_pika.connect(url))
        self.callback(lambda: self._run(self._connection.close()))
        self._channel = self._run(self._open())

    async def _open(self):
        return await self._connection.channel()

    def exchange(self, name, kind="topic"):
        exchange = self._run(self._channel.declare_exchange(f"{self._namespace}-{name}", kind, durable=True))
        self.callback(lambda: self._run(exchange.delete()))
        return exchange.name

    def queue(self, name, exchange=None, key="#", **arguments):
        name = f"{self._namespace}-{name}"
        queue = self._run(self._channel.declare_queue(name, durable=True, arguments=arguments))
        self.callback(lambda: self._run(self._channel.queue_delete(name)))
        if exchange is not None:
            self._run(queue.bind(exchange, key))
        return name

    def send(self, exchange, key, body, **properties):
        """aio-pika makes up a message_id if none is given."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        message = aio_pika.Message(body, **properties)

        async def publish():
            channel = await self._channel.get_underlay_channel()
            await channel.basic_publish(
                body, exchange=exchange, routing_key=key, properties=message.properties
            )

        self._run(publish())

    def call(self, exchange, key, body, **properties):
        """Send with RabbitMQ's direct reply-to, and wait for the answer."""
        name, answers = "amq.rabbitmq.reply-to", asyncio.Queue()
        channel = self._run(self._channel.get_underlay_channel())
        self._run(channel.basic_consume(name, answers.put, no_ack=True))
        self.send(exchange, key, body, reply_to=name, **properties)
        return self._run(asyncio.wait_for(answers.get(), 30))

    def receive(self, name):
        queue = self._run(self._channel.get_queue(name))
        return until(lambda: self._run(queue.get(no_ack=True, fail=False)))

    def consumers(self, name):
        return self._run(self._channel.declare_queue(name, passive=True)).declaration_result.consumer_count
