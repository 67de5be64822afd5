"""A fill of a million messages by the real command: its memory, and a kill on the way."""

import os
import re
import subprocess
import sys
import time

import pytest

from dostavka import operations
from dostavka.contracts import encode
from tests.waiting import until
from tests.world import Step

MESSAGES = 1_000_000
KEYS = 1000

APPS = """
import atexit

from dostavka import Service
from tests.world import Step

shop = Service("shop", database={shop!r}, broker={broker!r}, namespace={namespace!r})
search = Service("search", database={search!r}, broker={broker!r}, namespace={namespace!r})
search.on(Step)(lambda event, ctx: None)

atexit.register(lambda: print(open("/proc/self/status").read()))
"""


def write_history(world, shop, first, last):
    body = encode(Step(key="KEY", n=0, note="x" * 100), source="shop", id="ID").body.decode()
    world.query(
        shop,
        "INSERT INTO dostavka_sent (service, seq, at, created_at, id, type, message_key, body)"
        " SELECT :name, n, :now + n / 1000 * 1e-3, :now, lpad(CAST(n AS text), 36, '0'), 'test.step', n % :keys,"
        " convert_to(replace(replace(:body, 'ID', lpad(CAST(n AS text), 36, '0')), 'KEY', CAST(n % :keys AS text)), 'UTF8')"
        " FROM generate_series(CAST(:first AS bigint), :last) n",
        name=shop.full_name,
        now=time.time(),
        keys=KEYS,
        body=body,
        first=first,
        last=last,
    )


def finish(process):
    """Wait for a process, and return the most memory that it has used, in megabytes."""
    output, _ = process.communicate()
    assert process.returncode == 0
    return int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) / 1024


@pytest.mark.chaos
@pytest.mark.timeout(900)
def test_a_million_messages_take_little_memory_and_survive_a_kill(served, tmp_path):
    shop, search = served.service("shop"), served.subscriber("search")
    shop.setup()
    search.setup()
    urls = {name: served.url(name) for name in ("shop", "search")}
    (tmp_path / "apps.py").write_text(APPS.format(**urls, broker=served.broker, namespace=served.namespace))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def start_fill():
        command = [sys.executable, "-m", "dostavka", "fill", "apps:search", "search", "--from", "apps:shop"]
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        served.cleanup.callback(process.kill)
        return process

    def copied():
        rows = served.query(search, "SELECT CAST(progress AS json) -> 'messages' FROM dostavka_fills")
        return (rows and rows[0][0]) or 0

    write_history(served, shop, 1, 10_000)
    small = finish(start_fill())
    write_history(served, shop, 10_001, MESSAGES)

    began = time.monotonic()
    killed = start_fill()
    until(lambda: copied() >= MESSAGES // 10, 300)
    killed.kill()
    killed.communicate()
    large = finish(start_fill())
    filling = time.monotonic() - began

    in_order = (
        "SELECT count(*), count(*) FILTER (WHERE CAST(id AS bigint) <> place)"
        " FROM (SELECT id, row_number() OVER (ORDER BY seq) AS place FROM dostavka_inbox) m"
    )
    assert served.query(search, in_order) == [(MESSAGES, 0)]
    print(f"fill: {filling:.0f} s and {large:.0f} MB; with 10,000 messages, {small:.0f} MB", flush=True)
    assert large < small + 30

    served.query(search, "TRUNCATE dostavka_inbox")  # as if they had been handled
    renamed = served.service("search")
    served.on(renamed, Step, subscription="finder")(lambda event, ctx, work: None)
    began = time.monotonic()
    assert operations.rename(renamed, "search", "finder").rows >= MESSAGES
    print(f"rename: {time.monotonic() - began:.0f} s")
