"""A declaration touches nothing, and a bad one is refused where it is written."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from dostavka import Command, Event, Retention, Retry, Service
from dostavka.errors import (
    ConfigurationError,
    ContractError,
    DostavkaError,
    MessageTooLarge,
    TransactionError,
)
from tests.world import Step

SECRET = "s3cret-word"


class Pack(Command, type="parcel.pack", owner="shop"):
    parcel: int


def handler(message, ctx):
    pass


def test_declaring_a_service_opens_no_connection_file_or_thread(tmp_path):
    program = """
import sys, threading
import psycopg
from dostavka import Event, Service

class Placed(Event, type="order.placed"):
    pass

seen = []
sys.addaudithook(lambda name, _: name.startswith(("socket.", "sqlite3.connect")) and seen.append(name))
psycopg.connect = lambda *arguments, **options: seen.append("psycopg")
for url in ("sqlite:///shop.db", "postgresql://user@127.0.0.1:1/shop"):
    service = Service("shop", database=url, broker="amqp://127.0.0.1:1/")
    service.on(Placed)(lambda event, ctx: None)
print(seen, threading.active_count())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[] 1\n", done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"name": ""}, "service's name"),
        ({"name": "my shop"}, "service's name"),
        ({"name": "shop\n"}, "service's name"),
        ({"name": "x" * 101}, "100"),
        ({"name": None}, "service's name"),
        ({"namespace": "amq"}, "namespace="),
        ({"namespace": "a*"}, "namespace="),
        ({"database": 42}, "Engine"),
        ({"database": f"user:{SECRET}@host/shop"}, "postgresql://"),
        ({"database": f"oracle://user:{SECRET}@127.0.0.1/shop"}, "oracle"),
        ({"database": f"postgresql+pg8000://user:{SECRET}@127.0.0.1/shop"}, r"postgresql\+psycopg"),
        ({"broker": f"redis://user:{SECRET}@127.0.0.1"}, "amqp"),
        ({"broker": ""}, "amqp"),
        ({"broker": []}, "URL"),
        ({"concurrency": 0}, "concurrency="),
        ({"max_size": "1MB"}, "max_size="),
        ({"backlog": 1.5}, "backlog="),
        ({"publishes": [dict]}, "dict"),
        ({"publishes": [Event]}, "type="),
    ],
)
def test_a_bad_service_is_refused_by_name(options, names):
    with pytest.raises(DostavkaError, match=names) as refusal:
        Service(**{"name": "shop", "database": "sqlite://"} | options)
    assert SECRET not in str(refusal.value)


def generator(message, ctx):
    yield


async def coroutine(message, ctx):
    pass


BAD = {
    "name the contract": lambda service: service.on(handler),
    "contract that the handler takes": lambda service: service.on(),
    "dict": lambda service: service.on(dict),
    "two arguments": lambda service: service.on(Step)(lambda event: None),
    "yields": lambda service: service.on(Step)(generator),
    "AsyncEngine": lambda service: service.on(Step)(coroutine),
    "retry=": lambda service: service.on(Step, retry=5)(handler),
    "group=": lambda service: service.on(Step, group=0)(handler),
    "timeout=": lambda service: service.on(Step, timeout=0)(handler),
    "int field": lambda service: service.on(Step, revision="note")(handler),
    "subscription's name": lambda service: service.on(Step, subscription="a b")(handler),
    "belongs to shop": lambda service: Service("other", database="sqlite://").on(Pack)(handler),
    "one subscription": lambda service: [service.on(Pack, subscription=name)(handler) for name in "ab"],
    "another subscription=": lambda service: [on(Step)(handler) for on in (service.on, service.on_batch)],
    "broker= URL": lambda service: service.subscription(queue="theirs"),
    "only=": lambda service: service.start("workers"),
    "attempts=": lambda service: Retry(attempts=0),
    "receipts=": lambda service: Retention(receipts=-1),
}


@pytest.mark.parametrize("names", BAD)
def test_a_bad_declaration_is_refused_by_name(names):
    with pytest.raises(DostavkaError, match=names):
        BAD[names](Service("shop", database="sqlite://"))


def test_a_refused_message_writes_nothing_and_leaves_the_transaction_usable(new_database):
    service = Service("shop", database=new_database("sqlite"), max_size=1000)
    service.setup()
    engine, elsewhere, good = (
        service.database.engine,
        create_engine(new_database("sqlite")),
        Step(key="k", n=1),
    )
    with Session(engine) as session, session.begin():
        for kind, names, call in [
            (ContractError, "use send", lambda: service.publish(session, Pack(parcel=1))),
            (ContractError, "use publish", lambda: service.send(session, good)),
            (ContractError, "instance", lambda: service.publish(session, Step)),
            (ContractError, "list", lambda: service.publish_many(session, good)),
            (ContractError, "empty", lambda: service.publish_many(session, [good, Step(key="", n=2)])),
            (
                MessageTooLarge,
                "limit is 1000",
                lambda: service.publish(session, Step(key="k", n=1, note="x" * 999)),
            ),
            (ConfigurationError, "time zone", lambda: service.publish(session, good, at=datetime.now())),
            (ConfigurationError, "delay=", lambda: service.publish(session, good, delay=timedelta(-1))),
            (
                ConfigurationError,
                "both",
                lambda: service.publish(session, good, delay=1, at=datetime.now(UTC)),
            ),
            (TransactionError, "Session", lambda: service.publish(engine, good)),
        ]:
            with pytest.raises(kind, match=names):
                call()
        kept = service.publish(session, good)
    with elsewhere.begin() as connection, pytest.raises(TransactionError, match="service's database"):
        service.publish(connection, good)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        with pytest.raises(TransactionError, match="autocommit"):
            service.publish(connection, good)
        assert connection.scalars(text("SELECT id FROM dostavka_outbox")).all() == [kept]
    engine.dispose()
    elsewhere.dispose()
