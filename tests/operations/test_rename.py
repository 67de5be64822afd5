"""Renaming a service or a subscription, moving what a rename has stranded, and retiring."""

import contextlib
import itertools
import threading

import pika
import pytest

from dostavka import Command, Event, Retry, operations
from dostavka.declarations.declaration import DAY
from dostavka.errors import ConfigurationError
from dostavka.operations import OperationError
from dostavka.processors import source
from dostavka.runtime.retention import Cleaner
from dostavka.store import owned
from dostavka.store.schema import TABLES
from tests.operations.test_fill import (
    Interrupt,
    fragile,
    interrupt_at,
    mariadb_in_chaos,
    quick_heartbeats,
    send,
    with_history,
)
from tests.waiting import until
from tests.world import Other, Step, record, steps

__all__ = ["quick_heartbeats"]


def catalog_with(world, subscription, handler=record, renamed_from=None, **options):
    """The catalog, as the code of one deploy declares it."""
    catalog = world.service("catalog")
    world.on(catalog, Step, subscription=subscription, **options)(handler)
    catalog.subscription(subscription, renamed_from=renamed_from)
    return catalog


def all_effects(world, service):
    """Each key's numbers in the order in which they took effect, under whatever name."""
    found = {}
    for key, n in world.query(service, "SELECT effect_key, n FROM effects ORDER BY id"):
        found.setdefault(key, []).append(n)
    return found


def expect(world, service, effects):
    until(lambda: all_effects(world, service) == effects, 30, lambda: all_effects(world, service))


def tables_with(world, service, name):
    """The tables in which a subscription or a service still has rows."""
    columns = [
        (one.table.name, one.column)
        for one in (*owned.OF_SUBSCRIPTIONS.values(), *owned.OF_SERVICES.values())
    ]
    return {
        table
        for table, column in [*columns, ("subscriptions", "name"), ("services", "name")]
        if world.query(
            service,
            f"SELECT 1 FROM dostavka_{table} WHERE {column} = :name",
            name=f"{world.namespace}.{name}",
        )
    }


def broker_has(world, kind, name):
    with pika.BlockingConnection(pika.URLParameters(world.broker)) as connection:
        try:
            getattr(connection.channel(), f"{kind}_declare")(f"{world.namespace}.{name}", passive=True)
        except pika.exceptions.ChannelClosedByBroker:
            return False
    return True


@contextlib.contextmanager
def traffic(world, publish):
    """Calls `publish` with a step of each of three keys, again and again. Yields the effects that they should have."""
    effects, stop = {}, threading.Event()

    def keep_publishing():
        for n in itertools.count():
            events, so_far = steps(3, 1, start=n)
            publish(*events)
            effects.update(so_far)
            if stop.wait(0.03):
                return

    thread = threading.Thread(target=keep_publishing)
    thread.start()
    try:
        yield effects
    finally:
        stop.set()
        thread.join()


def wait_for_effects(world, service, *subscriptions):
    """Wait until they have handled some more. While two deploys run, either may have all the keys."""

    def count():
        return sum(
            len(numbers) for name in subscriptions for numbers in world.effects(service, name).values()
        )

    before = count()
    until(lambda: count() > before + 6)


def test_every_table_has_an_owner_or_is_known_to_have_none():
    of_nobody = {"schema", "services", "names"}
    unaccounted = {table.name for table in TABLES} - of_nobody - {*owned.OF_SUBSCRIPTIONS, *owned.OF_SERVICES}
    assert not unaccounted, (
        "give it a subscription or service column, so that rename and retire find its rows"
    )


def test_a_subscription_is_renamed_in_two_rolling_deploys_under_traffic(on_server, cli):
    world, keys, is_broken = on_server, set(), [True]

    def handle(event, ctx, work):
        if event.note:
            keys.add(ctx.idempotency_key)
            if is_broken:
                raise ValueError(event.note)
        record(event, ctx, work)

    patient = {"handler": handle, "retry": Retry(delay=600, max_delay=600)}
    shop, old = world.service("shop"), catalog_with(world, "index", **patient)
    renamed = catalog_with(world, "search", renamed_from="index", **patient)
    final = catalog_with(world, "search", **patient)
    old_process = world.start(shop, old)
    world.publish(shop, Step(key="stuck", n=0, note="down"), Step(key="stuck", n=1))

    with traffic(world, lambda *events: world.publish(shop, *events)) as effects:
        wait_for_effects(world, old, "index")
        renamed_process = world.start(renamed)
        wait_for_effects(world, old, "index", "search")
        old_process.stop()
        assert [one.name for one in operations.status(renamed).subscriptions] == ["search"]
        assert "remove its renamed_from=" in cli.error("rename", renamed, "index", "--yes")

        world.start(final)
        assert "`dostavka rename apps:catalog index search`" in cli("status", final).stdout
        assert "still runs index" in cli.error("rename", final, "index", "--yes")
        wait_for_effects(world, old, "search")
        renamed_process.stop()
        assert "finish with `dostavka rename" in cli.error("retire", final, "index", "--yes")
        with pytest.raises(Interrupt):
            operations.rename(final, "index", progress=interrupt_at(1))
        assert cli.json("rename", final, "index", "--yes")["handled_twice"] == 0
        wait_for_effects(world, old, "search")

    is_broken.clear()
    assert len(operations.retry_now(final, operations.ALL).changed) == 1
    expect(world, final, effects | {"stuck": [0, 1]})
    assert len(keys) == 1
    assert tables_with(world, final, "index") == set()
    assert operations.leftovers(final) == []
    assert operations.fill(final, "search", shop).added == 0  # its receipts have followed it
    if world.broker:
        assert not broker_has(world, "queue", "index")
        assert not broker_has(world, "exchange", "index.dostavka-owner")
    with pytest.raises(ConfigurationError, match="remove its renamed_from="):
        renamed.setup()


@pytest.mark.chaos
def test_a_rollback_after_the_move_repeats_nothing(local, cli):
    shop, old, new = with_history(local), catalog_with(local, "index"), catalog_with(local, "search")
    with local.start(old):
        send(local, shop, Step(key="a", n=0))
        expect(local, old, {"a": [0]})
    operations.rename(new, "index", "search")

    with local.start(new):
        local.start(old)
        send(local, shop, Step(key="a", n=1))
        expect(local, old, {"a": [0, 1]})
    cli("rename", old, "search", "--yes")
    send(local, shop, Step(key="a", n=2))
    expect(local, old, {"a": [0, 1, 2]})


@mariadb_in_chaos("brokered")
def test_messages_that_a_rename_has_stranded_are_named_and_moved(brokered, cli):
    world = brokered
    shop, (old, _) = with_history(world), fragile(world)
    with world.start(old):
        send(world, shop, Step(key="a", n=0), Step(key="b", n=0, note="bad"), Step(key="b", n=1))
        world.wait_dead(old)
        expect(world, old, {"a": [0]})
    send(world, shop, Step(key="a", n=1), Step(key="a", n=2))
    new = catalog_with(world, "search")
    world.on(new, Other, subscription="search")(record)
    new.setup()
    operations.pause(new, "search")  # so that its copies wait in its inbox, with lower numbers
    world.start(new)
    send(world, shop, Step(key="a", n=3), Step(key="b", n=2), Other(key="a", n=4))
    until(lambda: world.count(new, "inbox") == 5)

    for report in (cli("status", new).stdout, cli("doctor", new, code=1).stdout):
        assert (
            "no code handles the subscription catalog, which has 1 in its inbox, 4 at the broker, 1 dead"
            in report
        )
        assert "`dostavka rename apps:catalog catalog search`" in report
        assert "`dostavka retire apps:catalog catalog`" in report
    cli("status", new, "--max-backlog", "4", code=3)
    assert "4 at the broker" in cli("rename", new, "catalog", "search", input="y\n").stderr

    operations.resume(new)
    expect(world, new, {"a": [0, 1, 2, 3, 4]})
    operations.replay(new, operations.ALL)
    expect(world, new, {"a": [0, 1, 2, 3, 4], "b": [0, 1, 2]})
    assert "no code handles" not in cli("doctor", new).stdout


def test_a_message_that_the_new_name_has_handled_is_not_handled_again_after_the_move(local):
    shop, old, new = with_history(local), catalog_with(local, "index"), catalog_with(local, "search")
    old.setup()
    send(local, shop, Step(key="a", n=0))
    local.start(new)
    send(local, shop, Step(key="b", n=0))
    expect(local, new, {"b": [0]})
    operations.rename(new, "index")
    expect(local, new, {"a": [0], "b": [0]})
    until(lambda: local.count(new, "inbox") == 0)
    assert all_effects(local, new) == {"a": [0], "b": [0]}


def counting(world, name):
    def count(event, ctx):
        ctx.state = [*(ctx.state or []), event.n]

    meters = world.service("meters")
    by_note = source(name, Step).key_by(lambda event: event.note)
    return meters, by_note.stateful(list[int], count).to().attach(meters)


def test_a_processors_state_follows_a_rename_and_is_made_anew_by_a_rebuild(on_server):
    world = on_server
    shop, (old, before), (new, after) = with_history(world), counting(world, "old"), counting(world, "new")
    with world.start(old):
        send(world, shop, Step(key="a", n=0, note="x"), Step(key="a", n=1, note="x"))
        until(lambda: before.state(list[int], "x") == [0, 1])
    send(world, shop, Step(key="a", n=2, note="x"))
    with old.start("handlers"):  # no relay, so the value that changes its key stays in the outbox
        until(lambda: world.count(old, "outbox") == 1)
    send(world, shop, Step(key="a", n=3, note="x"))

    assert operations.plan_rename(new, "old").states == 1
    operations.rename(new, "old")
    with world.start(new):
        until(lambda: after.state(list[int], "x") == [0, 1, 2, 3])

    operations.fill(new, "new", shop, rebuild=True)
    assert after.state(list[int], "x") is None
    world.start(new)
    until(lambda: after.state(list[int], "x") == [0, 1, 2, 3] and not world.count(new, "inbox"))


def renamed_service(world, name, former, **options):
    """A service with a new name, on the database of its former one."""
    world._urls[name] = world.url(former)
    return world.service(name, **options)


@mariadb_in_chaos("on_server")
def test_a_service_is_renamed_in_a_rolling_deploy_under_traffic(on_server, cli):
    world = on_server
    old, catalog = world.subscriber("shop"), world.subscriber()
    new, final = (renamed_service(world, "store", "shop", renamed_from=name) for name in ("shop", None))
    for service in (new, final):
        world.on(service, Step)(record)
    old_process, writers = world.start(catalog, old), itertools.cycle([old, new])

    with traffic(world, lambda *events: world.publish(next(writers), *events)) as effects:
        wait_for_effects(world, old, "shop")
        new_process = world.start(new)
        wait_for_effects(world, old, "shop", "store")
        old_process.stop()
        wait_for_effects(world, old, "store")
        with pytest.raises(ConfigurationError, match="renamed_from='shop'"):
            final.setup()
        assert "still runs shop" in cli.error("rename", final, "--service", "shop", "--yes")
        new_process.stop()

    cli("rename", final, "--service", "shop", "--yes")
    world.start(final)
    world.publish(final, Step(key="last", n=0))
    world.expect(catalog, effects | {"last": [0]})
    until(lambda: world.effects(final).get("last") and not world.count(final, "inbox"))
    rows = world.query(final, "SELECT effect_key, n FROM effects WHERE subscription <> 'catalog' ORDER BY id")
    assert {key: [n for one, n in rows if one == key] for key in effects} == effects
    assert tables_with(world, final, "shop") == set()
    assert operations.fill(catalog, "catalog", final).added == 0  # its history keeps its source


def test_a_renamed_services_unsent_and_delayed_messages_are_named_and_moved(on_server, cli):
    world = on_server
    old, catalog = world.service("shop"), world.subscriber()
    old.setup()
    world.publish(old, Step(key="a", n=0), Step(key="a", n=1))
    with world.transaction(old) as work:
        work.publish(Step(key="soon", n=0), delay=0)
        much_later = work.publish(Step(key="never", n=0), delay=DAY)
    new = renamed_service(world, "store", "shop")
    world.start(catalog, new)

    for report in (cli("status", new).stdout, cli("doctor", new).stdout):
        assert "no process runs the service shop, which has 2 waiting, 2 delayed" in report
        assert "`dostavka rename apps:store --service shop`" in report
    assert "no process runs the service" not in cli("status", new, old).stdout
    assert cli.json("rename", new, "--service", "shop", "--yes")["rows"] == 4

    world.expect(catalog, {"a": [0, 1], "soon": [0]})
    with world.transaction(new) as work:
        assert work.call("cancel", much_later)
    assert operations.leftovers(new) == []


class Ship(Command, type="test.ship", owner="depot", key="key"):
    key: str
    n: int


class ShipByNewName(Command, type="test.ship", owner="warehouse", key="key"):
    key: str
    n: int


class Shipped(Event, type="test.shipped"):
    pass


def test_commands_and_their_replies_find_renamed_services(local):
    shop, answered = local.service("store", renamed_from="shop"), []
    warehouse = local.service("warehouse", renamed_from="depot")
    warehouse.on(ShipByNewName)(lambda command, ctx: ctx.reply(Shipped()))
    shop.on(Shipped)(lambda event, ctx: answered.append(ctx.command_id))
    local.start(warehouse, shop)
    with local.transaction(shop) as work:
        sent = [work.call("send", command(key="a", n=0)) for command in (Ship, ShipByNewName)]
    until(lambda: sorted(answered, key=str) == sorted(sent))


def test_retire_shows_what_waits_and_then_removes_everything(on_server, cli):
    world = on_server
    shop, (old, _) = with_history(world), fragile(world)
    with world.start(old):
        send(world, shop, Step(key="a", n=0), Step(key="b", n=0, note="bad"))
        world.wait_dead(old)
        expect(world, old, {"a": [0]})
        new = world.service("catalog")
        assert "has handlers in this code" in cli.error("retire", old, "catalog", "--yes")
        assert "still runs catalog" in cli.error("retire", new, "catalog", "--yes")
    send(world, shop, Step(key="a", n=1))
    assert "no subscription 'catalgo'" in cli.error("retire", new, "catalgo", "--yes")

    asked = cli("retire", new, "catalog", input="n\n", code=1).stderr
    assert f"has 1 {'at the broker' if world.broker else 'in its inbox'}, 1 dead." in asked
    assert "inbox" in tables_with(world, new, "catalog")
    assert cli.json("retire", new, "catalog", "--yes")["messages"] == 2

    send(world, shop, Step(key="a", n=2))
    assert tables_with(world, new, "catalog") == {"services"}
    if world.broker:
        assert not broker_has(world, "queue", "catalog")
    world.start(old)
    assert operations.status(old).subscriptions[0].gap_at is None


def test_retire_leaves_a_queue_that_another_database_has_taken_over(served):
    old = served.subscriber()
    old.setup()
    heir = served.subscriber("heir")
    served.on(heir, Other, subscription="catalog")(record)
    heir.setup(take_over=True)
    operations.retire(served.service("catalog"), "catalog")
    assert broker_has(served, "queue", "catalog")


def test_retention_trims_what_no_code_owns(local):
    shop, old = local.service("shop"), catalog_with(local, "index")
    with local.start(old), local.start(shop):
        send(local, shop, Step(key="a", n=0))
        expect(local, old, {"a": [0]})

    def left_after(days):
        catalog = local.service("catalog")
        catalog.database.dialect.advance(days * DAY)
        Cleaner(catalog, catalog.database.connection()).trim()
        return {"sent", "receipts", "handled"} & (
            tables_with(local, old, "index") | tables_with(local, old, "shop")
        )

    assert left_after(6) == {"sent", "receipts", "handled"}
    assert left_after(8) == {"receipts", "handled"}
    assert left_after(31) == set()


def test_bad_names_are_refused(local, cli):
    with pytest.raises(ConfigurationError, match="not its own"):
        local.service("shop", renamed_from="shop")
    with pytest.raises(ConfigurationError, match="renamed_from= must be"):
        local.service("shop").subscription("search", renamed_from="a b")
    both = catalog_with(local, "search", renamed_from="index")
    local.on(both, Step, subscription="index")(record)
    with pytest.raises(ConfigurationError, match="would share the queue"):
        both.setup()

    catalog_with(local, "index").setup()
    named_after_it = local.subscriber("index", renamed_from="catalog")
    with pytest.raises(ConfigurationError, match=r"subscription\('index', renamed_from='index'\)"):
        named_after_it.setup()
    named_after_it.subscription("index", renamed_from="index")
    named_after_it.setup()

    new = local.subscriber("catalog", Other)
    assert "say which subscription" in cli.error("rename", new, "index", "--yes")
    assert "say which subscription" in cli.error("rename", new, "index", "serach", "--yes")
    assert "no service 'shpo'" in cli.error("rename", new, "--service", "shpo", "--yes")
    assert "either" in cli.error("rename", new, "--yes")
    with pytest.raises(OperationError, match="belongs to the service catalog"):
        operations.rename(local.subscriber("other"), "index")
