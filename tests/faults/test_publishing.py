"""The application's own transaction, at its most awkward."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from dostavka.errors import TransactionError
from dostavka.store.records import State
from tests.faults.checks import drained
from tests.waiting import until
from tests.world import Other, Rollback, Step, steps


class Base(DeclarativeBase):
    pass


class Article(Base):
    __tablename__ = "articles"
    id: Mapped[int] = mapped_column(primary_key=True)
    revision: Mapped[int]


def test_a_transaction_that_commits_late_is_not_passed_over(world):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(catalog, shop)

    with world.transaction(shop) as slow:
        slow.publish(Step(key="slow", n=0))
        world.publish(shop, Step(key="quick", n=0))
        world.expect(catalog, {"quick": [0]})

    world.expect(catalog, {"quick": [0], "slow": [0]})


DIES = """
import signal
from sqlalchemy.orm import Session
from tests.faults.app import Step, service
committed, unfinished = Session(service.database.engine), Session(service.database.engine)
service.publish(unfinished, Step(key="unfinished", n=0))
service.publish(committed, Step(key="committed", n=0))
committed.commit()
signal.raise_signal(signal.SIGKILL)
"""


def test_an_application_killed_just_after_its_commit_loses_nothing(world, app):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    app(world, "shop").python("-c", DIES).wait_killed()
    assert world.count(shop, "outbox") == 1

    world.start(catalog, shop)

    world.expect(catalog, {"committed": [0]})


def autocommit_driver(url):
    return {"isolation_level": None} if url.startswith("sqlite") else {"autocommit": True}


def test_publishing_without_a_transaction_is_refused(local):
    shop, url = local.service("shop"), local.url("shop")
    shop.setup()
    engine = shop.database.engine
    engines = [
        engine.execution_options(isolation_level="AUTOCOMMIT"),
        create_engine(url, isolation_level="AUTOCOMMIT"),
        create_engine(url, execution_options={"isolation_level": "AUTOCOMMIT"}),
        create_engine(url, connect_args=autocommit_driver(url)),
    ]
    opened = [engine.connect().execution_options(isolation_level="AUTOCOMMIT")]
    for each in engines:
        local.cleanup.callback(each.dispose)
        opened += [each.connect(), Session(each)]

    for target in opened:
        with target:
            with target.begin(), pytest.raises(TransactionError, match="autocommit"):
                shop.publish(target, Step(key="a", n=0))
            with pytest.raises(TransactionError, match="autocommit"):
                shop.publish(target, Step(key="a", n=0))
    for target in (engine, None, Session()):
        with pytest.raises(TransactionError):
            shop.publish(target, Step(key="a", n=0))
    assert local.count(shop, "outbox") == 0


def test_a_transaction_that_is_never_committed_sends_nothing(local):
    shop = local.service("shop")
    shop.setup()

    for target in (shop.database.engine.connect(), Session(shop.database.engine)):
        with target:
            shop.publish(target, Step(key="a", n=0))
            target.commit()
            shop.publish(target, Step(key="a", n=1))
        with Session(shop.database.engine) as session, session.begin_nested():
            shop.publish(session, Step(key="a", n=2))

    assert local.count(shop, "outbox") == 2


@pytest.mark.parametrize("dialect", ["postgresql", "sqlite"])
def test_publishing_in_another_databases_transaction_is_refused(world, new_database, dialect):
    shop = world.service("shop")
    elsewhere = create_engine(new_database(dialect))
    world.cleanup.callback(elsewhere.dispose)
    # It has the tables too, so only the check stands between the message and an outbox that nobody reads.
    world.service("shop", database=elsewhere).setup()
    shop.setup()

    with Session(elsewhere) as session, session.begin():
        with pytest.raises(TransactionError, match="publish in a transaction on the service's database"):
            shop.publish(session, Step(key="a", n=0))
        assert not session.connection().exec_driver_sql("SELECT * FROM dostavka_outbox").all()
    assert world.count(shop, "outbox") == 0


def test_a_savepoint_that_rolls_back_takes_only_its_own_messages(world):
    shop, catalog = world.service("shop"), world.subscriber()
    world.start(catalog, shop)

    with world.transaction(shop) as work:
        work.publish(Step(key="a", n=0))
        with contextlib.suppress(Rollback), work.savepoint():
            with work.savepoint():
                work.publish(Step(key="a", n=-1))
            work.publish(Step(key="a", n=-2))
            raise Rollback
        work.publish(Step(key="a", n=1))

    world.expect(catalog, {"a": [0, 1]})


def test_events_without_a_subscriber_outlast_their_relay_and_arrive_in_order(world):
    shop, catalog = world.service("shop"), world.subscriber()
    with world.start(shop):
        world.publish(shop, Other(key="k0", n=-1), *steps(keys=3, each=20)[0])
        until(lambda: world.count(shop, "outbox", State.UNROUTED) == 61)
    world.start(world.service("shop"))

    world.start(catalog)
    newer, expected = steps(keys=3, each=5, start=20)
    world.publish(shop, *newer)

    world.expect(catalog, expected)
    until(lambda: world.count(shop, "outbox") == world.count(shop, "outbox", State.UNROUTED) == 1)


def test_two_saves_of_one_entity_arrive_in_commit_order(world):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    Base.metadata.create_all(world.engine(shop))
    world.query(shop, "INSERT INTO articles VALUES (1, 0)")
    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"

    def revise(work, revision):
        work.session.get(Article, 1).revision = revision
        work.publish(Step(key="article", n=revision))

    def rival():
        with world.transaction(shop) as work:
            revise(work, 2)

    with ThreadPoolExecutor() as pool, world.transaction(shop) as work:
        revise(work, 1)
        second = pool.submit(rival)
        until(lambda: second.done() or world.query(shop, waiting))
    second.result()
    world.start(catalog, shop)

    drained(world, shop, "outbox")
    [(last,)] = world.query(shop, "SELECT revision FROM articles")
    world.expect(catalog, {"article": [3 - last, last]})


def test_the_librarys_own_connections_leave_the_applications_pool_alone(new_world):
    world = new_world(None)
    engine = create_engine(world.url("shop"), pool_size=2, max_overflow=0)
    world.cleanup.callback(engine.dispose)
    shop = world.service("shop", database=engine)
    shop.setup()
    own = shop.database.connection("dostavka-signal")
    world.cleanup.callback(own.close)

    def backend():
        with engine.connect() as connection:
            return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()

    before = backend()
    with engine.connect():
        own.run(lambda sql: sql.value("SELECT 1"))

    # A second connection would take turns with the first, and each would find its caches cold.
    assert [backend(), backend()] == [before, before]
