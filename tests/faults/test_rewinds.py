"""A subscriber's database that goes back in time: by a failover to a lagging replica, or by a restore."""

import re
import threading

import pytest
from sqlalchemy import create_engine, text

from dostavka import Retention, operations
from dostavka.gaps import rewinds
from dostavka.runtime.retention import Cleaner
from tests import servers
from tests.faults.checks import drained
from tests.isolation.support import POSTGRESQL, on_stacks
from tests.servers.databases import admin
from tests.waiting import until
from tests.world import Step, World, record, steps


def gap(service):
    [subscription] = operations.status(service, broker_timeout=None).subscriptions
    return subscription.gap_advice


def checked(service, runtime):
    """Wait until a running service has compared its database with what it knows."""
    [history] = runtime.rewind_watch.histories.values()
    for _ in range(2):  # the first check may have begun already
        before = history.checked_at
        until(lambda: history.checked_at > before)  # noqa: B023
    return gap(service)


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(rewinds, "IDLE", 0.1)


class Backup:
    """The rows of a service's receipts and effects. `restore` puts them back in one transaction."""

    TABLES = ("effects", "dostavka_subscriptions", "dostavka_receipts", "dostavka_inbox", "dostavka_rewinds")

    def __init__(self, world, service):
        self._engine = world.engine(service)
        with self._engine.connect() as connection:
            self._rows = {
                name: [dict(row) for row in connection.execute(text(f"SELECT * FROM {name}")).mappings()]
                for name in self.TABLES
            }

    def restore(self):
        with self._engine.begin() as connection:
            for name, rows in self._rows.items():
                connection.execute(text(f"DELETE FROM {name}"))
                for row in rows:
                    columns = [column for column in row if (name, column) != ("effects", "id")]
                    values = ", ".join(f":{column}" for column in columns)
                    connection.execute(
                        text(f"INSERT INTO {name} ({', '.join(columns)}) VALUES ({values})"), row
                    )


def handled_after_a_backup(world, shop, catalog):
    """Have one message handled before a backup, and two after it. Returns the backup and the running service."""
    world.start(shop)
    runtime = world.start(catalog)
    world.publish(shop, Step(key="a", n=0))
    world.expect(catalog, {"a": [0]})
    backup = Backup(world, catalog)
    world.publish(shop, Step(key="a", n=1), Step(key="a", n=2))
    world.expect(catalog, {"a": [0, 1, 2]})
    drained(world, shop, "outbox")
    return backup, runtime


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_a_restore_while_nothing_runs_is_reported_once_and_resend_repairs_it(rabbitmq, new_world, dialect):
    world = new_world(rabbitmq, dialect)
    shop, catalog = world.service("shop"), world.subscriber()
    backup, runtime = handled_after_a_backup(world, shop, catalog)
    runtime.stop()
    catalog.setup()
    assert not gap(catalog)

    for _ in range(2):  # the second restore also undoes the report of the first
        backup.restore()
        world.subscriber().setup()
        assert "gone back in time" in gap(catalog)
        operations.clear_gap(catalog)
        catalog.setup()
        assert not gap(catalog)

    with catalog.start() as runtime:
        operations.resend(shop, "catalog")
        world.expect(catalog, {"a": [0, 1, 2]})
        assert not checked(catalog, runtime)


def test_a_restore_is_reported_by_a_process_that_never_saw_the_lost_messages(world, app):
    shop, catalog = world.service("shop"), world.subscriber()
    backup, runtime = handled_after_a_backup(world, shop, catalog)
    standby = world.cleanup.enter_context(world.subscriber().start())
    runtime.stop()

    backup.restore()

    advice = checked(catalog, standby)
    assert advice
    [finding] = [one for one in operations.doctor(catalog) if one.check == "gap"]
    assert "gone back in time" in finding.text
    arguments = re.search("`dostavka resend PRODUCER_APP (.+?)`", advice)[1].split()
    assert app(world, "shop").command("resend", *arguments).returncode == 0
    world.expect(catalog, {"a": [0, 1, 2]})


def test_the_loss_of_what_was_stored_since_the_last_checkpoint_is_reported(world, monkeypatch):
    monkeypatch.setattr(rewinds, "BUSY", 3600)
    monkeypatch.setattr(rewinds, "IDLE", 3600)
    shop, catalog = world.service("shop"), world.subscriber()
    backup, runtime = handled_after_a_backup(world, shop, catalog)

    backup.restore()  # no connection is lost, as behind a pooler
    world.publish(shop, Step(key="b", n=0))
    world.expect(catalog, {"a": [0], "b": [0]})
    runtime.stop()

    assert "gone back in time" in gap(catalog)


def test_a_receipt_that_has_expired_is_no_gap_even_once_receipts_are_kept_longer(world):
    shop, forgetful = world.service("shop"), world.subscriber(retention=Retention(receipts=0.3))
    _, runtime = handled_after_a_backup(world, shop, forgetful)
    runtime.stop()
    cleaner = Cleaner(forgetful, forgetful.database.connection())
    until(lambda: cleaner.trim() or not world.query(forgetful, "SELECT 1 FROM dostavka_receipts"))

    world.subscriber().setup()

    assert not gap(forgetful)


def test_a_database_that_takes_a_queue_over_has_no_gap(world, new_database):
    shop, empty = world.service("shop"), world.subscriber(database=new_database("sqlite"))
    _, runtime = handled_after_a_backup(world, shop, world.subscriber())
    runtime.stop()

    empty.setup(take_over=True)
    empty.setup()

    assert not gap(empty)


def test_messages_flow_and_a_restore_is_noticed_though_no_checkpoint_can_be_saved(world, channel, caplog):
    channel.queue_declare(f"{world.namespace}.catalog.dostavka-checkpoint", durable=True)  # other arguments
    shop, catalog = world.service("shop"), world.subscriber()
    backup, runtime = handled_after_a_backup(world, shop, catalog)
    assert not checked(catalog, runtime)
    assert runtime.health().ready
    assert caplog.text.count("exists with other arguments") == 1

    backup.restore()

    assert checked(catalog, runtime)


@on_stacks(POSTGRESQL, always=["postgresql"])
def test_a_failover_to_a_lagging_replica_loses_no_later_message_and_is_reported(
    stack, rabbitmq, namespace, new_database
):
    with (
        servers.Postgres() as primary,
        servers.Proxy.to(primary.url) as address,
        servers.Proxy.to(primary.url) as replication,
    ):
        urls = iter([address.through(servers.create_database(primary.url)), new_database("postgresql")])
        world = World(stack, rabbitmq, namespace, lambda dialect: next(urls))
        catalog, shop, release = world.service("catalog"), world.service("shop"), threading.Event()
        operator = world.service("catalog", database=create_engine(world.url("catalog"), pool_pre_ping=True))
        holding = []

        @world.on(catalog, Step)
        def handle(step, ctx, work):
            if step.note == "hold":
                holding.append(step)
                work.wait(release)
            record(step, ctx, work)

        primary.url = replication.through(primary.url)
        with servers.Standby(primary) as replica, world.cleanup:
            world.cleanup.callback(operator.database.engine.dispose)
            world.start(shop, catalog)
            world.cleanup.callback(release.set)
            world.publish(shop, Step(key="before", n=0))
            replicated = world.url("catalog").replace(f":{address.port}/", f":{replica.port}/")
            until(lambda: count_effects(replicated) == 1)

            # What follows never reaches the replica: three messages that are handled, and four that workers hold.
            replication.silence()
            world.publish(shop, *[Step(key="forgotten", n=n) for n in range(3)])
            world.expect(catalog, {"before": [0], "forgotten": [0, 1, 2]})
            world.publish(shop, *[Step(key=f"held {n}", n=0, note="hold") for n in range(4)])
            until(lambda: len(holding) == 4)
            with admin(replica.url) as connection:
                connection.execute(text("SELECT pg_promote()"))
            # A sequence is replicated 32 numbers ahead. A busier service would have run past those.
            with admin(replicated) as connection:
                connection.execute(
                    text("SELECT setval(pg_get_serial_sequence('dostavka_receipts', 'seq'), 1)")
                )
            address.target = ("127.0.0.1", replica.port)
            address.cut()

            later, expected = steps(keys=20, each=5)
            world.publish(shop, *later)
            expected["before"] = [0]
            world.expect(catalog, expected)
            release.set()
            assert "gone back in time" in until(lambda: gap(operator))

            operations.resend(shop, "catalog")
            expected |= {"forgotten": [0, 1, 2]} | {f"held {n}": [0] for n in range(4)}
            world.expect(catalog, expected)


def count_effects(url):
    with admin(url) as connection:
        return connection.scalar(text("SELECT count(*) FROM effects"))


@pytest.mark.chaos
def test_a_key_does_not_go_on_past_a_commit_that_a_mysql_failover_forgot(new_world):
    with servers.MariaDB() as server:
        world = new_world(None, "mysql", lambda dialect: servers.create_database(server.url))
        catalog, entered, release = world.service("catalog"), threading.Event(), threading.Event()

        @world.on(catalog, Step)
        def handle(step, ctx, work):
            if step.n == 1:
                entered.set()
                work.wait(release)
            record(step, ctx, work)

        with world.cleanup:
            catalog.setup()
            operations.pause(catalog)
            world.publish(catalog, *steps(keys=1, each=3)[0])
            runtime = world.start(catalog)
            world.cleanup.callback(release.set)
            until(lambda: world.count(catalog, "inbox") == 3)
            replica = Backup(world, catalog)
            operations.resume(catalog)
            until(entered.is_set)

            # Another server, which lacks the first commit, takes over. Handlers' connections find out first.
            replica.restore()
            world.query(catalog, "SET GLOBAL server_id = 2")
            runtime.engine.pool.replace_all()
            release.set()
            operations.resume(catalog)

            world.expect(catalog, {"k0": [0, 1, 2]}, timeout=10)
