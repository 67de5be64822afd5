"""The SQL of docs/other-systems.md, run as it is printed, and rows that are written wrongly."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic_core import from_json, to_json
from sqlalchemy import text
from sqlalchemy.exc import DataError

from dostavka import Command, operations
from dostavka.store.records import State
from tests.contracts.samples import Paid
from tests.stacks import Blocking
from tests.waiting import until
from tests.world import Step, World, record

PAGE = Path(__file__).resolve().parents[2] / "docs/other-systems.md"
LONG = random.Random(5).randbytes(3000).hex()  # too long for PostgreSQL to index, even compressed


@pytest.fixture(
    params=[(d, t) for d in ("postgresql", "sqlite", "mysql") for t in ("rabbitmq", "database")], ids="-".join
)
def anywhere(request, namespace, new_database):
    dialect, transport = request.param
    broker = request.getfixturevalue("rabbitmq") if transport == "rabbitmq" else None
    world = World(Blocking(dialect), broker, namespace, new_database)
    with world.cleanup:
        yield world


def documented(world, heading):
    [statement] = re.findall(rf"### {heading}\n\n```sql\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    return statement.replace("'dostavka.shop'", f"'{world.namespace}.shop'")


def paying(world):
    shop, audit = world.service("shop"), world.service("audit")

    @world.on(audit, Paid)
    def note(event, ctx, work):
        record(Step(key=f"{ctx.source}/{ctx.key}", n=event.amount), ctx, work)

    world.start(audit, shop)
    return shop, audit


def insert(world, service, **columns):
    row = {"service": service.full_name} | columns
    values = ", ".join(value.text if hasattr(value, "text") else f":{name}" for name, value in row.items())
    with world.engine(service).begin() as connection:
        connection.execute(text(f"INSERT INTO dostavka_outbox ({', '.join(row)}) VALUES ({values})"), row)


def row(key, n=0, type="test.step"):
    id = f"{key}-{n}"
    event = {"specversion": "1.0", "source": "shop", "id": id, "type": type, "data": {"key": key, "n": n}}
    return {"id": id, "type": type, "message_key": key, "body": json.dumps(event).encode()}


def test_the_documented_insert_publishes_with_its_transaction(anywhere):
    world = anywhere
    shop, audit = paying(world)
    is_postgres = world.stack.dialect == "postgresql"
    statement = documented(world, "PostgreSQL" if is_postgres else "SQLite, MySQL and MariaDB")
    with world.engine(shop).connect() as connection:
        connection.execute(text(statement), {"id": "undone", "order_id": 42, "amount": 99})
        connection.rollback()
    for id, amount in [("один", 1), ("один", 1), ('"two"\\', 2)]:
        world.query(shop, statement, id=id, order_id=42, amount=amount)
    world.publish(shop, Paid(order_id=42, amount=3))
    world.expect(audit, {"shop/42": [1, 2, 3]})


def test_the_documented_trigger_keeps_the_order_of_overlapping_writers(world):
    shop, audit = paying(world)
    world.query(shop, "CREATE TABLE orders (id integer PRIMARY KEY, paid integer, turn integer)")
    world.query(shop, "INSERT INTO orders VALUES (42, 0, 0)")
    world.query(shop, documented(world, "PostgreSQL trigger"))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(40):
            pool.submit(world.query, shop, "UPDATE orders SET turn = turn + 1, paid = paid + turn + 1")
    world.expect(audit, {"shop/42": list(range(1, 41))})


def test_a_command_from_sql_reaches_its_owner(world):
    class Count(Command, type="test.count", owner="catalog", key="key"):
        key: str
        n: int

    shop, catalog = world.service("shop"), world.subscriber("catalog", Count)
    world.start(catalog, shop)
    insert(world, shop, **row("a", type="test.count"), route="to.catalog.test.count", command=1)
    world.expect(catalog, {"a": [0]})


def test_wrong_rows_stall_nothing_and_none_is_lost(anywhere):
    world = anywhere
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    unsendable = [{name: value} for name in ("id", "type", "message_key", "route") for value in ("", LONG)]
    unsendable += [{"correlation_id": LONG}, {"source": LONG}, {"content_type": LONG}]
    unsendable += [{"headers": value} for value in ("{oops", "[1]", "5", '{"a": 1}')]
    if world.stack.dialect != "postgresql":
        not_utf8 = text("CAST(x'ff' AS text)" if world.stack.dialect == "sqlite" else "x'ff'")
        unsendable += [{name: value} for name in ("id", "type", "message_key") for value in (not_utf8, "a\0")]
    if world.stack.dialect == "sqlite":
        unsendable += [{"id": b"blob"}, {"message_key": b"blob"}, {"headers": b"\xff"}]
    unwanted = [{"type": name} for name in ("no such type", "#", "тип", "nowhere\x1fx")]
    unreadable = [{"body": body} for body in (b"", b"not json", b"\xff", b"[]", b"x" * 20_000)]
    if world.stack.dialect == "sqlite":
        unreadable += [{"body": 5}, {"body": text("CAST(x'fe' AS text)")}, {"body": "y" * 20_000}]

    wrong, refused = unsendable + unwanted + unreadable, 0
    for n, fault in enumerate(wrong):
        try:
            insert(world, shop, **row(f"wrong{n}") | fault)
        except DataError:
            assert (world.stack.dialect, *fault.values()) == ("mysql", LONG)
            refused += 1
        insert(world, shop, **row("good", n))
    world.start(catalog, shop)

    world.expect(catalog, {"good": list(range(len(wrong)))})
    world.wait_dead(shop, len(unsendable) - refused, "outbox")
    world.wait_dead(catalog, len(unreadable))
    until(lambda: world.count(shop, "outbox", State.UNROUTED) == len(unwanted))
    assert len(from_json(to_json(operations.dead_letters(shop)))) == len(unsendable) - refused
    operations.discard(shop, operations.ALL)
    assert world.count(shop, "outbox") == len(unwanted)


def test_a_wrong_row_holds_its_key_until_it_is_mended(anywhere):
    world = anywhere
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    for columns in (row("a", 0), row("a", 1) | {"headers": "{oops"}, row("a", 2), row("b")):
        insert(world, shop, **columns)
    world.start(catalog, shop)
    world.wait_dead(shop, 1, "outbox")
    world.expect(catalog, {"a": [0], "b": [0]})
    assert "headers" in operations.dead_letters(shop)[0].error

    world.query(shop, "UPDATE dostavka_outbox SET headers = NULL WHERE id = 'a-1'")
    operations.replay(shop, operations.ALL)
    world.expect(catalog, {"a": [0, 1, 2], "b": [0]})
