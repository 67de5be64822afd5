"""Connections that outlive their use: read-only ones, idle ones, and those to a former primary."""

import threading
import time

import pytest
from sqlalchemy import make_url, text

from dostavka import Retry, operations
from dostavka.relay.relay import Relay
from tests import servers
from tests.faults.checks import blamed, drained, problems
from tests.isolation.support import ONCE, POSTGRESQL, on_stacks
from tests.servers.databases import admin
from tests.waiting import until
from tests.world import Other, Step, World, record, steps


@pytest.fixture
def world(stack, rabbitmq, namespace, new_database):
    world = World(stack, rabbitmq, namespace, new_database)
    with world.cleanup:
        yield world


def alter_database(postgres, url, change):
    with admin(postgres) as connection:
        connection.execute(text(f"ALTER DATABASE {make_url(url).database} {change}"))


def end_connections(postgres, url):
    statement = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = :name"
    with admin(postgres) as connection:
        connection.execute(text(statement), {"name": make_url(url).database})


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_connections_that_were_opened_read_only_are_replaced(world, postgres):
    shop, catalog, url = world.service("shop"), world.service("catalog"), world.url("catalog")
    writer = world.service("catalog", database=world.engine(catalog))
    world.subscriber("audit", Other).setup()

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        ctx.publish(Other(key=step.key, n=step.n))

    runtime = world.start(shop, catalog)
    world.publish(shop, *steps(keys=4, each=1)[0])
    world.expect(catalog, steps(keys=4, each=1)[1])

    alter_database(postgres, url, "SET default_transaction_read_only = on")
    end_connections(postgres, url)
    events, expected = steps(keys=4, each=2, start=1)
    world.publish(shop, *events)
    until(lambda: all(part in problems(runtime) for part in ("relay", "intake", "heartbeat", "read-only")))
    alter_database(postgres, url, "RESET default_transaction_read_only")

    world.expect(catalog, expected)
    drained(world, writer, "outbox")
    until(lambda: runtime.health().ready, message=lambda: problems(runtime))


class MariaDBWithAnOrdinaryUser(servers.MariaDB):
    """`read_only` does not hold back a user with every right."""

    def prepare(self):
        super().prepare()
        grant = f"GRANT ALL ON `test\\_%`.* TO app@'127.0.0.1' IDENTIFIED BY '{servers.PASSWORD}';\n"
        self.write("init.sql", (self.folder / "init.sql").read_text() + grant)


@pytest.mark.chaos
def test_connections_to_a_mariadb_that_was_read_only_go_on(new_world):
    with MariaDBWithAnOrdinaryUser() as server:
        url = servers.create_database(server.url)
        with admin(server.url) as connection:
            world = new_world(None, "mysql", lambda dialect: url.replace(f"//{servers.USER}:", "//app:"))
            catalog = world.subscriber()
            with world.cleanup:
                runtime = world.start(catalog)
                connection.execute(text("SET GLOBAL read_only = 1"))
                until(lambda: "read-only" in problems(runtime))
                connection.execute(text("SET GLOBAL read_only = 0"))

                events, expected = steps(keys=4, each=2)
                world.publish(catalog, *events)

                world.expect(catalog, expected)
                assert not blamed(world, catalog)


def test_a_connection_that_only_reads_leaves_a_former_primary_too(new_world):
    with servers.Postgres() as old, servers.Proxy.to(old.url) as address:
        url = address.through(servers.create_database(old.url))
        world = new_world(None, databases=lambda dialect: url)
        catalog = world.subscriber()
        with servers.Standby(old) as new, world.cleanup:
            runtime = world.start(catalog)
            world.publish(catalog, Step(key="a", n=0))
            world.expect(catalog, {"a": [0]})
            drained(world, catalog)

            # The old primary stays up, read-only, with all its connections. New ones reach its successor.
            with admin(old.url) as former, admin(new.url) as successor:
                former.execute(text("ALTER SYSTEM SET default_transaction_read_only = on"))
                written = former.scalar(text("SELECT pg_current_wal_insert_lsn()"))
                has_it = text("SELECT pg_last_wal_replay_lsn() >= CAST(:written AS pg_lsn)")
                until(lambda: successor.scalar(has_it, {"written": written}))
                successor.execute(text("SELECT pg_promote()"))
                address.target = ("127.0.0.1", new.port)
                former.execute(text("SELECT pg_reload_conf()"))
            world.engine(catalog).dispose()
            world.publish(world.service("catalog"), Step(key="a", n=1))

            world.expect(catalog, {"a": [0, 1]}, timeout=15)
            until(lambda: runtime.health().ready, message=lambda: problems(runtime))


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
def test_a_message_that_got_a_forgotten_ones_number_does_not_pass_for_sent(
    rabbitmq, new_world, monkeypatch, dialect
):
    world = new_world(rabbitmq, dialect)
    shop, catalog, write_down = world.service("shop"), world.subscriber(), Relay._record
    shop.setup()
    world.publish(shop, Step(key="forgotten", n=0))
    [(seq,)] = world.query(shop, "SELECT seq FROM dostavka_outbox")

    def fail_over_behind_a_pooler(relay, sql, this_round):
        if [message.key for message in this_round.confirmed] == ["forgotten"]:
            world.query(shop, "DELETE FROM dostavka_outbox")
            world.publish(shop, Step(key="newer", n=0))
            world.query(shop, "UPDATE dostavka_outbox SET seq = :seq", seq=seq)
        write_down(relay, sql, this_round)

    monkeypatch.setattr(Relay, "_record", fail_over_behind_a_pooler)
    world.start(catalog, shop)

    world.expect(catalog, {"forgotten": [0], "newer": [0]}, timeout=10)


def open_transactions(world, service):
    statement = (
        "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database"
        " WHERE d.datname = current_database() AND relation = 'effects'::regclass"
    )
    return world.query(service, statement)[0][0]


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_each_overrun_is_ended_under_idle_session_timeout(world, postgres):
    catalog, release = world.service("catalog"), threading.Event()
    alter_database(postgres, world.url("catalog"), "SET idle_session_timeout = '300ms'")

    @world.on(catalog, Step, retry=ONCE, timeout=0.8)
    def handle(step, ctx, work):
        record(step, ctx, work)
        work.wait(release)

    world.start(catalog)
    world.cleanup.callback(release.set)
    operator = world.service("catalog", database=world.engine(catalog))

    for count, key in enumerate(("first", "second"), 1):
        with world.engine(catalog).begin() as connection:
            operator.publish(connection, Step(key=key, n=0))
        until(lambda: open_transactions(world, catalog), 20)
        until(lambda: not open_transactions(world, catalog), 10, "its transaction is still open")
        world.wait_dead(catalog, count)
    assert {letter.reason for letter in operations.dead_letters(operator)} == {"timeout"}


def test_an_overrun_is_ended_once_the_database_takes_connections_again(postgres, new_world, new_database):
    with servers.Proxy.to(postgres) as proxy:
        world = new_world(None, databases=lambda dialect: proxy.through(new_database(dialect)))
        catalog, release, runs = world.service("catalog"), threading.Event(), []

        @world.on(catalog, Step, retry=Retry(delay=3600), timeout=0.5)
        def handle(step, ctx, work):
            record(step, ctx, work)
            runs.append(time.monotonic())
            if len(runs) == 1:
                proxy.refuse()
                work.wait(release)

        with world.cleanup:
            world.start(catalog)
            world.cleanup.callback(release.set)
            world.publish(catalog, Step(key="a", n=0))
            until(lambda: runs and time.monotonic() > runs[0] + 1)
            assert open_transactions(world, catalog)

            proxy.heal()

            until(lambda: not open_transactions(world, catalog), 10, "its transaction is still open")
