"""RabbitMQ as a transport, over AMQP 0-9-1."""

from dostavka.transports.rabbitmq.broker import RabbitMQ

__all__ = ["RabbitMQ"]
