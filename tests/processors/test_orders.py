"""The orders example: its sample from a file and over RabbitMQ, and the pipe and state commands."""

import contextlib
import importlib
import json
import os
import pty
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pika
import pytest
from click.testing import CliRunner

from dostavka.cli import main
from tests.processors.support import idle_until, pass_time, settle
from tests.samples import ORDER_EVENTS
from tests.waiting import until

APP = "examples.orders.app"
ROOT = Path(__file__).parents[2]
PICKUP = {"order_id": "ord-7315", "store_id": "store-26", "packed_at": "2026-03-14T16:11:00Z"}
WAITING = {"order_id": "ord-7315", "status": "waiting", "since": "2026-03-14T16:05:00Z"}
ANSWERED = {"order_id": "ord-7315", "status": "answered", "at": "2026-03-14T16:08:00Z"}
COUNT = {
    "store_id": "store-26",
    "window_start": "2026-03-14T16:00:00Z",
    "window_end": "2026-03-14T16:15:00Z",
    "count": 1,
}
STATED = {"pickup_feed": [PICKUP], "awaiting_reply": [WAITING, ANSWERED], "packed_per_store": [COUNT]}


@pytest.fixture
def sample():
    return [f"{event.decode()}\n" for event in ORDER_EVENTS]


def run(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


def pipe(name, text, *options):
    result = run("pipe", f"{APP}:{name}", "-", *options, input=text.encode())
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr, result.exit_code


@pytest.mark.parametrize("name", STATED)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: text * 2,
        lambda text: "\ufeff" + text.replace("\n", "\r\n \r\n").strip(),
        lambda text: text.replace("T16:", " 18:").replace('Z"', '+02:00"'),
    ],
    ids=["clean", "twice", "windows", "another zone"],
)
def test_the_sample_gives_the_stated_results(sample, name, saved):
    assert pipe(name, saved("".join(sample))) == (STATED[name], "", 0)


def test_an_unanswered_offer_is_reminded_and_a_stray_answer_reported(sample):
    about = {"order_id": "ord-7315", "item": "rye bread"}
    reminder = about | {"status": "reminder", "at": "2026-03-14T16:15:00Z"}
    assert pipe("awaiting_reply", "".join(sample[:3] + sample[4:]))[0] == [WAITING, reminder]
    assert pipe("awaiting_reply", sample[2], "--until", "2026-03-15T00:00:00Z")[0] == [WAITING, reminder]
    found, errors, status = pipe("awaiting_reply", sample[2])
    assert (found, status) == ([WAITING], 0) and "--until" in errors
    assert pipe("awaiting_reply", sample[3])[0] == [about | {"status": "no_open_offer", "at": ANSWERED["at"]}]


def test_bad_lines_are_reported_by_number_and_the_others_processed(sample):
    packed = sample[4]
    bad = {
        "not valid JSON": "{oops\n",
        "time zone": packed.replace(':00Z"', ':00"'),
        "store_id": packed.replace('"store-26"', "null"),
        "bytes long": '"' + "x" * 3_000_000 + '"\n',
        "nested too deeply": "[" * 5000 + "\n",
        "JSON object": "[]\n",
    }
    found, errors, status = pipe("pickup_feed", "".join(bad.values()) + packed)
    assert (found, status) == ([PICKUP], 1)
    for number, (cause, line) in enumerate(zip(bad, errors.splitlines(), strict=False), 1):
        assert line.startswith(f"line {number}: ") and cause in line
    assert "6 failed" in errors


def test_a_late_event_is_shown(sample):
    later = sample[4].replace("shop-5", "later").replace("16:11", "17:00")
    found, errors, status = pipe("packed_per_store", later + sample[4])
    assert (len(found), status) == (1, 0) and errors.startswith("line 2: late: ") and "shop-5" in errors


def test_a_terminal_sees_progress_and_results_come_before_the_input_ends(sample):
    master, terminal = pty.openpty()
    command = [sys.executable, "-m", "dostavka", "pipe", f"{APP}:awaiting_reply", "-"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal, "text": True}
    os.set_blocking(master, False)
    with subprocess.Popen(command, cwd=ROOT, **options) as process:

        def shown():
            print(file=process.stdin, flush=True)
            with contextlib.suppress(BlockingIOError):
                return b" lines" in os.read(master, 1000)

        print(sample[2], file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline()) == WAITING
        until(shown)
    os.close(master)
    os.close(terminal)
    assert process.returncode == 0


def test_the_contracts_show_no_internal_message():
    document = run("contracts", "asyncapi", f"{APP}:service").stdout
    assert "order_packed" in document and "dostavka.processor" not in document


@pytest.fixture
def orders(new_world, monkeypatch):
    world = new_world(broker=True)
    monkeypatch.setenv("DATABASE_URL", world.url("orders"))
    monkeypatch.setenv("BROKER_URL", world.broker)
    monkeypatch.setenv("DEMO_NAMESPACE", world.namespace)
    monkeypatch.delitem(sys.modules, APP, raising=False)
    app = importlib.import_module(APP)
    world.cleanup.callback(sys.modules.pop, APP)
    world.cleanup.callback(app.service.database.engine.dispose)
    app.metadata.create_all(world.engine(app.service))
    world.start(app.service)
    return world, app


def send(world, lines):
    with pika.BlockingConnection(pika.URLParameters(world.broker)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for line in lines:
            channel.basic_publish(world.namespace, json.loads(line)["event_type"], line)


def test_the_sample_gives_the_stated_results_over_rabbitmq(orders, sample):
    world, app = orders
    service = app.service

    def table(name):
        return world.query(service, f"SELECT * FROM {name}")

    def at(minute):
        return datetime(2026, 3, 14, 16, minute, tzinfo=UTC)

    def published():
        both = "SELECT type FROM dostavka_outbox UNION ALL SELECT type FROM dostavka_sent"
        return [name for (name,) in world.query(service, both) if name.startswith("substitution")]

    send(world, sample[:3])
    until(lambda: table("waiting_orders") == [("ord-7315", "waiting", at(5))])
    assert app.awaiting_reply.state(app.Offers, "ord-7315").open == {"rye bread": at(5)}
    [shown] = json.loads(
        run("state", "show", f"{APP}:service", "awaiting_reply", "ord-7315", "--json").stdout
    )
    assert shown["timers"] == {"rye bread": "2026-03-14T16:15:00Z"}
    assert "2026-03-14T16:15:00" in run("state", "list", f"{APP}:service", "awaiting_reply").stdout
    assert "choose from: pickup_feed" in run("state", "list", f"{APP}:service", "nothing").stderr
    pass_time(world, service, 120)

    send(world, sample[3:] + sample)
    settle(world, service, 4)
    assert table("waiting_orders") == [] and table("packed_counts") == []
    assert [row[1:] for row in table("pickups")] == [("ord-7315", "store-26", at(11))]
    idle_until(service, 3600, lambda: table("packed_counts") == [("store-26", at(0), at(15), 1)])
    assert published() == []

    send(world, [line.replace("shop-", "again-") for line in (sample[3], sample[2], sample[4])])
    settle(world, service, 8)
    idle_until(
        service,
        3600,
        lambda: sorted(published()) == ["substitution.reminder", "substitution.unexpected_answer"],
    )
    late = ("state", "late", f"{APP}:service", "packed_per_store")
    assert "again-5" in run(*late, "--clear").stdout
    assert json.loads(run(*late, "--json").stdout) == []
