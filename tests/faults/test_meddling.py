"""Handlers that meddle with their transaction. An effect and its receipt must never part."""

import contextlib

import pytest
from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from dostavka import Retry
from dostavka.handling import policy
from dostavka.store.records import State
from tests.faults.checks import blamed, start_on_backlog
from tests.waiting import until
from tests.world import Step, record, steps


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    balance: Mapped[int]


def swallowed(action):
    def meddle(session):
        with contextlib.suppress(Exception):
            action(session)

    return meddle


def statement(sql):
    return lambda session: session.execute(text(sql))


def bad_flush(session):
    session.add(Account(name="no balance"))
    session.flush()


def bad_flush_in_savepoint(session):
    with session.begin_nested():
        bad_flush(session)


def own_block(session):
    with session.begin():
        session.add(Account(name="mine", balance=1))


def second_session(session):
    with Session(session.get_bind()) as other:
        other.add(Account(name="mine", balance=1))
        other.commit()


def commit_then_fail(session):
    session.commit()
    raise RuntimeError("after the commit")


def driver(session):
    return session.connection().connection.dbapi_connection


HARMLESS = {
    "commit": lambda session: session.commit(),
    "connection_commit": lambda session: session.connection().commit(),
    "close": lambda session: session.close(),
    "begin_block": own_block,
    "second_session": second_session,
    "flush_error_in_savepoint": swallowed(bad_flush_in_savepoint),
}
HARMFUL = {
    "commit_then_fail": commit_then_fail,
    "rollback": lambda session: session.rollback(),
    "connection_rollback": lambda session: session.connection().rollback(),
    "connection_close": lambda session: session.connection().close(),
    "swallowed_error": swallowed(statement("INSERT INTO nowhere VALUES (1)")),
    "swallowed_flush_error": swallowed(bad_flush),
    "swallowed_or_rollback": swallowed(statement("INSERT OR ROLLBACK INTO accounts VALUES ('x', NULL)")),
    "sql_commit": statement("/* done */ commit"),
    "swallowed_sql_rollback": swallowed(statement("ROLLBACK")),
    "script_ending_in_commit": statement("UPDATE accounts SET balance = 0; COMMIT"),
    "script_ending_in_rollback": statement("UPDATE accounts SET balance = 0; ROLLBACK"),
    "cursor_commit": lambda session: session.connection().connection.cursor().execute("COMMIT"),
    "driver_commit": lambda session: driver(session).commit(),
    "driver_rollback": lambda session: driver(session).rollback(),
}


@pytest.mark.parametrize("name", HARMLESS | HARMFUL)
def test_a_handler_that_meddles_takes_effect_wholly_or_not_at_all(local, name, monkeypatch):
    monkeypatch.setattr(policy, "FREE_INTERRUPTIONS", 2)
    catalog = local.service("catalog")
    Base.metadata.create_all(local.engine(catalog))

    @local.on(catalog, Step, retry=Retry(attempts=1))
    def handle(event, ctx, work):
        record(event, ctx, work)
        if event.key == "k1":
            (HARMLESS | HARMFUL)[name](ctx.session)
            record(Step(key="k1", n=1), ctx, work)

    start_on_backlog(local, catalog, steps(keys=3, each=1)[0])

    until(lambda: local.count(catalog, "inbox", State.READY) == 0, 60)
    dead = local.count(catalog, "inbox")
    assert local.effects(catalog) == {"k0": [0], "k2": [0]} | ({} if dead else {"k1": [0, 1]})
    assert blamed(local, catalog) == ["k1"] * dead
    assert not (dead and name in HARMLESS)


def test_one_handlers_pending_objects_are_saved_and_the_next_ones_failure_is_not(local):
    catalog = local.service("catalog", concurrency=1)
    Base.metadata.create_all(local.engine(catalog))
    local.query(catalog, "INSERT INTO accounts VALUES ('old', 10)")

    @catalog.on(Step, retry=Retry(attempts=1))
    def handle(event, ctx):
        if event.key == "k0":
            ctx.session.add(Account(name="new", balance=1))
        elif event.key == "k1":
            ctx.session.get(Account, "old").balance = 0
            ctx.session.get(Account, "new").balance = 0
            ctx.session.add(Account(name="unwanted", balance=0))
            raise RuntimeError("no")
        else:
            ctx.session.get(Account, "old").balance += 1

    start_on_backlog(local, catalog, steps(keys=3, each=1)[0])

    local.wait_dead(catalog)
    until(lambda: local.count(catalog, "inbox") == 1)
    assert local.query(catalog, "SELECT * FROM accounts ORDER BY name") == [("new", 1), ("old", 11)]
