"""What a rename or a removal has left behind, in the console."""

import pytest
from playwright.sync_api import expect

from dostavka import operations
from dostavka.console import Console
from tests.console.support import Page, bury, client_of, serving
from tests.console.test_browser import browser, page
from tests.operations.test_fill import send, with_history
from tests.operations.test_rename import broker_has, catalog_with, renamed_service, tables_with
from tests.world import Other, Step, record

__all__ = ["browser", "page"]


@pytest.mark.timeout(600)  # the first run installs Chromium
def test_an_operator_moves_a_renamed_subscription_and_retires_a_dropped_one(served, page, caplog):
    shop, old, new = with_history(served), catalog_with(served, "index"), catalog_with(served, "search")
    served.on(old, Other, subscription="mailer")(record)
    old.setup()
    send(served, shop, Step(key="a", n=0), Step(key="a", n=1), Other(key="b", n=0))
    served.start(new)

    with serving(Console(shop, new, authorize=lambda request: "ann", timeout=60)) as url:
        page.goto(url)
        index = page.get_by_role("status").filter(has_text="subscription index")
        expect(index).to_contain_text("2 at the broker")
        index.get_by_role("link", name="Clean up").click()
        page.get_by_role("button", name="Move it to search").dblclick()
        expect(page.get_by_role("status").filter(has_text="moved")).to_be_visible()
        served.expect(new, {"a": [0, 1]}, "search")
        page.go_back()
        expect(page.get_by_text("Nothing to clean up")).to_be_visible()

        page.goto(url)
        page.get_by_role("link", name="Clean up").click()
        expect(page.get_by_text("subscription mailer, which has 1 at the broker")).to_be_visible()
        page.get_by_role("button", name="Retire mailer").click()
        expect(page.get_by_text("Deleted 1 message that it had not handled.")).to_be_visible()
        expect(page.get_by_role("link", name="Clean up")).to_have_count(0)
        page.goto("about:blank")

    for name in ("index", "mailer"):
        assert not broker_has(served, "queue", name)
        assert tables_with(served, new, name) == set()
    assert "'ann' (console" in caplog.text


def test_a_service_is_moved_but_never_one_that_the_console_shows(local):
    old, catalog = local.service("shop"), local.subscriber()
    old.setup()
    local.publish(old, Step(key="a", n=0))
    new = renamed_service(local, "store", "shop")
    local.start(catalog, new)
    form = {"service": "store", "kind": "service", "name": "shop"}

    with_both = client_of(new, old)
    assert not Page(with_both.get("/")).links("/cleanup")
    with_both.post("/rename", data=form)
    assert local.count(old, "outbox") == 1

    client = client_of(new)
    (link,) = Page(client.get("/")).links("/cleanup")
    assert Page(client_of(new, catalog).get("/")).text.count("No process runs the service shop") == 1
    assert "Move it to store" in Page(client.get(link)).text
    assert "Everything has been moved" in Page(client.post("/rename", data=form)).text
    local.expect(catalog, {"a": [0]})


def test_a_refused_clean_up_says_why_and_changes_nothing(local):
    old, new = local.subscriber(), catalog_with(local, "search")
    old.setup()
    bury(old, "a")
    form = {"service": "catalog", "kind": "subscription", "name": "catalog", "new": "<b>serach</b>"}
    shown = Page(client_of(new).post("/rename", data=form)).text
    assert "was not finished" in shown
    assert "Say which subscription" in shown
    assert operations.leftovers(new)[0].dead == 1
