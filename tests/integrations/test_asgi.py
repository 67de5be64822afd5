"""Running in an application's own process."""

import asyncio
import socket
import subprocess
import sys
import threading

import httpx
import pytest

from dostavka import Runtime
from dostavka.errors import SchemaError
from tests.docs import Page
from tests.stacks import ASYNC, Blocking
from tests.waiting import until

READY = """
from fastapi.testclient import TestClient
from server import app

with TestClient(app) as client:
    print(client.get("/ready").text)
"""
FORK = """
import os, sys
from sqlalchemy import create_engine, text
from dostavka import Service

engine = create_engine(sys.argv[1])
service = Service("shop", database=engine)
service.setup()

def backend():
    with engine.connect() as connection:
        return connection.scalar(text("SELECT pg_backend_pid()"))

parent = backend()
if os.fork() == 0:
    with service.start():
        fresh = backend() != parent
    sys.exit(not fresh)
assert os.wait()[1] == 0 and backend() == parent
"""


def test_the_manuals_service_runs_under_two_workers_with_no_second_driver(world_on, tmp_path):
    world = world_on(stack := ASYNC[0])
    shop = world.service("shop", namespace="dostavka")
    url = stack.url(world.url("shop")).render_as_string(hide_password=False)
    page = Page("asyncio.md", tmp_path, DATABASE_URL=url, PYTHONPATH=tmp_path)
    page.write("psycopg.py", "raise ImportError('not installed')")
    world.query(shop, "CREATE TABLE orders (id int PRIMARY KEY, status text)")
    page.run("dostavka", "setup", "shop:service")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    with page.start("uvicorn", "shop:app", "--workers=2", "--host=127.0.0.1", f"--port={port}") as server:
        until(lambda: world.query(shop, "SELECT count(*) FROM dostavka_processes") == [(2,)], 90)
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            trust_env=False,
            timeout=60,
            transport=httpx.HTTPTransport(retries=8),
        ) as client:
            for number in range(10):
                client.post(f"/orders/{number}").raise_for_status()
        until(lambda: world.query(shop, "SELECT status FROM orders") == [("confirmed",)] * 10)

    assert server.returncode == 0
    assert world.query(shop, "SELECT count(*) FROM dostavka_processes") == [(0,)]
    assert page.run("python", "-c", READY).stdout == "true\n"


def test_a_forked_child_leaves_its_parents_connections_alone(new_database):
    subprocess.run([sys.executable, "-c", FORK, new_database("postgresql")], check=True, timeout=120)


def test_start_and_stop_leave_the_loop_free_and_a_cancelled_start_leaves_nothing_running(
    world_on, monkeypatch
):
    shop = world_on(Blocking("sqlite")).subscriber("shop")
    runtimes, entered = [], threading.Event()

    async def serve():
        async with shop.lifespan():
            await asyncio.sleep(600)

    async def main():
        loop = asyncio.get_running_loop()

        def needing_the_loop(method):
            def call(runtime):
                entered.set()
                runtimes.append(runtime)
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0.1), loop).result(20)
                return method(runtime)

            return call

        with pytest.raises(SchemaError, match="dostavka setup"):
            await serve()
        shop.setup()
        monkeypatch.setattr(Runtime, "start", needing_the_loop(Runtime.start))
        monkeypatch.setattr(Runtime, "stop", needing_the_loop(Runtime.stop))
        serving = asyncio.create_task(serve())
        await asyncio.to_thread(entered.wait, 30)
        serving.cancel()
        with pytest.raises(asyncio.CancelledError):
            await serving

    asyncio.run(main())

    started, stopped = runtimes
    assert started is stopped and started.engine and not started.health().live
