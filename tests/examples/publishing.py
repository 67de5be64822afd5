"""The publishing example's processes and databases, under a test's own names."""

import contextlib
import json
import os
import sys

import httpx
import pika
from sqlalchemy import create_engine, make_url, text

from dostavka.store.records import State
from examples.publishing.processes import Processes
from tests import servers
from tests.examples.checkout import ROOT, run
from tests.waiting import until


class Publishing:
    """On SQLite alone, or on `postgres` and `broker`."""

    def __init__(self, folder, namespace, postgres=None, broker=None):
        self.namespace = namespace
        self.broker = broker
        self.cleanup = contextlib.ExitStack()
        self.environment = os.environ | {
            "DATABASE_URL": postgres or "",
            "BROKER_URL": broker or "",
            "DEMO_NAMESPACE": namespace,
            "DEMO_FOLDER": str(folder),
            "PYTHONPATH": str(ROOT),
        }
        self.engines = {}
        for service in ("editorial", "catalog", "audit"):
            if postgres:
                url = make_url(postgres).set(database=f"demo_{namespace}_{service}")
                self.cleanup.callback(servers.drop_database, url)
            else:
                url = f"sqlite:///{folder}/demo_{namespace}_shared.db?timeout=30"
            self.engines[service] = create_engine(url)
            self.cleanup.callback(self.engines[service].dispose)
        self.processes = Processes(folder, self.environment)
        self.cleanup.callback(self.processes.stop)
        self.http = self.cleanup.enter_context(httpx.Client(timeout=60, trust_env=False))

    def python(self, *arguments):
        return run(sys.executable, "-m", *arguments, env=self.environment)

    def start(self):
        self.python("examples.publishing.prepare")
        for service in self.engines:
            self.processes.start(service)

        def answers():
            with contextlib.suppress(httpx.ConnectError):
                return self.http.get(f"{self.processes.url}/openapi.json").is_success

        until(answers, 90, (self.processes.logs / "editorial.log").read_text)

    def ask(self, verb, article, revision, **fields):
        fields = {"title": "Title", "url": "/url"} | fields if verb == "publish" else fields
        return self.http.post(
            f"{self.processes.url}/articles/{article}/{verb}", json={"revision": revision, **fields}
        )

    def progress(self, event_id):
        return self.http.get(f"{self.processes.url}/events/{event_id}")

    def accept(self, *request, **fields):
        response = self.ask(*request, **fields)
        assert response.status_code == 202, response.text
        return response.json()["event_id"]

    def send(self, *bodies):
        """As another producer would: plain AMQP, with no properties."""
        with pika.BlockingConnection(pika.URLParameters(self.broker)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for body in bodies:
                channel.basic_publish(self.namespace, json.loads(body)["type"], body, mandatory=True)

    def query(self, service, statement):
        with self.engines[service].begin() as connection:
            result = connection.execute(text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None

    def catalog(self):
        rows = self.query("catalog", "SELECT article_id, revision, visible, title, url FROM catalog")
        return {row[0]: row[1:] for row in rows}

    def audit(self):
        return [bytes(row[0]) for row in self.query("audit", "SELECT envelope FROM audit ORDER BY number")]

    def audited(self):
        return [json.loads(envelope)["eventId"] for envelope in self.audit()]

    def dead(self, service):
        statement = f"SELECT body, error FROM dostavka_inbox WHERE state = {int(State.DEAD)}"
        return {bytes(body): error for body, error in self.query(service, statement)}


def expect(read, expected, timeout=60):
    until(lambda: read() == expected, timeout, lambda: f"{str(read())[:1000]} is not {str(expected)[:1000]}")
