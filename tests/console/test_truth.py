"""A page never shows a comforting figure that it does not know to be true."""

from dostavka import operations
from tests.console.support import Page, client_of
from tests.servers import Proxy
from tests.waiting import until
from tests.world import Step


def test_with_the_broker_down_the_backlog_is_unknown_and_the_outbox_blocked(served, cli):
    with Proxy.to(served.broker) as proxy:
        broker = proxy.through(served.broker)
        shop, catalog = served.service("shop", broker=broker), served.subscriber(broker=broker)
        catalog.setup()
        served.start(shop)
        served.publish(shop, *(Step(key=f"k{n}", n=0) for n in range(20)))
        until(lambda: operations.status(catalog).subscriptions[0].queued == 20)
        client = client_of(shop, catalog)
        queued = Page(client.get("/")).text
        assert "Waiting20" in queued and "OldestUnknown" in queued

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
