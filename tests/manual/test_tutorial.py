"""The tutorial, followed in two terminals and a browser, from a wheel in an empty environment."""

import os
import re
import sys

import pytest
from playwright.sync_api import sync_playwright

from tests import servers
from tests.console.test_browser import OFFLINE
from tests.examples.checkout import ROOT, keep_bytecode, run
from tests.manual.reader import Reader, page

SHOWN_POSTGRES = "postgresql+psycopg://dostavka:dostavka@127.0.0.1:5432"
SHOWN_BROKER = "amqp://dostavka:dostavka@127.0.0.1:5672"


def install(text, folder):
    """Build the wheel, and install it with the extras that the page names. Returns the interpreter."""
    (extras,) = re.findall(r"pip install '/path/to/dostavka(\[.*\])'", text)
    run(sys.executable, "-m", "venv", "--without-pip", folder / ".venv")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder / "dist", ROOT)
    (wheel,) = (folder / "dist").iterdir()
    python = folder / ".venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", f"{wheel}{extras}")
    return python


def replay_in_the_console(address):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=servers.ensure("chromium"), args=OFFLINE)
        tab = browser.new_page(viewport={"width": 1000, "height": 380})
        tab.goto(address)
        tab.get_by_role("link", name="Dead letters").first.click()
        tab.get_by_text("KeyError: 'samovar'").wait_for()
        if picture := os.environ.get("TUTORIAL_SCREENSHOT"):  # renews docs/assets/tutorial-console.png
            hide_the_folder = r"line => line.textContent = line.textContent.replace(/.*\//, '.../')"
            tab.get_by_text("warehouse.py:").evaluate(hide_the_folder)
            tab.screenshot(path=picture)
        with tab.expect_navigation():
            tab.get_by_role("button", name="Replay", exact=True).click()
        browser.close()


@pytest.mark.timeout(600)  # the first run installs Chromium
def test_every_command_prints_what_the_page_shows(tmp_path, monkeypatch, new_database, rabbitmq, namespace):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    keep_bytecode(monkeypatch)
    servers.forget_later(rabbitmq, f"{namespace}.warehouse")
    text = page(
        "tutorial.md",
        {
            f"{SHOWN_POSTGRES}/shop": new_database("postgresql"),
            f"{SHOWN_POSTGRES}/warehouse": new_database("postgresql"),
            SHOWN_BROKER: rabbitmq,
            'namespace="tutorial"': f'namespace="{namespace}"',
            "(namespace tutorial)": f"(namespace {namespace})",
            "tutorial.warehouse": f"{namespace}.warehouse",
            "$ dostavka console": "$ dostavka console --port 0",
        },
    )
    before_the_browser, after_the_browser = text.split("press **Replay**")

    with Reader(tmp_path, install(text, tmp_path)) as reader:
        reader.follow(before_the_browser)
        screen = reader.terminals['title="Terminal 1"'].screen
        replay_in_the_console(re.search(r"The console is at (\S+)", screen)[1])
        reader.follow(after_the_browser)
