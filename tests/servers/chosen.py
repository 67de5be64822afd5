"""Which release of each server the tests start: the system's, unless an environment variable names another."""

import os

from .databases import MariaDB, Postgres
from .mysql import MySQL
from .postgres_releases import Postgres13, Postgres15, Postgres18
from .rabbitmq import RabbitMQ
from .rabbitmq_releases import RabbitMQ4, RabbitMQ43, RabbitMQ310

RELEASES = {
    "rabbitmq": {"system": RabbitMQ, "3.10": RabbitMQ310, "4.0": RabbitMQ4, "4.3": RabbitMQ43},
    "postgres": {"system": Postgres, "13": Postgres13, "15": Postgres15, "18": Postgres18},
    "mysql": {"system": MariaDB, "9.7": MySQL},
}


def release_variable(server):
    return f"DOSTAVKA_TEST_{server.upper()}_RELEASE"


def chosen(server, release=None):
    """Return the class of "rabbitmq", "postgres" or "mysql"."""
    variable, releases = release_variable(server), RELEASES[server]
    release = release or os.environ.get(variable) or "system"
    if release not in releases:
        raise ValueError(f"{variable} is {release!r}. It must be one of: {', '.join(releases)}.")
    return releases[release]
