import re

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from dostavka.console import Console
from tests import servers
from tests.console.support import TOKEN, serving
from tests.operations.scenes import fragile
from tests.world import Step

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=servers.ensure("chromium"), args=OFFLINE)
        page = browser.new_page()
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield page
        browser.close()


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
