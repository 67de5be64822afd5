"""Throw-away servers on loopback, for tests and benchmarks."""

from .chosen import chosen
from .cluster import RabbitCluster
from .databases import MariaDB, Postgres, create_database, drop_database
from .mysql import MySQL
from .packages import ensure
from .pgbouncer import PgBouncer
from .process import PASSWORD, USER, free_port
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .rabbitmq_releases import RabbitMQ4, RabbitMQ43
from .remote import RemotePostgres
from .replicated import Standby, SynchronousPair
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
    "RabbitMQ43",
    "RemotePostgres",
    "Standby",
    "SynchronousPair",
    "chosen",
    "create_database",
    "drop_database",
    "ensure",
    "forget_later",
    "forget_namespace",
    "free_port",
]
