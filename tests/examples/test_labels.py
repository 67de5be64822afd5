"""examples/labels on PostgreSQL and RabbitMQ, with two worker processes that all the tests share."""

import contextlib
import itertools
import json
import os
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pika
import pytest
from sqlalchemy import create_engine, text

from tests import servers
from tests.interop.peer import Peer
from tests.samples import CALCULATE_LABEL
from tests.waiting import until

ROOT = Path(__file__).resolve().parents[2]
WORKER = "examples.labels.worker:service"


class Site(contextlib.ExitStack):
    def open(self, postgres, rabbitmq, folder):
        self.namespace, self.folder = f"test{secrets.token_hex(6)}", folder
        url = servers.create_database(postgres)
        self.callback(servers.drop_database, url)
        queues = [f"{self.namespace}.{name}" for name in ("labels", "pickups", "shop.dostavka-answers")]
        self.callback(servers.forget_namespace, rabbitmq, self.namespace, queues)
        self.engine = create_engine(url)
        self.callback(self.engine.dispose)
        self.settings = {"DATABASE_URL": url, "BROKER_URL": rabbitmq, "DEMO_NAMESPACE": self.namespace}
        self.run("examples.labels.prepare")
        self.workers = [self.start("dostavka", "run", WORKER) for _ in range(2)]

    def start(self, *arguments):
        log = self.folder / f"{secrets.token_hex(4)}.log"
        with log.open("wb") as file:
            command, environment = [sys.executable, "-m", *arguments], os.environ | self.settings
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
        process.log = log
        self.callback(lambda: (process.kill(), process.wait()))
        return process

    def run(self, *arguments):
        process = self.start(*arguments)
        assert process.wait(120) == 0, process.log.read_text()
        return process.log.read_text()

    def query(self, statement, **values):
        with self.engine.begin() as connection:
            result = connection.execute(text(statement), values)
            return list(result.scalars()) if result.returns_rows else None

    def parcel(self, id):
        self.query("INSERT INTO parcels VALUES (:id, '3 Quince Lane', 1000)", id=id)

    def send(self, *bodies):
        """As a plain AMQP client, on a connection of its own."""
        with Peer(self.settings["BROKER_URL"], self.namespace) as peer:
            for body in bodies:
                peer.send(self.namespace, "calculate-label", body)

    def labels(self, parcel):
        statement = "SELECT command_id FROM labels WHERE command_id LIKE :ids ORDER BY number"
        return self.query(statement, ids=f"label-{parcel}-%")

    def wait_for(self, parcel, version):
        until(lambda: f"label-{parcel}-v{version}" in self.labels(parcel), 120)

    def dead(self):
        return json.loads(self.run("dostavka", "dead", "list", WORKER, "--json"))


def command(parcel, version=1, **changes):
    body = {"message_id": f"label-{parcel}-v{version}", "parcel_id": parcel, "operation": "calculate-label"}
    return body | {"operation_version": 1} | changes


@pytest.fixture(scope="module")
def site(postgres, rabbitmq, tmp_path_factory):
    with Site() as site:
        site.open(postgres, rabbitmq, tmp_path_factory.mktemp("labels"))
        yield site


def test_one_message_id_is_one_calculation_on_any_channel_and_a_new_id_is_another(site):
    site.parcel("K42")
    assert site.run("examples.labels.shop", "K42", "K42") == "label-K42-v1: 500 cents\n" * 2
    site.send(CALCULATE_LABEL, CALCULATE_LABEL)
    site.send(command("K42", 2))  # the same key, so it runs after every repeat
    site.wait_for("K42", 2)
    assert site.labels("K42") == ["label-K42-v1", "label-K42-v2"]


def test_the_workers_share_the_work_and_none_gets_a_copy(site):
    sent, numbers = [], itertools.count()

    def both_have_worked():
        parcels = [f"S{next(numbers)}" for _ in range(30)]
        for parcel in parcels:
            site.parcel(parcel)
        site.send(*map(command, parcels))
        sent.extend(f"label-{parcel}-v1" for parcel in parcels)
        until(lambda: len(site.labels("S%")) >= len(sent), 90)
        workers = site.query("SELECT worker FROM labels WHERE command_id LIKE 'label-S%'")
        return set(workers) == {worker.pid for worker in site.workers}

    until(both_have_worked, 90)
    assert sorted(site.labels("S%")) == sorted(sent)


def test_the_sender_matches_each_reply_and_refusal_to_its_command(site):
    site.parcel("A1")
    assert site.run("examples.labels.shop", "P18", "A1", "A2").splitlines() == [
        "label-P18-v1: refused: heavier than 30 kg",
        "label-A1-v1: 500 cents",
        "label-A2-v1: refused: unknown parcel",
    ]
    assert site.labels("P18") == site.labels("A2") == []


def test_addresses_and_credentials_stay_out_of_routing_keys_ids_and_logs(site):
    site.parcel("D1")
    # Both a database error and a refused message quote the address, unless the library takes care.
    site.query("ALTER TABLE labels ADD CONSTRAINT jammed CHECK (command_id <> 'label-D1-v2')")
    with Peer(site.settings["BROKER_URL"], site.namespace) as peer:
        tap = peer.queue("tap", site.namespace, "#")
        site.send(command("D1"), command("D1", 2), command("D2", address="5 Quince Lane"))
        # The answers to other tests' commands may still be on their way.
        messages = iter(lambda: peer.receive(tap), None)
        own = (message.info() for message in messages if b"label-D" in message.body)
        seen = list(itertools.islice(own, 4))
    assert {message["routing_key"] for message in seen} == {"calculate-label", "label.calculated"}

    def logs():
        return "".join(path.read_text() for path in site.folder.iterdir())

    until(lambda: "label-D1-v2" in logs() and "label-D2-v1" in logs(), 60, logs)
    assert "Quince" in site.query("SELECT text FROM labels WHERE command_id = 'label-D1-v1'")[0]
    passwords = [urlsplit(site.settings[name]).password for name in ("DATABASE_URL", "BROKER_URL")]
    for secret in filter(None, ["Quince", *passwords]):
        assert secret not in logs() + str(seen)
    site.query("ALTER TABLE labels DROP CONSTRAINT jammed")


def test_an_unknown_version_is_set_aside_by_name_until_a_worker_has_learnt_it(site):
    site.parcel("V1")
    site.parcel("V2")
    site.send(command("V1", operation_version=2, speed="express"), command("V1", 2), command("V2"))
    site.wait_for("V2", 1)
    [letter] = until(lambda: [letter for letter in site.dead() if letter["id"] == "label-V1-v1"], 90)
    assert "unknown version 2 of calculate-label in operation_version" in letter["error"]
    assert site.labels("V1") == []

    upgraded = site.start("dostavka", "run", "examples.labels.worker_v2:service")
    site.wait_for("V1", 2)
    upgraded.terminate()
    assert upgraded.wait(60) == 0
    assert site.labels("V1") == ["label-V1-v1", "label-V1-v2"]
    assert site.query("SELECT text FROM labels WHERE command_id = 'label-V1-v1'")[0].endswith("10.00")


def test_pickups_keep_to_the_carriers_quota_and_book_each_parcel_once(site):
    site.settings["CARRIER_URL"] = "http://127.0.0.1:0"
    carrier = site.start("examples.labels.carrier")
    url = site.settings["CARRIER_URL"] = until(lambda: re.search(r"http://\S+", carrier.log.read_text()), 60)[
        0
    ]
    # The other tests' labels wait for a pickup too, and would only make this one slow.
    with pika.BlockingConnection(pika.URLParameters(site.settings["BROKER_URL"])) as connection:
        connection.channel().queue_purge(f"{site.namespace}.pickups")
    # The first write of this parcel's pickup fails, after the carrier has been called.
    site.query("CREATE SEQUENCE tries")
    site.query(
        "ALTER TABLE pickups ADD CHECK (CASE WHEN parcel_id = 'C0' THEN nextval('tries') > 1 ELSE true END)"
    )
    pickups = site.start("dostavka", "run", "examples.labels.pickups:service")
    until(lambda: "is running" in pickups.log.read_text(), 60)

    def use_up_the_quota():
        request = Request(f"{url}/pickups", b'{"parcel_id": "other"}', {"Idempotency-Key": "other"})
        with contextlib.suppress(HTTPError), urlopen(request):
            pass

    parcels = [f"C{number}" for number in range(12)]
    for parcel in parcels:
        site.parcel(parcel)
    site.send(*map(command, parcels))
    deferred = "SELECT count(*) FROM dostavka_journal WHERE event = 'deferred'"
    with ThreadPoolExecutor(5) as others:
        until(lambda: [*others.map(lambda _: use_up_the_quota(), range(5))] and site.query(deferred)[0], 60)

    booked = "SELECT parcel_id FROM pickups WHERE parcel_id LIKE 'C%'"
    until(lambda: sorted(site.query(booked)) == sorted(parcels), 60, pickups.log.read_text)
    assert sorted(re.findall(r"booked (C\d+)", carrier.log.read_text())) == sorted(parcels)
    spent = "SELECT attempt FROM dostavka_journal WHERE subscription LIKE '%pickups' AND event <> 'deferred'"
    assert site.query(spent) == [1]
