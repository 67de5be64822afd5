"""The hardware and software behind a figure."""

import os
import platform
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import pika
from sqlalchemy import text

from tests.servers.databases import admin

from .catalog import RIVALS
from .environments import pinned
from .trial import Bench


def fsync_microseconds(folder: Path) -> float:
    """The median time to overwrite and flush one page, as PostgreSQL does to its log."""
    page, times = os.urandom(8192), []
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(200):
            began = time.perf_counter()
            os.pwrite(file.fileno(), page, 0)
            os.fdatasync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def describe(bench: Bench) -> dict:
    with admin(bench.postgres.url) as connection:
        postgres = connection.scalar(text("SHOW server_version")).split()[0]
    with pika.BlockingConnection(pika.URLParameters(bench.rabbitmq.url)) as connection:
        rabbitmq = connection._impl.server_properties["version"]
    versions = {
        "Python": platform.python_version(),
        "PostgreSQL": postgres,
        "RabbitMQ": rabbitmq,
        **{name: version(name) for name in ("dostavka", "SQLAlchemy", "psycopg", "pika", "pydantic")},
        **{name: pinned(name)[name] for name in RIVALS},
        "faststream-outbox": pinned("faststream")["faststream-outbox"],
    }
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores ({processor()}), {memory:.0f} GiB",
        "versions": ", ".join(f"{name} {number}" for name, number in versions.items()),
        "fsync_us": round(fsync_microseconds(bench.postgres.folder)),
    }
