"""InnoDB's locks and implicit commits."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import OperationalError

from dostavka import Retry, Service
from dostavka.errors import ConfigurationError, ConnectionLost, TransactionError
from dostavka.store import migrations, registry
from dostavka.store.dialects.mysql import check_server
from tests.stacks import Blocking
from tests.waiting import until
from tests.world import Step, record, steps


@pytest.fixture
def world(world_on):
    return world_on(Blocking("mysql"))


def test_open_transactions_stall_no_writer_relay_or_handler(world):
    shop, entered, release = world.service("shop"), threading.Event(), threading.Event()

    @world.on(shop, Step)
    def handle(event, ctx, work):
        record(event, ctx, work)
        if event.key == "slow":
            ctx.publish(Step(key="after", n=0))
            entered.set()
            work.wait(release)

    world.start(shop)
    world.cleanup.callback(release.set)
    with world.transaction(shop) as work:
        timer = work.publish(Step(key="timer", n=0), delay=3600)
        work.publish(Step(key="slow", n=0))
    assert entered.wait(30)

    with world.transaction(shop) as idle:
        idle.publish(Step(key="idle", n=0))
        idle.publish(Step(key="idle", n=1), delay=0)
        assert idle.call("cancel", timer) is True
        for round_ in range(3):
            events, expected = steps(keys=3, each=4, start=4 * round_)
            with world.transaction(shop) as work:
                work.execute("SET innodb_lock_wait_timeout = 1")
                work.call("publish_many", events, delay=0 if round_ else None)
                idle.publish(Step(key="between", n=round_))
            world.expect(shop, expected, timeout=20)
            until(lambda: world.count(shop, "outbox") == 0, 20)
    release.set()

    world.expect(shop, expected | {"slow": [0], "after": [0], "idle": [0, 1], "between": [0, 1, 2]})


@pytest.mark.parametrize("swallow", [False, True])
def test_a_deadlock_commits_nothing_and_spends_no_attempt(world, swallow):
    shop, holding, attempts = world.service("shop"), threading.Event(), []
    world.query(shop, "CREATE TABLE locks (id int PRIMARY KEY, n int)")
    world.query(shop, f"INSERT INTO locks VALUES {', '.join(f'({n}, 0)' for n in range(100))}")

    @world.on(shop, Step, retry=Retry(attempts=1))
    def handle(event, ctx, work):
        attempts.append(ctx.attempt)
        work.execute("UPDATE locks SET n = n + 1 WHERE id = 0")
        holding.set()
        with contextlib.suppress(*[OperationalError] * swallow):
            work.execute("UPDATE locks SET n = n + 1 WHERE id = 1")
        record(event, ctx, work)

    world.start(shop)
    with world.transaction(shop) as heavier:  # InnoDB undoes the transaction that has written less
        heavier.execute("UPDATE locks SET n = n + 1 WHERE id > 0")
        world.publish(shop, Step(key="a", n=0))
        assert holding.wait(30)
        heavier.execute("UPDATE locks SET n = n + 1 WHERE id = 0")

    until(lambda: world.count(shop, "inbox") == 0)
    assert world.effects(shop) == {"a": [0]}
    assert attempts == [1, 1]


def test_a_handler_reads_committed_rows_and_cannot_commit_by_ddl(world):
    shop, seen = world.service("shop"), []
    statements = [
        "CREATE TEMPORARY TABLE t (n int)",
        "/* x */ create table u (n int)",
        "TRUNCATE effects",
        "SET autocommit=1",
    ]

    @world.on(shop, Step, retry=Retry(attempts=1))
    def handle(event, ctx, work):
        for _ in range(2 * (event.n == 0)):
            seen.append(ctx.session.scalar(text("SELECT count(*) FROM effects WHERE subscription = 'other'")))
            world.query(shop, "INSERT INTO effects (subscription) VALUES ('other')")
        record(event, ctx, work)
        if event.n == 4:
            ctx.session.connection().connection.dbapi_connection.commit()
        else:
            work.execute(statements[event.n])

    world.start(shop)
    world.publish(shop, *[Step(key=f"k{n}", n=n) for n in range(5)])

    world.wait_dead(shop, 4)
    world.expect(shop, {"k0": [0]})
    assert seen == [0, 1]


def test_a_connection_is_found_by_its_tag_and_ended(world):
    database = world.service("shop").database
    borrowed = database.connection()

    def found(tag):
        return len(borrowed.run(lambda sql: sql.dialect.connections(sql, tag)))

    with contextlib.closing(database.connection("t:one:1000")) as connection:
        connection.run(lambda sql: sql.value("SELECT 1"))
        assert [found(tag) for tag in ("t:one", "t:one:1000", "t:one:1", "t:two")] == [1, 1, 0, 0]
        borrowed.run(lambda sql: sql.dialect.terminate(sql, "t:one"))
        with pytest.raises(ConnectionLost):
            connection.run(lambda sql: sql.value("SELECT 1"))
    until(lambda: found("t:one") == 0)


def test_setups_at_once_finish_an_interrupted_one_and_give_the_pool_back_as_it_was(world):
    shop = world.service("shop")
    for statement in migrations.statements(shop.database.dialect)[:4]:
        world.query(shop, statement)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: shop.setup(), range(3)))

    assert world.query(shop, "SELECT version FROM dostavka_schema") == [(1,), (2,)]
    with shop.database.engine.connect() as connection:
        assert connection.get_isolation_level() == "REPEATABLE READ"
        assert connection.scalar(text("SELECT @@autocommit")) == 0
        assert connection.scalar(text("SELECT @@wait_timeout = @@global.wait_timeout"))


def test_the_clock_ignores_the_time_zone(world):
    engine = create_engine(world.url("shop"), connect_args={"init_command": "SET time_zone = '+09:00'"})
    connection = world.service("shop", database=engine).database.connection()

    before, now, after = time.time(), connection.run(lambda sql: sql.value("SELECT {now}")), time.time()

    assert before <= now <= after
    engine.dispose()


@pytest.mark.parametrize("charset", ["utf8mb4", "utf8"])
def test_four_byte_characters_survive_in_ids_and_errors(world, charset):
    [(version,)] = world.query(world.service("shop"), "SELECT VERSION()")
    scheme = "mariadb" if "MariaDB" in version else "mysql"
    url = f"{world.url('shop')}?charset={charset}".replace("mysql+pymysql", scheme)
    shop = world.service("shop", database=url)
    world.on(shop, Step, retry=Retry(attempts=1))(lambda event, ctx, work: {}[ctx.id])
    world.start(shop)
    with world.transaction(shop) as work:
        work.publish(Step(key="📦", n=0), id="📦")

    world.wait_dead(shop)
    assert world.query(shop, "SELECT error FROM dostavka_inbox") == [("KeyError: '📦'",)]


def test_autocommit_is_refused(world):
    shop = world.service("shop")
    shop.setup()
    engine = shop.database.engine.execution_options(isolation_level="AUTOCOMMIT")

    with engine.begin() as connection, pytest.raises(TransactionError, match="autocommit"):
        shop.publish(connection, Step(key="a", n=0))


@pytest.mark.parametrize(
    ("version", "charset", "named"),
    [
        ("5.7.44-log", "utf8mb4", "MySQL 5.7.44"),
        ("10.5.23-MariaDB-0+deb11u1", "utf8mb4", "MariaDB 10.5.23"),
        ("8.4.0", "latin1", "latin1"),
    ],
)
def test_an_old_server_or_a_narrow_charset_is_refused_by_name(version, charset, named):
    with pytest.raises(ConfigurationError, match=named):
        check_server(version, charset)


@pytest.mark.parametrize(
    ("url", "named"), [("mssql://host/db", "mssql"), ("mysql+aiomysql://host/db", "aiomysql")]
)
def test_another_database_or_driver_is_refused_by_name(url, named):
    with pytest.raises(ConfigurationError, match=named):
        Service("shop", database=url)


def test_an_upsert_overwrites_and_is_not_deprecated(new_database):
    service = Service("shop", database=new_database("mysql"))
    service.setup()

    def register_again(sql):
        registry.register_service(sql, service.full_name, {"new": True})
        return sql.rows("SHOW WARNINGS"), sql.value("SELECT declaration FROM {services}")

    assert service.database.connection().run(register_again) == ([], '{"new":true}')
