"""Throw-away servers on loopback, for tests and benchmarks."""

from .cluster import RabbitCluster
from .databases import MariaDB, Postgres, create_database, drop_database
from .mysql import MySQL
from .packages import ensure
from .pgbouncer import PgBouncer
from .process import PASSWORD, USER, free_port
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .rabbitmq4 import RabbitMQ4
from .remote import RemotePostgres
from .topology import forget_later, forget_namespace

__all__ = [
    "PASSWORD",
    "USER",
    "MariaDB",
    "MySQL",
    "PgBouncer",
    "Postgres",
    "Proxy",
    "RabbitCluster",
    "RabbitMQ",
    "RabbitMQ4",
    "RemotePostgres",
    "create_database",
    "drop_database",
    "ensure",
    "forget_later",
    "forget_namespace",
    "free_port",
]
