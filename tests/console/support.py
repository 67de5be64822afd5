"""Reading the console's pages as a browser would, and serving it on loopback."""

import contextlib
import socket
import threading
from html.parser import HTMLParser

import uvicorn
from starlette.testclient import TestClient

from dostavka.console import Console
from dostavka.contracts.keys import new_id
from dostavka.store import inbox
from dostavka.store.records import Arrival
from tests.waiting import until

TOKEN = "never-print-console-token"
OURS = {"sec-fetch-site": "same-origin"}


class Page(HTMLParser):
    def __init__(self, response, status=200):
        super().__init__()
        assert response.status_code == status, response.text
        assert "never-print" not in response.text
        self.tags, self._words = [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._words.append(data)

    def links(self, start=""):
        found = (attrs["href"] for tag, attrs in self.tags if tag == "a")
        return list(dict.fromkeys(link for link in found if link.startswith(start)))

    def values(self, name):
        return [attrs["value"] for _, attrs in self.tags if attrs.get("name") == name]


def client_of(*services, **options):
    return TestClient(Console(*services, authorize=lambda request: "alice", **options), headers=OURS)


@contextlib.contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", proxy_headers=False))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


def submit(client, action, page, **fields):
    """Send the form of a confirmation page."""
    form = {name: page.values(name) for name in ("selected", "back", "confirmed")}
    return client.post(action, data=form | fields)


def bury(service, keys, error="ValueError: no stock"):
    """Store a dead letter for each key, with no process running."""
    queue = service.subscription().queue_name
    arrivals = [
        Arrival(new_id(), "shop", "test.step", key, None, b"{}", b"{}", "failed", error) for key in keys
    ]
    service.database.connection().run(inbox.receive, queue, arrivals)


@contextlib.contextmanager
def failing_to_delete(world, service, key):
    """The database raises an error when it is asked to delete this key's message from the inbox."""
    trigger = "CREATE TRIGGER fail BEFORE DELETE ON dostavka_inbox FOR EACH ROW"
    if world.stack.dialect == "postgresql":
        world.query(
            service,
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'disk full'; END $$",
        )
        world.query(service, f"{trigger} WHEN (OLD.message_key = '{key}') EXECUTE FUNCTION fail()")
        drop = "DROP FUNCTION fail CASCADE"
    else:
        signal = "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'disk full'"
        world.query(service, f"{trigger} IF OLD.message_key = '{key}' THEN {signal}; END IF")
        drop = "DROP TRIGGER fail"
    yield
    world.query(service, drop)
