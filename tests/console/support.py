"""Reading the console's pages as a browser would, and serving it on loopback."""

import contextlib
import socket
import threading
from html.parser import HTMLParser

import uvicorn
from starlette.testclient import TestClient

from dostavka.console import Console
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
