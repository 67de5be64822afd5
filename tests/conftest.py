"""Servers, databases and names that any test may ask for."""

import contextlib
import functools
import gc
import os
import secrets
from pathlib import Path

import pika.channel
import pymysql
import pytest

from dostavka.transports.rabbitmq import broker
from tests import servers

BROKER = pytest.StashKey()


def pytest_configure(config):
    broker.SETTLE = 0  # Only a broker that crashes needs the pause, and those tests save its queues.
    # Tests use pika's blocking client because the oldest supported pika has no other.
    config.addinivalue_line("filterwarnings", r"ignore:BlockingConnection:DeprecationWarning:tests\..*")


def pytest_collection_finish():
    """Keep the garbage collector from walking over every imported library and collected test, again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_tls_context_for_pymysql():
    """PyMySQL loads all the system's certificates for each connection, which is half of what a MySQL test costs."""
    create = pymysql.Connection._create_ssl_ctx
    default = functools.cache(lambda: create(None, {}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            pymysql.Connection,
            "_create_ssl_ctx",
            lambda connection, options: create(connection, options) if options else default(),
        )
        yield


@contextlib.contextmanager
def url_of(variable, kind):
    if url := os.environ.get(variable):
        yield url
    else:
        with kind() as server:
            yield server.url


@pytest.fixture(scope="session")
def postgres():
    """The admin URL of the PostgreSQL that all tests share. A test that breaks a server starts its own."""
    with url_of("DOSTAVKA_TEST_POSTGRES", servers.chosen("postgres")) as url:
        yield url


@pytest.fixture(scope="session")
def mariadb():
    with url_of("DOSTAVKA_TEST_MYSQL", servers.chosen("mysql")) as url:
        yield url


@pytest.fixture(scope="session")
def rabbitmq(pytestconfig):
    with url_of("DOSTAVKA_TEST_RABBITMQ", servers.chosen("rabbitmq")) as url:
        pytestconfig.stash[BROKER] = url
        yield url


@pytest.fixture
def new_database(request, tmp_path):
    """`new_database("postgresql" | "mysql" | "sqlite")` gives the URL of an empty database."""
    with contextlib.ExitStack() as cleanup:

        def create(dialect):
            if dialect == "sqlite":
                return f"sqlite:///{tmp_path}/test_{secrets.token_hex(6)}.db"
            server = request.getfixturevalue({"postgresql": "postgres", "mysql": "mariadb"}[dialect])
            url = servers.create_database(server)
            cleanup.callback(servers.drop_database, url)
            return url

        yield create


@pytest.fixture
def namespace(request):
    """A unique name. Queues and exchanges that begin with it leave the shared broker afterwards."""
    name = f"test{secrets.token_hex(6)}"
    with declared("queue", name) as queues, declared("exchange", name) as exchanges:
        yield name
    # The test may have asked for the broker at run time. A test without one must not start it.
    if "rabbitmq" in request.fixturenames:
        servers.forget_namespace(request.config.stash[BROKER], name, queues, exchanges)


@contextlib.contextmanager
def declared(kind, prefix):
    """Collect the names of the queues or exchanges that this process declares through pika."""
    names = set()
    declare = getattr(pika.channel.Channel, f"{kind}_declare")

    def note(channel, *args, **options):
        name = args[0] if args else options[kind]
        if name.startswith(prefix) and len(name.encode()) < 256:
            names.add(name)
        return declare(channel, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pika.channel.Channel, f"{kind}_declare", note)
        yield names


@pytest.fixture(scope="session")
def shared():
    """The folder of public schemas beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is missing")
    return folder
