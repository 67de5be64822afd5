"""Throw-away servers on loopback, for tests and benchmarks."""

from .databases import MariaDB, Postgres, create_database, drop_database
from .packages import ensure
from .process import PASSWORD, USER, free_port
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .topology import forget_later, forget_namespace

__all__ = [
    "PASSWORD",
    "USER",
    "MariaDB",
    "Postgres",
    "Proxy",
    "RabbitMQ",
    "create_database",
    "drop_database",
    "ensure",
    "forget_later",
    "forget_namespace",
    "free_port",
]
