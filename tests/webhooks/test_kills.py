"""Webhooks through real HTTP, to a server that is killed while they arrive."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.stacks import Blocking
from tests.waiting import until
from tests.webhooks.senders import SECRET, from_standard

KEYS = 10
WAITING_FOR_THE_LOCK = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


class Server:
    def __init__(self, world):
        self._env = os.environ | {"DATABASE_URL": world.url("hooks"), "NAMESPACE": world.namespace}
        # The test keeps the port, so that nothing else can take it between two servers.
        self._socket = world.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/"
        self.start()
        world.cleanup.callback(self.kill)

    def start(self):
        fd = self._socket.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "tests.webhooks.app:app", f"--fd={fd}", "--log-level=warning"],
            cwd=Path(__file__).parents[2],
            env=self._env | {"SECRET": SECRET},
            pass_fds=[fd],
        )

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.mark.parametrize("world", [Blocking("postgresql")], indirect=True, ids=["postgresql"])
@pytest.mark.parametrize(("count", "kills"), [(100, 1), pytest.param(1000, 5, marks=pytest.mark.chaos)])
def test_each_webhook_sent_twice_has_one_effect_in_order(world, count, kills):
    service = world.service("hooks")
    service.setup()
    server = Server(world)
    client = world.cleanup.enter_context(httpx.Client(timeout=60, trust_env=False))
    accepted, failed = [], []

    def is_accepted(id, data):
        body, headers = from_standard(id, "thing.counted", data)
        try:
            client.post(server.url, content=body, headers=headers).raise_for_status()
        except httpx.TransportError:
            failed.append(id)
            return False
        accepted.append(id)
        return True

    def deliver(key, n):
        """As a sender does: again until it hears 2xx, and then it never needs to."""
        until(lambda: is_accepted(f"{key}-{n}", {"key": key, "n": n}), 60)

    def send_twice(key):
        for n in range(count // KEYS):
            deliver(key, n)
            # The repeat comes after the next one, so a lost first copy would show in the order.
            if n > 0:
                deliver(key, n - 1)
        deliver(key, n)

    def kill_while_storing_waits():
        """A server that answered before its commit would go on accepting webhooks here, and lose them."""
        with world.engine(service).begin() as connection:
            connection.exec_driver_sql("LOCK TABLE dostavka_receipts")
            until(lambda: world.query(service, WAITING_FOR_THE_LOCK)[0][0] >= 4)
            time.sleep(0.5)  # nothing should happen, so there is no condition to wait for
            server.kill()

    keys = [f"k{number}" for number in range(KEYS)]
    with ThreadPoolExecutor(KEYS) as senders:
        sending = [senders.submit(send_twice, key) for key in keys]
        for kill in range(1, kills + 1):
            until(lambda kill=kill: len(accepted) >= 2 * count * kill // (kills + 1), 90)
            if kill % 2:
                kill_while_storing_waits()
            else:
                server.kill()
            server.start()
        for one in sending:
            one.result()

    assert len(accepted) == 2 * count
    until(lambda: world.query(service, "SELECT count(*) FROM dostavka_inbox") == [(0,)], 90)
    assert world.effects(service) == {key: list(range(count // KEYS)) for key in keys}
    assert failed, "no kill caught a request on its way"
