"""`forget` is judged by a dump: every value of every table, searched for the text."""

import logging
from datetime import timedelta

import pytest
import sqlalchemy

from dostavka import Command, Event, Limit, Refusal, Reject, Retry, operations
from dostavka.errors import DatabaseError
from dostavka.operations import OperationError, processors
from dostavka.processors import Call, Tumbling, source
from dostavka.store import erasure
from tests.console.support import failing_to_delete
from tests.operations.conftest import _world
from tests.processors.support import reading, readings
from tests.stacks import STACKS
from tests.waiting import until
from tests.world import Other, Step, World, record

ANN, STREET = "änn@example.com", "12 Hidden Lane"
LOOK_ALIKES = [f"jo{ANN}", f"jo.{ANN}", f"{ANN}.au"]

# Text columns that hold only the names of code and of its processes, never anything from a message.
NAMES = {"service", "subscription", "process", "type", "content_type", "reason"}
IMPERSONAL = {
    "services": {"name", "declaration", "relay"},
    "subscriptions": {"name", "intake", "claims"},
    "bindings": {"route"},
    "retiring": {"route"},
    "processes": {"id", "report"},
    "leases": {"wanted_by"},
    "claims": {"token"},
    "handled": {"seqs"},
    "journal": {"event"},
    "fills": {"purpose", "origin", "runner", "progress"},
    "names": {"kind", "name", "stored_as", "first_name"},
    "rearranged": set(),
    "schedules": {"name", "timing", "failed"},
    "schema": set(),
    "clocks": set(),
    "unflushed": set(),
    "slowdowns": set(),
    "dropped": set(),
    "rewinds": set(),
    "answer_queues": set(),
    # A bucket has only a digest of its tenant, and goes soon after the tenant's last message.
    "limits": {"bucket"},
    "places": {"bucket"},
    "throttled": {"bucket"},
    # A hold is lifted, key and all, once its message has gone.
    "holds": {"owner", "message_key"},
}


class Billed(Event, type="test.billed", key="key", key_space="customer"):
    key: str
    n: int


class Deliver(Command, type="test.deliver", owner="courier", key="key"):
    key: str


class Packed(Event, type="test.packed", key="key", key_space="order"):
    key: str
    n: int


@pytest.fixture(
    params=[("postgresql", "rabbitmq"), ("mysql", "database"), ("sqlite", "database")], ids="-".join
)
def everywhere(request):
    yield from _world(request, *request.param)


def columns_with(world, services, *texts):
    """Each "table.column" of the library's in which one of the texts occurs."""
    found = set()
    for engine in {world.engine(service) for service in services}:
        with engine.connect() as connection:
            for table in sqlalchemy.inspect(connection).get_table_names():
                rows = connection.exec_driver_sql(f"SELECT * FROM {table}").mappings()
                found |= {
                    f"{table.removeprefix('dostavka_')}.{column}"
                    for row in rows
                    for column, value in row.items()
                    if table != "effects" and any(text in _as_text(value) for text in texts)
                }
    return found


def _as_text(value):
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def counts(rows):
    return {(one.service, one.what): one.count for one in rows}


def test_every_table_and_text_column_is_accounted_for(local):
    shop = local.service("shop")
    shop.setup()
    inspector = sqlalchemy.inspect(local.engine(shop))
    searched = {table.name: {*table.texts, *table.blobs} for table in erasure.TABLES}
    advice = (
        "describe it in store/erasure.py and erase it in `forget`, or list it here if no message can reach it"
    )
    for table in set(inspector.get_table_names()) - {"effects"}:
        name = table.removeprefix("dostavka_")
        assert name in searched or name in IMPERSONAL, f"{table} is new: {advice}"
        columns = inspector.get_columns(table)
        texts = {column["name"] for column in columns if column["type"].python_type not in (int, float)}
        assert not texts - NAMES - searched.get(name, set()) - IMPERSONAL.get(name, set()), (
            f"{table}: {advice}"
        )


def test_nothing_of_the_person_is_left_in_any_table(everywhere, cli, caplog):
    world = everywhere
    services = [world.service(name) for name in ("shop", "catalog", "meters", "courier")]
    shop, catalog, meters, courier = services
    world.on(courier, Deliver)(lambda command, ctx, work: ctx.refuse(f"nobody goes to {STREET}"))

    @world.on(catalog, Step, retry=Retry(attempts=2, delay=0.01), revision="n")
    def handle(event, ctx, work):
        ctx.step("look up", lambda key: event.note)
        if event.n == 3:
            raise Reject(f"{event.key} is not at {STREET}")
        if event.note and ctx.attempt == 1:
            raise ValueError(f"nobody at {STREET}")
        record(event, ctx, work)

    ignore = Call(lambda result, ctx: None)
    readings("windows").window(Tumbling(3600), grace=0).count().to(ignore).attach(meters)
    regrouped = readings("latest").key_by(lambda event: event.what or "nobody")
    regrouped.stateful(str, lambda event, ctx: setattr(ctx, "state", event.what)).to().attach(meters)
    world.start(*services)
    with world.transaction(shop) as work:
        work.publish(Step(key=ANN, n=1, note=STREET), correlation_id=f"signup:{ANN}")
        work.publish(Step(key="order-7", n=1, note=f"for {ANN}, at {STREET}"))
        work.publish(Step(key=ANN, n=3, note=STREET))
        work.publish(Step(key=ANN, n=4, note=STREET))
        work.publish(Step(key=ANN, n=5, note=STREET), delay=3600)
        work.publish(Other(key=ANN, n=0))
        work.publish(Step(key="order-8", n=1), headers={"customer": ANN, "street": STREET})
        command_id = work.call("send", Deliver(key=ANN))
    assert STREET in shop.answer(command_id, timeout=60).reason
    world.publish(shop, Step(key="bob", n=1), reading("bob", 0), reading(ANN, 10**9, ANN), reading(ANN, 2))
    world.expect(catalog, {ANN: [1], "order-7": [1], "order-8": [1], "bob": [1]})
    world.wait_dead(catalog)
    until(lambda: processors.late_events(meters, "windows") and processors.key_state(meters, "latest", ANN))
    until(
        lambda: (
            processors.key_state(meters, "latest", "nobody")
            and processors.key_state(meters, "windows", "bob")
        )
    )

    def waiting():
        return [world.count(one, table) for one in services for table in ("outbox", "inbox")]

    until(lambda: waiting() == [1, 0, 0, 2, 0, 0, 1, 0], message=waiting)
    until(lambda: len(world.query(catalog, "SELECT 1 FROM dostavka_steps")) == 5)
    before = columns_with(world, services, ANN, STREET)
    searched = {table.name for table in erasure.TABLES if table is not erasure.SCHEDULES}  # tested below
    assert {column.partition(".")[0] for column in before} == {"holds", *searched}

    asked = cli("forget", ANN, *services, input="n\n", code=1)
    assert "Would erase" in asked.stdout and "Would keep" in asked.stdout
    assert columns_with(world, services, ANN, STREET) == before

    # Unless it is told to, it drops nothing that has yet to take effect.
    assert "--drop-unhandled" in cli("forget", ANN, *services, input="y\n", code=3).stderr
    assert counts(operations.forget(ANN, *services, dry_run=True).kept) == {
        ("shop", "delayed messages"): 1,
        ("shop", "unsent messages"): 1,
        ("courier", "unsent messages"): 1,  # the refusal, to which nobody subscribes
        ("shop", "rows by which unhandled messages are found again"): 1,
        ("courier", "rows by which unhandled messages are found again"): 1,
        ("catalog", "unhandled messages"): 2,
        ("catalog", "revision numbers that unhandled messages need"): 1,
        ("catalog", "results of steps that unhandled messages need"): 1,
    }
    assert STREET in operations.dead_letter_details(catalog)[0].history[0].error

    with caplog.at_level(logging.INFO, "dostavka"):
        caplog.clear()
        report = cli("forget", ANN, *services, "--yes", "--drop-unhandled").stdout
    assert columns_with(world, services, ANN, STREET) == set()
    assert "broker" in report and "backups" in report and "application's own tables" in report
    assert "erased" in caplog.text and ANN not in caplog.text + report
    assert cli.json("forget", ANN, *services, "--yes")["erased"] == []

    assert {
        "sent.body",
        "receipts.message_key",
        "states.message_key",
        "revisions.message_key",
    } <= columns_with(world, services, "bob")
    world.publish(shop, Step(key=ANN, n=1))  # the key is held no more, and starts afresh
    world.expect(catalog, {ANN: [1, 1], "order-7": [1], "order-8": [1], "bob": [1]})


def test_repeats_are_still_recognised(on_server):
    shop, catalog = on_server.service("shop"), on_server.subscriber()
    on_server.start(shop, catalog)

    def publish():
        with on_server.transaction(shop) as work:
            work.publish(Step(key=ANN, n=0), id="plain")
            work.publish(Step(key=ANN, n=1), id=f"welcome:{ANN}")

    publish()
    on_server.expect(catalog, {ANN: [0, 1]})
    until(lambda: on_server.count(shop, "outbox") == 0)
    assert operations.forget(ANN, shop, catalog).kept == ()
    assert columns_with(on_server, [shop, catalog], ANN) == set()
    publish()
    on_server.publish(shop, Step(key=ANN, n=2))
    on_server.expect(catalog, {ANN: [0, 1, 2]})


@pytest.mark.parametrize(
    "stack", [pytest.param(one, marks=pytest.mark.chaos) for one in STACKS], ids=lambda stack: stack.name
)
def test_on_every_stack(stack, namespace, new_database):
    world = World(stack, None, namespace, new_database)
    with world.cleanup:
        shop, catalog = world.service("shop"), world.subscriber()
        world.start(shop, catalog)
        world.publish(shop, Step(key=ANN, n=0), Step(key="order-7", n=0, note=ANN), Other(key=ANN, n=0))
        world.expect(catalog, {ANN: [0], "order-7": [0]})
        assert operations.forget(ANN, shop, catalog, drop_unhandled=True).kept == ()
        assert columns_with(world, [shop], ANN) == set()


def test_the_error_of_a_schedule_is_cleared(local):
    shop = local.service("shop")

    @shop.schedule(timedelta(seconds=1))
    def remind(at):
        raise ValueError(f"no account for {ANN}")

    shop.setup()
    with shop.start():
        until(lambda: columns_with(local, [shop], ANN) == {"schedules.error"})
    operations.forget(ANN, shop)
    assert columns_with(local, [shop], ANN) == set()


def test_a_refusal_that_is_kept_for_now_is_found_again(local):
    shop, courier = local.service("shop"), local.service("courier")
    local.on(courier, Deliver)(lambda command, ctx, work: ctx.refuse(f"nobody goes to {STREET}"))

    @local.on(shop, Refusal)
    def handle(refusal, ctx, work):
        raise Reject(refusal.reason)

    local.start(shop, courier)
    with local.transaction(shop) as work:
        work.call("send", Deliver(key=ANN))
    local.wait_dead(shop)
    until(lambda: not local.count(shop, "outbox") + local.count(courier, "outbox"))
    for _ in range(2):
        assert counts(operations.forget(ANN, shop, courier).kept)["shop", "unhandled messages"] == 1
    assert operations.forget(ANN, shop, courier, drop_unhandled=True).kept == ()
    assert columns_with(local, [shop], ANN, STREET) == set()


def test_a_tenants_throttled_messages_are_dropped_and_other_tenants_go_on(on_server):
    shop, catalog = on_server.service("shop"), on_server.service("catalog")
    on_server.on(catalog, Step, limit=Limit(rate=1, every=3600, per="key"))(record)
    on_server.start(shop, catalog)
    on_server.publish(shop, *(Step(key=ANN, n=n) for n in range(3)))
    until(
        lambda: (
            operations.status(catalog).subscriptions[0].throttled == 2 and not on_server.count(shop, "outbox")
        )
    )
    assert operations.forget(ANN, shop, catalog, drop_unhandled=True).kept == ()
    assert columns_with(on_server, [shop, catalog], ANN) == set()
    on_server.publish(shop, Step(key="bob", n=0))
    on_server.expect(catalog, {ANN: [0], "bob": [0]})


def test_only_a_whole_word_is_a_mention(local):
    shop = local.service("shop")
    shop.setup()
    local.publish(shop, *(Step(key=key, n=0, note=key) for key in LOOK_ALIKES))
    notes = [f"Write to {ANN}.", f"first line\n{ANN}", f"<{ANN}>"]
    local.publish(shop, *(Step(key="order-7", n=0, note=note) for note in notes))
    local.query(  # as a producer in another language would spell it
        shop,
        "INSERT INTO dostavka_outbox (service, id, type, body) VALUES (:name, 'escaped', 'test.step', :body)",
        name=shop.full_name,
        body=r'{"to": "\u00e4nn@example.com"}',
    )
    assert operations.forget(ANN, shop, drop_unhandled=True, key_only=True).erased == ()
    assert counts(operations.forget(ANN, shop, drop_unhandled=True).erased) == {
        ("shop", "unsent messages"): 4
    }
    assert [key for (key,) in local.query(shop, "SELECT message_key FROM dostavka_outbox")] == LOOK_ALIKES


def test_a_number_is_matched_only_as_a_key_and_in_the_chosen_key_space(local, cli):
    shop, neighbour = local.service("shop"), local.service("neighbour")
    shop.setup()
    neighbour.setup()
    local.publish(shop, Billed(key="42", n=0), Packed(key="42", n=0), Billed(key="420", n=42))
    local.publish(neighbour, Billed(key="42", n=0))
    erase = ("forget", "42", shop, "--yes", "--drop-unhandled")
    assert "key spaces customer, order" in cli.error(*erase)
    assert local.count(shop, "outbox") == 3
    report = cli(*erase, "--key-space", "customer").stdout
    assert "were not searched" in report and f"{neighbour.full_name}: in the same database" in report
    left = local.query(shop, "SELECT message_key FROM dostavka_outbox ORDER BY seq")
    assert left == [("42\x1forder",), ("420\x1fcustomer",), ("42\x1fcustomer",)]


def test_a_short_key_is_found_inside_a_processors_own_messages(local):
    meters = local.service("meters")
    regrouped = readings().key_by(lambda event: event.group)
    regrouped.stateful(int, lambda event, ctx: setattr(ctx, "state", 1)).to().attach(meters)
    local.start(meters)
    local.publish(
        meters, reading("q7", 0, STREET, "all"), reading("q77", 0, "", "q7"), reading("q77", 0, "", "z")
    )
    until(lambda: len(processors.key_states(meters, "p")) == 3 and not local.count(meters, "outbox"))
    operations.forget("q7", meters)
    assert columns_with(local, [meters], STREET, "q7 ", '"key":"q7"') == set()
    assert [state.key for state in processors.key_states(meters, "p")] == ["all", "z"]


def test_another_keys_state_that_mentions_the_person_is_reported_and_left(local):
    orders = local.service("orders")
    source("p", Step).stateful(str, lambda step, ctx: setattr(ctx, "state", step.note)).to().attach(orders)
    local.start(orders)
    local.publish(orders, Step(key="order-7", n=0, note=ANN))
    until(lambda: processors.key_states(orders, "p") and not local.count(orders, "outbox"))
    (kept,) = operations.forget(ANN, orders).kept
    assert kept.fix.endswith("forget their keys: order-7")
    assert columns_with(local, [orders], ANN) == {"states.state"}


def test_errors_go_even_if_their_receipt_has_expired(local):
    shop, catalog = local.service("shop"), local.service("catalog")

    @local.on(catalog, Step, retry=Retry(delay=0.01))
    def handle(event, ctx, work):
        if ctx.attempt == 1:
            raise ValueError(event.note)
        record(event, ctx, work)

    local.start(shop, catalog)
    local.publish(shop, Step(key=ANN, n=0, note=STREET), Step(key="bob", n=0, note="Bob's street"))
    local.expect(catalog, {ANN: [0], "bob": [0]})
    local.query(catalog, "DELETE FROM dostavka_receipts WHERE message_key = :key", key=ANN)
    operations.forget(ANN, shop, catalog)
    assert columns_with(local, [shop], STREET) == set()
    assert "journal.error" in columns_with(local, [shop], "Bob's street")


def test_an_interrupted_erasure_says_so_and_a_second_one_finishes_it(on_server):
    shop, catalog = on_server.service("shop"), on_server.subscriber()
    catalog.setup()
    operations.pause(catalog)
    on_server.start(shop, catalog)
    on_server.publish(shop, Step(key=ANN, n=0))
    until(lambda: on_server.count(catalog, "inbox") == 1 and not on_server.count(shop, "outbox"))
    with (
        failing_to_delete(on_server, catalog, ANN),
        pytest.raises(DatabaseError, match="repeat it for the rest"),
    ):
        operations.forget(ANN, shop, catalog, drop_unhandled=True)
    operations.forget(ANN, shop, catalog, drop_unhandled=True)
    assert columns_with(on_server, [shop, catalog], ANN) == set()


def test_a_key_too_long_to_be_stored_whole(local):
    shop, key = local.service("shop", publishes=[Billed]), "x" * 300
    shop.setup()
    local.publish(shop, Billed(key=key, n=0), Billed(key=key + "y", n=0))
    operations.forget(key, shop, key_only=True, drop_unhandled=True)
    assert local.count(shop, "outbox") == 1


@pytest.mark.parametrize("key", ["", " ", None, "a\0b", "\udc80"])
def test_a_key_that_names_nobody_is_refused(local, key):
    with pytest.raises(OperationError, match="the key"):
        operations.forget(key, local.service("shop"))
