import re

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from dostavka import Retry, operations
from dostavka.console import Console
from tests import servers
from tests.console import large_system
from tests.console.support import TOKEN, bury, failing_to_delete, serving
from tests.operations.scenes import fragile
from tests.waiting import until
from tests.world import Step

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=servers.ensure("chromium"), args=OFFLINE)
        expect.set_options(timeout=60_000)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.set_default_timeout(60_000)
    yield page
    page.close()


@pytest.mark.timeout(600)  # the first run installs Chromium
def test_an_operator_finds_a_stuck_order_reads_why_and_releases_it(served, page):
    shop, catalog, broken = fragile(served)
    key, cause = "order/42 #1", "no stock for <b>sku-7</b>"
    served.publish(shop, Step(key=key, n=0, note=cause), Step(key=key, n=1), Step(key="other", n=0))
    served.wait_dead(catalog)
    served.expect(catalog, {"other": [0]})
    complaints, addresses = [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda line: "Content Security" in line.text and complaints.append(line.text))
    page.on("request", lambda request: addresses.append(request.url))

    with serving(Starlette(routes=[Mount("/ops", Console(shop, catalog, token=TOKEN, timeout=60))])) as url:
        page.goto(f"{url}/ops")
        page.get_by_label("Your name").fill("Ann")
        page.get_by_label("Token").fill("mistyped")
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("That is not this console's token")).to_be_visible()
        page.reload()
        page.get_by_label("Your name").fill("Ann")
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_label("Map")).to_contain_text("1 dead")
        page.get_by_label("Sections").get_by_role("link", name="Held keys").click()
        expect(page.get_by_role("row").filter(has_text=key)).to_contain_text("Dead letter")

        page.get_by_label("Find a message").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("row").filter(has_text="catalog: held")).to_have_count(1)
        page.get_by_role("row").filter(has_text="catalog: dead letter").get_by_role("link").first.click()
        expect(page.get_by_text("shop confirmed by the broker")).to_be_visible()
        expect(page.get_by_text(f"attempt 2 failed: ValueError: {cause}")).to_be_visible()
        expect(page.locator("details[open]")).to_contain_text("raise ValueError(event.note)")

        page.get_by_role("button", name="Discard").click()
        expect(page.get_by_text("This cannot be undone")).to_be_visible()
        page.get_by_role("link", name="Cancel").click()

        broken.clear()
        page.get_by_role("button", name="Replay").click()
        expect(page.get_by_text("Replayed 1 dead letter.")).to_be_visible()
        expect(page.get_by_label("Delivery")).to_contain_text(re.compile(r"catalog subscriber\s*Handled"))
        page.get_by_label("Sections").get_by_role("link", name="Held keys").click()
        expect(page.get_by_text("No key is held")).to_be_visible()
        served.expect(catalog, {"other": [0], key: [0, 1]})

        # The page follows what happens next without being reloaded.
        broken.append(True)
        served.publish(shop, Step(key="order-43", n=0, note=cause))
        expect(page.get_by_role("link", name="order-43")).to_be_visible()
        page.goto("about:blank")
    assert not complaints
    assert all(address.startswith(f"{url}/ops") and TOKEN not in address for address in addresses)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "on_server",
    [("postgresql", "rabbitmq"), pytest.param(("mysql", "database"), marks=pytest.mark.chaos)],
    ids="-".join,
    indirect=True,
)
def test_an_operator_retries_now_and_finishes_a_bulk_discard_that_the_database_interrupts(on_server, page):
    shop, catalog, broken = fragile(on_server, Retry(delay=600, max_delay=600))
    key = "SKU\u00a07 and  8"
    on_server.publish(shop, Step(key=key, n=0, note="no stock"), Step(key=key, n=1))
    until(lambda: operations.retrying(catalog))
    bury(catalog, [f"k{n}" for n in range(160)], "ValueError: no stock")
    bury(catalog, [f"k{n}" for n in range(160, 220)], "OSError: no answer")

    with serving(Console(shop, catalog, authorize=lambda request: "ann", timeout=60)) as url:
        page.goto(f"{url}/held?key=sku")
        page.locator(".key").select_text()
        page.keyboard.press("ControlOrMeta+c")
        page.get_by_label("Find a message").press("ControlOrMeta+v")
        page.keyboard.press("Enter")
        page.get_by_role("row").filter(has_text="catalog: retrying").get_by_role("link").first.click()
        broken.clear()
        page.get_by_role("button", name="Retry now").click()
        expect(page.get_by_text("Retried 1 message.")).to_be_visible()
        on_server.expect(catalog, {key: [0, 1]})

        page.goto(f"{url}/dead")
        page.get_by_label("Select this page").check()
        page.get_by_role("button", name="Discard selected").click()
        with failing_to_delete(on_server, catalog, "k150"):
            page.get_by_role("button", name="Discard 220 dead letters").click()
            expect(page.get_by_text("Discarded 100 of 220 dead letters")).to_be_visible()
        page.reload()
        expect(page.get_by_label("Sections")).to_contain_text("Dead letters 120")
        page.go_back()
        page.get_by_role("button", name="Discard 120 dead letters").dblclick()
        expect(page.get_by_text("Discarded 120 dead letters.")).to_be_visible()
        page.go_back()
        expect(page.get_by_text("No dead letters")).to_be_visible()
        page.goto("about:blank")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("refusal", [None, RedirectResponse("/login")], ids=["refused", "redirected"])
def test_an_open_page_clears_when_its_operator_signs_out_of_the_application(local, page, refusal):
    catalog, verdict = local.subscriber(), ["ann"]
    catalog.setup()
    bury(catalog, "a", "ValueError: a private matter")
    with serving(Console(catalog, authorize=lambda request: verdict[0])) as url:
        page.clock.install()
        page.goto(f"{url}/dead")
        expect(page.get_by_text("a private matter")).to_be_visible()
        verdict[0] = refusal
        page.clock.fast_forward(5000)
        expect(page.get_by_text("You are signed out")).to_be_visible(timeout=15_000)
        assert "private" not in page.content()
        page.goto("about:blank")


@pytest.mark.timeout(600)
def test_a_phone_shows_a_large_systems_flows_with_whole_names(local, page):
    name = "warehouse.fulfilment.picking_list.europe_south.completed"
    page.set_viewport_size({"width": 375, "height": 700})
    with serving(Console(*large_system.build(local), authorize=lambda request: "ann", timeout=60)) as url:
        page.goto(url)
        page.get_by_label("Type", exact=True).select_option(name)
        expect(page.get_by_text("1 of 40 types")).to_be_visible()
        flow = page.get_by_label("Map").get_by_role("listitem")
        expect(flow).to_contain_text(re.compile(rf"fulfilment-europe-south.*{name}.*shipping", re.DOTALL))
        overflowing = "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
        assert page.locator("html, #map, #map a").evaluate_all(overflowing) == 0
        page.goto("about:blank")
