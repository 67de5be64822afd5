"""The test servers and the proxy do what fault tests rely on."""

import select
import socket
import ssl

import pika
import pytest
from sqlalchemy import NullPool, create_engine, inspect, text
from sqlalchemy.exc import OperationalError

from tests import servers
from tests.waiting import until


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


@pytest.fixture
def proxy(listener):
    with servers.Proxy(*listener.getsockname()) as proxy:
        yield proxy


def dial(proxy):
    return socket.create_connection(("127.0.0.1", proxy.port), timeout=30)


@pytest.fixture
def ends(listener, proxy):
    with dial(proxy) as client, listener.accept()[0] as server:
        server.settimeout(30)
        client.sendall(b"ping")
        assert server.recv(9) == b"ping"
        server.sendall(b"pong")
        assert client.recv(9) == b"pong"
        yield client, server


def hear_nothing(*sockets):
    return not select.select(sockets, [], [], 0.1)[0]


def test_cut_closes_both_ends_and_loses_what_was_held(proxy, ends):
    client, server = ends
    proxy.swallow_replies()
    server.sendall(b"reply")
    assert hear_nothing(client)
    proxy.cut()
    proxy.heal()
    assert client.recv(9) == server.recv(9) == b""


def test_silence_holds_both_directions_until_healed(proxy, ends):
    client, server = ends
    proxy.silence()
    client.sendall(b"request")
    server.sendall(b"reply")
    assert hear_nothing(client, server)
    proxy.heal()
    assert (server.recv(9), client.recv(9)) == (b"request", b"reply")


def test_silence_hides_a_close(proxy, ends):
    client, server = ends
    proxy.silence()
    client.close()
    assert hear_nothing(server)
    proxy.heal()
    assert server.recv(9) == b""


def test_requests_arrive_while_replies_are_swallowed(proxy, ends):
    client, server = ends
    proxy.swallow_replies()
    server.sendall(b"reply")
    client.sendall(b"request")
    assert server.recv(9) == b"request"
    assert hear_nothing(client)


@pytest.mark.parametrize("n", [3, None])
def test_refuse(listener, proxy, n):
    proxy.refuse(n)
    for _ in range(3):
        with dial(proxy) as client:
            assert client.recv(9) == b""
    if n is None:
        proxy.heal()
    with dial(proxy), listener.accept()[0]:
        assert (proxy.refused, proxy.connections) == (3, 1)


def test_a_client_is_dropped_when_the_server_is_down():
    with servers.Proxy("127.0.0.1", servers.free_port()) as proxy, dial(proxy) as client:
        assert client.recv(9) == b""


def test_a_url_keeps_all_but_its_address(proxy):
    through = proxy.through("amqp://me:p%40ss@localhost:5672/%2F?heartbeat=5")
    assert through == f"amqp://me:p%40ss@127.0.0.1:{proxy.port}/%2F?heartbeat=5"


def test_until_returns_the_value_or_says_what_it_waited_for():
    assert until(iter([0, None, "ready"]).__next__) == "ready"
    with pytest.raises(AssertionError, match="the queue to drain"):
        until(lambda: False, timeout=0, message="the queue to drain")


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_each_new_database_is_empty(new_database, dialect):
    for _ in range(2):
        with create_engine(new_database(dialect), poolclass=NullPool).begin() as connection:
            assert inspect(connection).get_table_names() == []
            connection.execute(text("CREATE TABLE notes (id integer)"))


@pytest.mark.parametrize("server", ["postgres", "mariadb"])
def test_a_database_is_dropped_under_an_open_transaction(request, server):
    url = servers.create_database(request.getfixturevalue(server))
    engine = create_engine(url, poolclass=NullPool)
    connection = engine.connect()
    connection.execute(text("CREATE TABLE notes (id integer)"))
    connection.execute(text("INSERT INTO notes VALUES (1)"))
    servers.drop_database(url)
    connection.invalidate()
    with pytest.raises(OperationalError, match=r"does not exist|Unknown database"):
        engine.connect()


def test_a_namespace_is_forgotten(rabbitmq, namespace):
    queue = f"{namespace}.unusual"
    with pika.BlockingConnection(pika.URLParameters(rabbitmq)) as connection:
        connection.channel().exchange_declare(namespace)
        connection.channel().queue_declare(queue, durable=True)
        servers.forget_later(rabbitmq, queue)
        servers.forget_namespace(rabbitmq, namespace)
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="no queue"):
            connection.channel().queue_declare(queue, passive=True)
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="no exchange"):
            connection.channel().exchange_declare(namespace, passive=True)


@pytest.mark.chaos
@pytest.mark.parametrize("kind", [servers.Postgres, servers.MariaDB])
def test_a_database_comes_back_with_its_data(kind):
    with kind() as server:
        engine = create_engine(servers.create_database(server.url), poolclass=NullPool)
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE notes AS SELECT 7 AS id"))
        for end in (server.crash, server.stop):
            end()
            with pytest.raises(OperationalError):
                engine.connect()
            server.start()
            with engine.connect() as connection:
                assert connection.scalar(text("SELECT id FROM notes")) == 7


def leave_message(parameters):
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("notes", durable=True, arguments={"x-queue-type": "quorum"})
        channel.basic_publish("", "notes", b"kept")


def read_message(url):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        return next(connection.channel().consume("notes", inactivity_timeout=30))[2]


@pytest.mark.chaos
@pytest.mark.timeout(900)  # The first run installs RabbitMQ 4.
@pytest.mark.parametrize(("kind", "version"), [(servers.RabbitMQ, ""), (servers.RabbitMQ4, "4.0.")])
def test_a_broker_serves_tls_and_comes_back_with_its_data(kind, version):
    with kind({"max_message_size": 4096}, tls=True) as broker:
        assert broker.ctl("version").startswith(version)
        assert "4096" in broker.ctl("eval", "application:get_env(rabbit, max_message_size).")
        parameters = pika.URLParameters(broker.tls_url)
        parameters.ssl_options = pika.SSLOptions(ssl.create_default_context(cafile=broker.ca_file))
        leave_message(parameters)
        broker.save_queues()
        for end in (broker.crash, broker.stop):
            end()
            with pytest.raises(pika.exceptions.AMQPConnectionError):
                read_message(broker.url)
            broker.start()
            assert read_message(broker.url) == b"kept"


@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_a_cluster_outlives_the_leader_of_a_queue():
    with servers.RabbitCluster(3) as cluster:
        leave_message(pika.URLParameters(cluster.urls[1]))
        leader = cluster.leader_of("notes")
        assert leader is cluster.nodes[1]
        leader.crash()
        assert read_message(cluster.leader_of("notes").url) == b"kept"
        cluster.stop()
        cluster.start()
        assert read_message(cluster.leader_of("notes").url) == b"kept"


@pytest.mark.chaos
def test_pgbouncer_shares_one_session_between_clients(new_database):
    with servers.PgBouncer(new_database("postgresql")) as pooler:
        engine = create_engine(pooler.url, poolclass=NullPool, isolation_level="AUTOCOMMIT")
        with engine.connect() as first, engine.connect() as second:
            backend = text("SELECT pg_backend_pid()")
            assert first.scalar(backend) == second.scalar(backend)
