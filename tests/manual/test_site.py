"""The built site, in a browser."""

import functools
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from tests import servers
from tests.console.test_browser import OFFLINE
from tests.examples.checkout import ROOT


def build(folder, pages, whole=False):
    """Build the site with some more pages. Unless `whole`, it has only those."""
    shutil.copy(ROOT / "zensical.toml", folder)
    shutil.copytree(ROOT / "tools", folder / "tools")
    for name in ("src", "examples", "tests", "benchmarks"):
        (folder / name).symlink_to(ROOT / name)
    for file in ROOT.glob("*.*"):
        if file.is_file() and not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    if whole:
        shutil.copytree(ROOT / "docs", folder / "docs")
    for name, text in pages.items():
        (folder / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "docs" / name).write_text(text)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("link", ["missing.md", "index.md#missing", "../examples/missing.py"])
def test_a_broken_link_fails_the_build(tmp_path, link):
    built = build(tmp_path, {"index.md": f"# Home\n\n[A link]({link})\n"})
    assert built.returncode != 0
    assert "does not exist" in built.stdout


@pytest.mark.timeout(600)  # the first run installs Chromium
def test_new_pages_are_listed_and_search_works_with_nothing_from_the_network(tmp_path):
    built = build(tmp_path, {"systems/new.md": "# A new system\n", "new.md": "# A new topic\n"}, whole=True)
    assert built.returncode == 0, built.stdout
    files = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    elsewhere = []

    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}/"
        browser = playwright.chromium.launch(executable_path=servers.ensure("chromium"), args=OFFLINE)
        tab = browser.new_page()

        def refuse(route):
            elsewhere.append(route.request.url)
            route.abort()

        tab.route(lambda url: not url.startswith(site), refuse)
        tab.goto(site)
        for title in ("A new system", "A new topic"):
            link = tab.locator(".md-nav--primary").get_by_role("link", name=title, include_hidden=True)
            assert link.count() == 1  # its group may be folded
        tab.locator(".md-search__button").click()
        tab.get_by_placeholder("Search").fill("samovar")
        tab.locator("a[href*='tutorial.html'][href*='samovar']").first.wait_for()
        browser.close()
        server.shutdown()

    assert elsewhere == []
