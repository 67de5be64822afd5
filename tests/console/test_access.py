import logging
import re
import socket
import subprocess
import sys
import time

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount
from starlette.testclient import TestClient

from dostavka import operations
from dostavka.console import Console, access
from dostavka.errors import ConfigurationError
from tests.console.support import OURS, TOKEN, Page, client_of


@pytest.fixture
def catalog(local):
    service = local.subscriber()
    service.setup()
    return service


PAUSE = {"service": "catalog", "subscription": "catalog"}


def is_paused(service):
    return operations.status(service).subscriptions[0].paused_at is not None


@pytest.mark.parametrize(
    "options", [{}, {"token": ""}, {"token": "short"}, {"token": TOKEN, "authorize": str}]
)
def test_a_console_cannot_be_made_without_one_good_guard(catalog, options):
    with pytest.raises(ConfigurationError, match="token"):
        Console(catalog, **options)


def test_without_a_token_only_a_direct_request_to_a_loopback_name_is_answered(catalog):
    console = Console(catalog, authorize=access.local_only("ann"))
    client = TestClient(console, client=("127.0.0.1", 1))
    for host in ("localhost:8787", "127.0.0.1", "[::1]:80"):
        Page(client.get("/dead", headers={"host": host}))
    for host in (
        "other.test",
        "localhost.other.test",
        "127.0.0.1.other.test:8787",
        "other.test@localhost",
        "",
    ):
        assert "catalog" not in Page(client.get("/", headers={"host": host}), 403).text
    Page(client.get("/", headers={"host": "localhost", "x-forwarded-for": "192.0.2.1"}), 403)
    Page(TestClient(console, client=("192.0.2.1", 1)).get("/", headers={"host": "localhost"}), 403)


def test_a_token_is_exchanged_for_a_cookie_and_shows_nowhere(catalog, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    app = Starlette(routes=[Mount("/ops", Console(catalog, token=TOKEN))])
    client = TestClient(app, "https://testserver", headers=OURS)
    (back,) = Page(client.get("/ops/search?q=42"), 401).values("back")
    Page(client.post("/ops/pause", data=PAUSE), 401)
    for name, token in (("ann", "wrong é"), ("ann", ""), ("", TOKEN), (TOKEN, TOKEN)):
        Page(client.post("/ops/signin", data={"name": name, "token": token}), 401)
    assert not client.cookies and not is_paused(catalog)

    response = client.post("/ops/signin", data={"name": "Аня\nforged", "token": TOKEN, "back": back})
    assert Page(response) and response.url == "https://testserver/ops/search?q=42"
    cookie = response.history[0].headers["set-cookie"]
    assert {"HttpOnly", "Secure", "Path=/ops", "SameSite=lax"} <= set(cookie.split("; "))
    Page(client.post("/ops/pause", data=PAUSE))
    (record,) = (one for one in caplog.records if "paused catalog" in one.message)
    assert record.levelname == "WARNING" and "'Аня\\nforged'" in record.message
    assert TOKEN not in caplog.text + cookie

    ((name, value),) = client.cookies.items()
    for other, offered, status in ((TOKEN, value, 200), (TOKEN, "9" + value, 401), (TOKEN + "2", value, 401)):
        another = Starlette(routes=[Mount("/ops", Console(catalog, token=other))])
        Page(TestClient(another, cookies={name: offered}).get("/ops/"), status)
    with monkeypatch.context() as patch:
        later = time.time() + access.SESSION + 1
        patch.setattr(access, "time", type("Clock", (), {"time": lambda: later}))
        Page(client.get("/ops/"), 401)
    Page(client.get("/ops/"))
    Page(client.post("/ops/signout"), 401)


def test_two_consoles_on_one_host_keep_separate_sessions(catalog):
    # A browser sends a host's cookies to all of its ports.
    browser = httpx.Cookies()

    def send(port, token, method, page, /, **form):
        client = TestClient(Console(catalog, token=token), f"http://host.test:{port}", headers=OURS)
        client.cookies = browser.jar
        return client.request(method, page, data=form)

    for second in (TOKEN, TOKEN + "2"):
        Page(send(1, TOKEN, "POST", "/signin", name="ann", token=TOKEN))
        Page(send(2, second, "GET", "/"), 401)
        Page(send(2, second, "POST", "/signin", name="bob", token=second))
        assert "Signed in as ann" in send(1, TOKEN, "GET", "/").text
        Page(send(2, second, "POST", "/signout"), 401)
        Page(send(1, TOKEN, "GET", "/"))


def test_a_form_always_leads_to_a_page_that_can_be_reloaded(catalog):
    client = TestClient(Console(catalog, token=TOKEN), headers=OURS)
    mistyped = client.post("/signin", data={"name": "ann", "token": "wrong", "back": "/held"})
    assert "not this console's token" in Page(mistyped, 401).text
    expired = client.post("/pause", data=PAUSE | {"back": "/held"})
    (back,) = Page(mistyped, 401).values("back")
    signed_in = client.post("/signin", data={"name": "ann", "token": TOKEN, "back": back})
    unselected = client.post("/discard", data={"back": "/held"})
    for response in (mistyped, expired, signed_in, unselected):
        assert (response.request.method, response.url.path) == ("GET", "/held")
        assert "not this console's token" not in Page(client.get(response.url)).text
    for form in ("/signin", "/signout", "/discard"):
        Page(client.get(form))


def test_only_a_name_from_the_applications_callback_admits(catalog):
    verdicts = {"ann": "ann", "nobody": None, "blank": "", "login": RedirectResponse("/login"), "true": True}

    async def authorize(request):
        return verdicts[request.headers["who"]]

    for callback in (authorize, lambda request: authorize(request)):
        client = TestClient(Console(catalog, authorize=callback), headers=OURS, follow_redirects=False)
        Page(client.get("/", headers={"who": "ann"}))
        for who, status in (("nobody", 403), ("blank", 403), ("login", 307)):
            assert client.post("/pause", data=PAUSE, headers={"who": who}).status_code == status
        with pytest.raises(ConfigurationError, match="returned a bool"):
            client.post("/pause", data=PAUSE, headers={"who": "true"})
    assert not is_paused(catalog)


def test_a_change_must_be_a_post_from_the_consoles_own_page(catalog):
    client = TestClient(Console(catalog, authorize=lambda request: "ann"))
    for headers in (
        {},
        {"origin": "null"},
        {"origin": "http://other.test"},
        {"origin": "http://testserver:81"},
        {"sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site", "origin": "http://testserver"},
    ):
        Page(client.post("/pause", data=PAUSE, headers=headers), 403)
    Page(client.get("/pause", params=PAUSE, headers=OURS))
    Page(client.post("/pause", data=PAUSE | {"padding": "x" * access.MAX_FORM}, headers=OURS), 413)
    assert not is_paused(catalog)
    Page(client.post("/pause", data=PAUSE, headers={"origin": "http://testserver"}))
    assert is_paused(catalog)


def test_a_form_cannot_lead_out_of_the_console(catalog):
    client = client_of(catalog)
    for back in ("//other.test", "https://other.test/", "/\\other.test", "///other.test", "/dead\r\nx: y"):
        response = client.post("/resume", data=PAUSE | {"back": back}, follow_redirects=False)
        assert response.headers["location"] == "/?resumed=1"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "other.test"])
def test_the_command_refuses_other_addresses_without_a_token(catalog, cli, monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    monkeypatch.delenv("DOSTAVKA_CONSOLE_TOKEN", raising=False)
    assert "set DOSTAVKA_CONSOLE_TOKEN" in cli.error("console", catalog, "--host", host)
    monkeypatch.setenv("DOSTAVKA_CONSOLE_TOKEN", "")
    assert "at least 16" in cli.error("console", catalog, "--host", host)


def test_the_command_names_a_busy_port_and_a_missing_extra(catalog, cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli.error("console", catalog, "--port", str(taken.getsockname()[1]))
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'dostavka[console]'" in cli.error("console", catalog)


def test_the_command_serves_on_loopback_and_says_how_to_set_up(tmp_path, monkeypatch):
    monkeypatch.delenv("DOSTAVKA_CONSOLE_TOKEN", raising=False)
    (tmp_path / "app.py").write_text(
        "import dostavka\nshop = dostavka.Service('shop', database='sqlite:///shop.db')"
    )
    command = [sys.executable, "-m", "dostavka", "console", "app:shop", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            (url,) = re.findall(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())
            with httpx.Client(trust_env=False, timeout=60) as http:
                assert "dostavka setup app:shop" in Page(http.get(url)).text
                Page(http.get(url, headers={"host": "other.test"}), 403)
        finally:
            process.terminate()
