"""The FastAPI and Django example, as real processes on PostgreSQL, MariaDB and RabbitMQ."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
from sqlalchemy import make_url

from tests.servers.process import free_port
from tests.waiting import until

ROOT = Path(__file__).resolve().parents[2]
MANAGE = "examples.stacks.manage"


def test_an_event_and_a_command_go_each_way(new_database, rabbitmq, namespace):
    shop_url = make_url(new_database("postgresql")).set(drivername="postgresql+asyncpg")
    env = os.environ | {
        "SHOP_DATABASE_URL": shop_url.render_as_string(hide_password=False),
        "BILLING_DATABASE_URL": new_database("mysql"),
        "BROKER_URL": rabbitmq,
        "DEMO_NAMESPACE": namespace,
    }
    shop, billing = (f"127.0.0.1:{free_port()}" for _ in range(2))

    with contextlib.ExitStack() as cleanup:

        def start(*command):
            process = cleanup.enter_context(
                subprocess.Popen([sys.executable, "-m", *command], cwd=ROOT, env=env)
            )
            cleanup.callback(process.terminate)
            return process

        def ask(method, address, path):
            with contextlib.suppress(httpx.ConnectError):
                return httpx.request(method, f"http://{address}{path}", timeout=60, trust_env=False).json()

        def expect(order, **state):
            wanted = {"shipped": False, "problem": None} | state
            until(
                lambda: ask("GET", shop, f"/orders/{order}") == wanted, 90, f"order {order} is not {wanted}"
            )

        preparing = [
            start("examples.stacks.shop"),
            start("dostavka", "setup", "examples.stacks.shop:service"),
            start(MANAGE, "migrate"),
        ]
        assert [process.wait() for process in preparing] == [0, 0, 0]
        start("uvicorn", "examples.stacks.shop:app", "--host", "127.0.0.1", "--port", shop.partition(":")[2])
        start(MANAGE, "runserver", billing, "--noreload")
        worker = start(MANAGE, "dostavka", "run")

        paid, cancelled = (until(lambda: ask("POST", shop, "/orders?cents=500"), 90) for _ in range(2))
        ask("POST", shop, f"/orders/{cancelled}/cancel")
        expect(paid, invoice="open")
        expect(cancelled, invoice="void")

        assert until(lambda: ask("POST", billing, f"/invoices/{paid}/pay"), 90) == {"status": "paid"}
        expect(paid, invoice="paid", shipped=True)
        ask("POST", shop, f"/orders/{paid}/cancel")
        expect(paid, invoice="paid", shipped=True, problem="the invoice is paid already")

        worker.terminate()
        assert worker.wait(60) == 0
