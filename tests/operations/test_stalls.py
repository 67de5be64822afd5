"""A subscription that has work and finishes none says so, wherever an operator looks."""

import threading

from dostavka import Retry, operations
from dostavka.store import fills
from dostavka.store.reports import progress
from tests.console.support import Page, client_of
from tests.operations.scenes import fragile
from tests.waiting import until
from tests.world import Step, record


def stalled_for(service):
    return operations.status(service, broker_timeout=None).subscriptions[0].stalled_for


def test_a_hanging_handler_shows_in_health_status_doctor_and_the_console(on_server, cli):
    shop, catalog, answer = on_server.service("shop"), on_server.service("catalog"), threading.Event()
    catalog.subscription(stalled_after=0.4)

    @on_server.on(catalog, Step)
    def handle(event, ctx, work):
        work.wait(answer)
        record(event, ctx, work)

    runtime = on_server.start(shop, catalog)
    until(lambda: runtime.health().ready)
    assert stalled_for(catalog) is None
    on_server.publish(shop, Step(key="a", n=0))
    try:
        until(lambda: "stalled" in runtime.health().problems.get("catalog subscription catalog", ""))
        assert runtime.health().live and not runtime.health().ready
        assert cli("status", catalog).stdout.count("stalled") == 1
        assert "catalog is stalled" in cli.error("doctor", catalog)
        assert operations.trace("a", catalog).messages[0].waits[0].state == "stalled"
        assert "Stalled" in Page(client_of(catalog).get("/")).text

        operations.pause(catalog)
        assert stalled_for(catalog) is None
        operations.resume(catalog)
        assert stalled_for(catalog) >= 0.4
    finally:
        answer.set()
    on_server.expect(catalog, {"a": [0]})
    until(lambda: runtime.health().ready)
    assert stalled_for(catalog) is None


def test_an_old_backlog_that_moves_or_waits_for_a_rename_is_not_stalled(local):
    shop, catalog = local.service("shop"), local.subscriber()
    local.start(shop, only="relay")
    catalog.setup()
    local.publish(shop, Step(key="a", n=0))
    with catalog.start():
        local.expect(catalog, {"a": [0]})
    local.publish(shop, Step(key="a", n=1))
    until(lambda: local.count(catalog, "inbox") == 1)
    local.query(catalog, "UPDATE dostavka_inbox SET received_at = received_at - 3600")
    assert stalled_for(catalog) is None
    local.query(catalog, "UPDATE dostavka_handled SET at = at - 600")
    assert 600 <= stalled_for(catalog) < 700

    # During a rename the new processes must become ready, or the old ones would never be stopped.
    catalog.database.connection().run(fills.begin, catalog.subscription().queue_name, fills.Purpose.RENAME)
    assert stalled_for(catalog) is None


def test_one_retrying_message_is_no_stall(local):
    shop, catalog, _ = fragile(local, Retry(delay=600, max_delay=600))
    local.publish(shop, Step(key="a", n=0, note="bad"))
    until(lambda: operations.retrying(catalog))
    queue = catalog.subscription().queue_name
    assert catalog.database.connection().run(progress.without_progress, queue) is None


def test_a_handler_that_fails_on_every_message_is_a_stall(local):
    shop, catalog, _ = fragile(local, Retry(attempts=100, delay=0.01, max_delay=600))
    local.publish(shop, *(Step(key=f"k{n}", n=0, note="bad") for n in range(40)))
    until(lambda: operations.status(catalog).subscriptions[0].tripped_at)
    local.query(catalog, "UPDATE dostavka_slowdowns SET began_at = began_at - 100")
    assert stalled_for(catalog) >= 100
