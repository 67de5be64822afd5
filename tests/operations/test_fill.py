"""History first and live messages after it: a new subscription, a gap and a rebuild."""

import os
import pty
import sys
import threading
from dataclasses import replace

import pika
import pytest

from dostavka import Reject, Retention, operations
from dostavka.cli import progress
from dostavka.errors import DatabaseError
from dostavka.handling import presence
from dostavka.operations import OperationError
from dostavka.store import fills, inbox, written
from dostavka.store.records import Arrival, State
from tests.faults.test_rewinds import Backup
from tests.waiting import until
from tests.world import Other, Step, record, steps


def mariadb_in_chaos(fixture):
    """Leaves a slow test's MariaDB case to `make chaos`."""
    first, second = (
        ("postgresql", "mysql")
        if fixture == "brokered"
        else (("postgresql", "rabbitmq"), ("mysql", "database"))
    )
    cases = [pytest.param(first, id="postgresql"), pytest.param(second, id="mysql", marks=pytest.mark.chaos)]
    return pytest.mark.parametrize(fixture, cases, indirect=True)


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    """A fill or a rename waits for each process's next heartbeat."""
    monkeypatch.setattr(presence, "BEAT", 0.2)


class Interrupt(Exception):
    pass


def interrupt_at(count):
    def stop(done, total):
        if done >= count:
            raise Interrupt

    return stop


def with_history(world, *events, **options):
    """A running shop that has sent these events, to a subscriber that is only set up."""
    shop = world.service("shop", **options)
    world.subscriber("audit").setup()
    world.start(shop)
    send(world, shop, *events)
    return shop


def send(world, shop, *events):
    world.publish(shop, *events)
    until(lambda: world.count(shop, "outbox") == world.count(shop, "outbox", State.UNROUTED))


def newcomer(world, *contracts, **options):
    search = world.subscriber("search", *contracts, **options)
    search.subscription(wait_for_history=True)
    return search


def test_a_new_subscription_gets_history_first_through_interruptions_and_live_traffic(
    on_server, cli, monkeypatch
):
    world = on_server
    monkeypatch.setattr(written, "AT_ONCE", 10)
    shop = with_history(world, *steps(5, 10)[0])
    search = newcomer(world)
    world.start(search)
    send(world, shop, *steps(5, 2, start=10)[0])
    until(lambda: world.count(search, "inbox") == 10)
    assert "dostavka fill apps:search search --from PRODUCER_APP" in cli("status", search).stdout
    assert "handles nothing until it has its history" in cli("doctor", search, code=1).stdout

    with pytest.raises(Interrupt):
        operations.fill(search, "search", shop, progress=interrupt_at(20))
    assert world.effects(search) == {}
    assert "if that was interrupted, repeat" in cli("status", search).stdout

    seen, live = [], iter(range(12, 100))

    def publish_meanwhile(done, total):
        seen.append((done, total))
        waiting = world.count(search, "inbox")
        send(world, shop, *steps(5, 1, start=next(live))[0])
        until(lambda: world.count(search, "inbox") == waiting + 5)

    filled = operations.fill(search, "search", shop, progress=publish_meanwhile)

    assert seen == [(done, 60) for done in (20, 30, 40, 50, 60)]
    assert (filled.messages, filled.added, filled.resumed) == (60, 50, True)
    world.expect(search, steps(5, 17)[1])
    assert world.count(search, "inbox") == 0


def test_history_is_in_the_order_of_writing_across_types_and_producers(local, cli):
    # Nobody takes `Other`, so those wait in the outbox while later events of their key are sent.
    shop, warehouse = with_history(local, Other(key="a", n=0), Step(key="a", n=1)), local.service("warehouse")
    with local.start(warehouse):
        send(local, warehouse, Step(key="a", n=2))
    send(local, shop, Other(key="a", n=3), Step(key="a", n=4))
    search = local.subscriber("search", Step, Other)
    search.setup()

    assert cli.json("fill", search, "search", "--from", shop, "--from", warehouse)["messages"] == 5

    local.start(search)
    local.expect(search, {"a": [0, 1, 2, 3, 4]})


def lose_queue(world, shop, catalog):
    """Of the key a, the catalog handles 0, and 1 and 2 are lost. The key b has a dead letter, and loses 1."""
    world.subscriber("audit").setup()
    world.start(shop)
    catalog.setup()
    with catalog.start():
        send(world, shop, Step(key="a", n=0), Step(key="b", n=0, note="bad"))
        world.expect(catalog, {"a": [0]})
        world.wait_dead(catalog)
    with pika.BlockingConnection(pika.URLParameters(world.broker)) as connection:
        connection.channel().queue_delete(catalog.subscription().queue_name)
    send(world, shop, Step(key="a", n=1), Step(key="a", n=2), Step(key="b", n=1))
    world.start(catalog)


def fragile(world, name="catalog", **options):
    service, broken = world.service(name, **options), [True]

    @world.on(service, Step)
    def handle(event, ctx, work):
        if event.note and broken:
            raise Reject(event.note)
        record(event, ctx, work)

    return service, broken


@pytest.mark.parametrize(
    ("brokered", "how"),
    [("postgresql", "fill"), ("mysql", "resend"), pytest.param("mysql", "fill", marks=pytest.mark.chaos)],
    indirect=["brokered"],
)
def test_a_gap_is_filled_ahead_of_what_followed_it(brokered, how, cli):
    world = brokered
    shop, (catalog, broken) = world.service("shop"), fragile(world, backlog=2)
    catalog.subscription(wait_for_history=True)
    catalog.setup()
    cli("fill", catalog, "catalog", "--done")
    lose_queue(world, shop, catalog)
    send(world, shop, Step(key="a", n=3), Step(key="a", n=4), Step(key="b", n=2))
    until(lambda: world.count(catalog, "inbox") == 4)

    if how == "fill":
        assert "--gap-filled" in cli("fill", catalog, "catalog", "--from", shop).stdout
    else:
        cli("resend", shop, "--to", "catalog")
        until(lambda: world.count(catalog, "inbox") == 7)
    cli("resume", catalog, "catalog", "--gap-filled")

    world.expect(catalog, {"a": [0, 1, 2, 3, 4]})
    (letter,) = operations.dead_letter_details(catalog)
    assert (letter.key, letter.attempts, len(letter.history)) == ("b", 1, 1)
    broken.clear()
    operations.replay(catalog, operations.ALL)
    world.expect(catalog, {"a": [0, 1, 2, 3, 4], "b": [0, 1, 2]})
    assert operations.status(catalog).subscriptions[0].gap_at is None


@mariadb_in_chaos("on_server")
def test_a_rebuild_waits_for_running_handlers_and_handles_everything_once_more(on_server):
    world = on_server
    shop, catalog = world.service("shop"), world.service("catalog")
    entered, leave = threading.Event(), threading.Event()

    @world.on(catalog, Step, revision="n")
    def handle(event, ctx, work):
        if event.note == "bad":
            raise Reject("never")
        if event.note == "slow":
            entered.set()
            leave.wait(30)
        record(event, ctx, work)

    world.start(shop, catalog)
    events, effects = steps(3, 5)
    send(world, shop, *events, Step(key="discarded", n=0, note="bad"), Step(key="k0", n=5, note="slow"))
    world.wait_dead(catalog)
    operations.discard(catalog, operations.ALL)
    assert entered.wait(30)

    def empty():
        assert leave.is_set()
        world.query(catalog, "DELETE FROM effects")
        send(world, shop, Step(key="k0", n=6))

    with pytest.raises(OperationError, match="has not stopped handling catalog"):
        operations.fill(catalog, "catalog", shop, rebuild=True, reset=empty, timeout=1)
    with pytest.raises(OperationError, match="--rebuild"):
        operations.fill(catalog, "catalog", shop)
    leave.set()
    with pytest.raises(Interrupt):
        operations.fill(catalog, "catalog", shop, rebuild=True, reset=empty, progress=interrupt_at(1))
    assert world.effects(catalog) == {}
    operations.fill(catalog, "catalog", shop, rebuild=True, reset=empty)

    world.expect(catalog, effects | {"k0": list(range(7))})
    until(lambda: world.count(catalog, "inbox") == 0)
    assert operations.status(catalog).subscriptions[0].gap_at is None


def test_a_rebuild_is_refused_if_the_history_cannot_bring_everything_back(local, cli):
    shop, other, catalog = local.service("shop"), local.service("other"), local.subscriber()
    with local.start(shop, other, catalog):
        send(local, shop, Step(key="a", n=0))
        send(local, other, Step(key="b", n=0))
        local.expect(catalog, {"a": [0], "b": [0]})
    rebuild = ("fill", catalog, "catalog", "--rebuild", "--from", shop)

    assert "from 'other', which is not in the history" in cli.error(*rebuild, "--yes")
    assert "--partial" in cli.error(*rebuild, "--from", other, "--since", "1h", "--yes")
    assert "Aborted" in cli(*rebuild, "--from", other, input="n\n", code=1).stderr
    local.query(shop, "DELETE FROM dostavka_sent WHERE message_key LIKE 'a%'")
    assert "from 'shop'" in cli.error(*rebuild, "--from", other, "--yes")
    assert local.query(catalog, "SELECT count(*) FROM dostavka_receipts") == [(2,)]
    assert local.query(catalog, "SELECT count(*) FROM dostavka_fills") == [(0,)]
    assert cli.json(*rebuild, "--from", other, "--partial", "--yes")["added"] == 1


def test_a_rebuild_whose_reset_fails_must_be_finished(local, cli):
    shop, catalog = with_history(local), local.subscriber()
    catalog.setup()
    with pytest.raises(ZeroDivisionError):
        operations.fill(catalog, "catalog", shop, rebuild=True, reset=lambda: 1 / 0)
    assert "--rebuild" in cli.error("fill", catalog, "catalog", "--done")
    cli("fill", catalog, "catalog", "--from", shop, "--rebuild", "--reset", "time:time", "--yes")
    assert operations.status(catalog).subscriptions[0].waiting_advice is None


def test_history_that_is_older_than_the_receipts_is_set_aside(local):
    shop = with_history(local, Step(key="a", n=0))
    wary = local.subscriber("wary", retention=Retention(receipts=0))
    wary.setup()
    send(local, shop, Step(key="waiting", n=0))
    operations.fill(wary, "wary", shop)
    assert [(letter.key, letter.reason) for letter in operations.dead_letters(wary)] == [("a", "expired")]


def test_a_dead_letter_keeps_its_steps_and_is_announced_once_though_a_fill_moves_it(local):
    shop, catalog, calls, announced = with_history(local), local.service("catalog"), [], []
    catalog.on_dead_letter(lambda letter: announced.append(letter.key))

    @local.on(catalog, Step)
    def handle(event, ctx, work):
        ctx.step("charge", lambda key: calls.append(event.key))
        if len(announced) < 2:
            raise Reject("not yet")
        record(event, ctx, work)

    local.start(catalog)
    send(local, shop, Step(key="a", n=0))
    until(lambda: local.query(catalog, "SELECT 1 FROM dostavka_inbox WHERE announce_at > 1e14"))
    operations.fill(catalog, "catalog", shop)
    send(local, shop, Step(key="b", n=0))
    until(lambda: "b" in announced)
    operations.replay(catalog, operations.ALL)
    local.expect(catalog, {"a": [0], "b": [0]})
    assert calls == announced == ["a", "b"]


def test_a_second_command_takes_a_fill_over(local, monkeypatch):
    monkeypatch.setattr(written, "AT_ONCE", 2)
    shop, search = with_history(local, *steps(1, 6)[0]), newcomer(local)
    search.setup()

    def second_operator(done, total):
        if done == 2:
            operations.fill(search, "search", shop)

    with pytest.raises(OperationError, match="another command has taken over"):
        operations.fill(search, "search", shop, progress=second_operator)
    local.start(search)
    local.expect(search, steps(1, 6)[1])


def test_a_failing_database_leaves_the_subscription_waiting(local):
    shop, search = with_history(local, Step(key="a", n=0)), newcomer(local)
    search.setup()
    local.query(
        search, "CREATE TRIGGER fail BEFORE INSERT ON dostavka_inbox BEGIN SELECT RAISE(ABORT, 'full'); END"
    )
    with pytest.raises(DatabaseError, match="repeat the command"):
        operations.fill(search, "search", shop)
    local.query(search, "DROP TRIGGER fail")
    assert operations.fill(search, "search", shop).added == 1


def test_bad_requests_change_nothing(local, cli):
    shop, catalog = with_history(local), local.subscriber()
    catalog.setup()
    fill = ("fill", catalog, "catalog")
    assert "--from" in cli.error(*fill)
    assert "no subscription 'catalgo'" in cli.error("fill", catalog, "catalgo", "--from", shop)
    assert "does not know that service" in cli.error(*fill, "--from", local.service("shpo"))
    assert "add --rebuild" in cli.error(*fill, "--from", shop, "--partial")
    assert "plain function" in cli.error(*fill, "--from", shop, "--rebuild", "--reset", "os:sep")
    assert "copies nothing" in cli.error(*fill, "--from", shop, "--done")
    assert "was not waiting" in cli(*fill, "--done").stdout
    assert local.query(catalog, "SELECT count(*) FROM dostavka_fills") == [(0,)]


def test_the_progress_bar_is_drawn_at_a_terminal(monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        with progress.bar("Filling search") as show:
            for done in (250, 1000):
                show(done, 1000)
        drawn = ""
        while "1000/1000" not in drawn:
            drawn += os.read(screen, 10_000).decode()
    os.close(screen)
    assert "Filling search" in drawn
    assert "250/1000" in drawn


@mariadb_in_chaos("brokered")
def test_a_database_that_has_gone_back_waits_for_its_history_and_a_fill_is_no_gap(brokered):
    world = brokered
    shop, catalog = with_history(world), world.subscriber()
    with world.start(catalog):
        send(world, shop, Step(key="a", n=0))
        world.expect(catalog, {"a": [0]})
        backup = Backup(world, catalog)
        send(world, shop, Step(key="a", n=1))
        world.expect(catalog, {"a": [0, 1]})
    backup.restore()
    catalog.subscription(wait_for_history=True)
    send(world, shop, Step(key="a", n=2))
    with world.start(catalog):
        until(lambda: world.count(catalog, "inbox") == 1)

    assert operations.fill(catalog, "catalog", shop).has_gap
    operations.clear_gap(catalog)

    # The fill has replaced the receipt that the broker's checkpoint names.
    world.start(catalog)
    world.expect(catalog, {"a": [0, 1, 2]})
    assert operations.status(catalog).subscriptions[0].gap_at is None


def test_nothing_arrives_in_the_middle_of_a_batch(on_server):
    search = on_server.subscriber("search")
    search.setup()
    name = search.subscription().queue_name
    live = Arrival("live", "shop", "test.step", "a", None, b"{}", b"{}")
    intake = threading.Thread(target=search.database.connection().run, args=(inbox.receive, name, [live]))

    def place(sql):
        with sql.transaction():
            fills.place(sql, name, [replace(live, id="first")])
            intake.start()
            intake.join(0.3)  # it must still be waiting after this
            fills.place(sql, name, [replace(live, id="second")])

    search.database.connection().run(place)
    intake.join()
    rows = on_server.query(search, "SELECT CAST(id AS char(6)) FROM dostavka_inbox ORDER BY seq")
    assert [row[0].strip() for row in rows] == ["first", "second", "live"]
