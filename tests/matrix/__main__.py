"""One leg of the matrix, under `python -m tests.servers`. It says what it runs on, and passes its arguments to pytest."""

import os
import platform
import sqlite3
import sys
import warnings
from importlib import metadata

import pika
from sqlalchemy import text

from tests.matrix.oldest import pins
from tests.servers.chosen import release_variable
from tests.servers.databases import admin

SUITES = [
    "tests/chaos/test_chaos.py::test_a_short_run_keeps_the_promises",
    "tests/conformance",
    "tests/transports",
    "tests/integrations",
    "tests/test_setup.py",
]

DJANGO = ["tests/with_django"]
WITHOUT_DJANGO_ON_POSTGRESQL = ["-k", "not django_postgresql"]


def server_versions():
    def ask(variable, statement):
        with admin(os.environ[variable]) as connection:
            return connection.scalar(text(statement))

    # The oldest supported pika has no other client.
    warnings.filterwarnings("ignore", "BlockingConnection", DeprecationWarning)
    with pika.BlockingConnection(pika.URLParameters(os.environ["DOSTAVKA_TEST_RABBITMQ"])) as connection:
        rabbitmq = connection._impl.server_properties["version"]
    return {
        "rabbitmq": rabbitmq,
        "postgres": ask("DOSTAVKA_TEST_POSTGRES", "SHOW server_version"),
        "mysql": ask("DOSTAVKA_TEST_MYSQL", "SELECT version()"),
    }


def main(arguments):
    versions = server_versions()
    for server, version in versions.items():
        print(server, version)
        # The versions in Debian's unstable suite move on.
        release = os.environ.get(release_variable(server))
        if release and not version.startswith(f"{release}."):
            sys.exit(
                f"This leg is for {server} {release}, but got {version}. Update tests/servers and the docs."
            )
    print("sqlite", sqlite3.sqlite_version)
    print("python", platform.python_version())
    libraries = [pin.partition("==")[0] for pin in pins()]
    print(", ".join(f"{name} {metadata.version(name)}" for name in libraries), flush=True)
    # Django itself refuses PostgreSQL 13.
    django = WITHOUT_DJANGO_ON_POSTGRESQL if versions["postgres"].startswith("13.") else DJANGO
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *SUITES, *django, *arguments])


main(sys.argv[1:])
