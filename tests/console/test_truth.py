"""A page never shows a comforting figure that it does not know to be true."""

import socket
import subprocess
import sys
import threading

from dostavka import operations
from dostavka.handling.presence import SILENT
from dostavka.store import registry
from tests.console.support import Page, client_of
from tests.servers import Proxy
from tests.waiting import until
from tests.world import Other, Step, record


def test_with_the_broker_down_the_backlog_is_unknown_and_the_outbox_blocked(brokered, cli):
    with Proxy.to(brokered.broker) as proxy:
        broker = proxy.through(brokered.broker)
        shop, catalog = brokered.service("shop", broker=broker), brokered.subscriber(broker=broker)
        catalog.setup()
        brokered.start(shop)
        brokered.publish(shop, *(Step(key=f"k{n}", n=0) for n in range(20)))
        until(lambda: operations.status(catalog).subscriptions[0].queued == 20)
        client = client_of(shop, catalog)
        queued = Page(client.get("/")).text
        assert "Waiting20" in queued and "Oldest≤ " in queued

        proxy.refuse()
        proxy.cut()
        until(lambda: operations.status(shop).processes[0].problems)
        overview = Page(client.get("/")).text
        assert "WaitingUnknown" in overview and "shop outbox Blocked" in overview
        assert "Running" not in overview
        assert "WaitingUnknown" in Page(client.get("/queue?service=catalog&subscription=catalog")).text
        assert "The relay cannot send" in Page(client.get("/queue?service=shop")).text
        assert "unknown" in cli("status", catalog).stdout.split("subscription catalog")[1].splitlines()[0]


def test_totals_are_unknown_while_a_database_is_down(local, tmp_path):
    shop = local.service("shop")
    shop.setup()
    audit = local.subscriber("audit", database=f"sqlite:///{tmp_path}/missing/audit.db")
    overview = Page(client_of(shop, audit).get("/")).text
    for figure in ("Waiting", "Oldest", "Handled", "Dead letters", "Held keys"):
        assert f"{figure}Unknown" in overview


def test_delayed_messages_that_are_due_count_as_backlog_with_no_relay(on_server, cli):
    shop = on_server.service("shop")
    shop.setup()
    with shop.start():
        on_server.publish(shop, Other(key="a", n=0))
        until(lambda: operations.status(shop).outbox.unrouted == 1)
    with on_server.transaction(shop) as work:
        for n in range(30):
            work.publish(Step(key=f"k{n}", n=0), delay=3600)
        work.publish(Step(key="later", n=0), delay=86_400)
    on_server.query(
        shop, "UPDATE dostavka_scheduled SET due_at = due_at - 4200, created_at = created_at - 4200"
    )

    outbox = operations.status(shop).outbox
    assert (outbox.backlog, outbox.scheduled) == (30, 1)
    assert 600 <= outbox.oldest_age < 900  # since it fell due, not since it was written
    assert "has waited" in cli.error("status", shop, "--max-age", "5m", code=3)
    overview = Page(client_of(shop).get("/")).text
    assert "Waiting30" in overview and "1 unrouted" in overview and "Not running" in overview


def test_on_sqlite_a_slow_handler_does_not_make_live_processes_look_dead(local, cli):
    shop, catalog = local.service("shop"), local.service("catalog")
    started, finish = threading.Event(), threading.Event()

    @local.on(catalog, Step)
    def handle(event, ctx, work):
        record(event, ctx, work)  # takes the file's one write lock, which heartbeats need too
        started.set()
        finish.wait(60)

    local.start(shop, catalog)
    local.publish(shop, Step(key="a", n=0))
    try:
        assert started.wait(30)
        until(lambda: all(one.silence > SILENT for one in operations.status(shop).processes))
        overview = Page(client_of(shop, catalog).get("/")).text
        assert "Not running" not in overview and "Busy" in overview
        assert "no process is running" not in cli("status", shop, catalog).stdout
        assert operations.trace("a", shop, catalog).messages[0].receptions[0].wait.state != "no_worker"
    finally:
        finish.set()


def test_on_sqlite_a_killed_process_is_not_taken_for_a_busy_one(local):
    catalog = local.subscriber()
    catalog.setup()
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    report = {"host": socket.gethostname(), "pid": ended.pid, "relay": "leading"}
    catalog.database.connection().run(registry.beat, "killed", catalog.full_name, report)
    local.query(catalog, "UPDATE dostavka_processes SET seen_at = seen_at - 10")
    with local.engine(catalog).begin() as writer:
        writer.exec_driver_sql("INSERT INTO effects (n) VALUES (1)")
        assert operations.status(catalog).outbox.processes == 0
