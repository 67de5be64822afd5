"""The list of stacks. A new one needs a line here and a module in `benchmarks.stacks`."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .processes import CACHE, ROOT, RunFailed

FASTSTREAM_PINS = ROOT / "benchmarks" / "faststream-constraints.txt"


@dataclass(frozen=True)
class Stack:
    title: str
    module: str
    events: int  # A backlog that takes this stack four or five seconds on two cores.
    options: dict = field(default_factory=dict)
    ordered: bool = True  # If not, disorder is reported and is no failure.
    broker: bool = True  # If not, both services share one database.
    sqlite: bool = False
    publishes: bool = False  # If so, the handler's own events are checked too.
    remote_events: int | None = None  # In place of `events`, for a stack that a remote database slows much.

    @property
    def is_dostavka(self) -> bool:
        return self.title.startswith("Dostavka")

    def python(self) -> Path | str:
        return faststream_python() if self.module == "faststream" else sys.executable


STACKS = {
    "faststream": Stack(
        "faststream-outbox, in order",
        "faststream",
        2000,
        {"workers": 1, "fetch": 200, "flush": 100, "prefetch": 1, "connections": 1},
        remote_events=1000,
    ),
    "faststream-fast": Stack(
        "faststream-outbox, fastest, unordered",
        "faststream",
        4000,
        {"workers": 32, "fetch": 500, "flush": 100, "prefetch": 200, "connections": 8},
        ordered=False,
    ),
    "textbook": Stack("Textbook: psycopg and pika", "textbook", 4000, remote_events=1500),
    "dostavka": Stack("Dostavka, Core handler", "library", 14_000),
    "dostavka-orm": Stack("Dostavka, ORM handler", "library", 9000, {"handler": "orm"}),
    "dostavka-orm-update": Stack("Dostavka, ORM read and update", "library", 6000, {"handler": "orm-update"}),
    "dostavka-django": Stack("Dostavka, Django handler", "django_project", 9000),
    "dostavka-django-update": Stack(
        "Dostavka, Django read and update", "django_project", 5000, {"handler": "orm-update"}
    ),
    "dostavka-async": Stack("Dostavka, async Core handler", "asynchronous", 9000),
    "dostavka-async-orm": Stack("Dostavka, async ORM handler", "asynchronous", 7000, {"handler": "orm"}),
    "dostavka-publishing": Stack("Dostavka, handler that publishes", "publishing", 8000, publishes=True),
    "dostavka-no-database": Stack("Dostavka, handler with no statement", "no_database", 30_000),
    "dostavka-batch": Stack("Dostavka, batch handler", "library", 50_000, {"handler": "batch"}),
    "dostavka-database": Stack("Dostavka, PostgreSQL as transport", "library", 14_000, broker=False),
    "dostavka-sqlite": Stack("Dostavka, SQLite as transport", "library", 10_000, broker=False, sqlite=True),
    "dostavka-processor": Stack("Dostavka, stateful processor", "processor", 30_000),
    "dostavka-unobserved": Stack("Dostavka, telemetry compiled out", "unobserved", 14_000),
    "dostavka-telemetry": Stack("Dostavka, metrics and every span", "observed", 9000),
    "limit": Stack("Limit: raw frames, no inbox", "limit", 100_000),
}


def faststream_python() -> Path:
    """Build FastStream's own environment, unless it already has these pins."""
    folder = CACHE / "faststream"
    python, installed = folder / "bin" / "python", folder / "pins.txt"
    pins = FASTSTREAM_PINS.read_text()
    if not (python.exists() and installed.exists() and installed.read_text() == pins):
        print("Building an environment for FastStream", file=sys.stderr)
        packages = ["faststream-outbox[asyncpg]", "faststream[rabbit]", "uvloop"]
        for command in (
            [sys.executable, "-m", "venv", "--clear", folder],
            [python, "-m", "pip", "install", "--quiet", "--constraint", FASTSTREAM_PINS, *packages],
        ):
            step = subprocess.run(command, capture_output=True, text=True)
            if step.returncode:
                raise RunFailed(f"cannot build FastStream's environment\n{step.stderr[-1000:]}")
        installed.write_text(pins)
    return python
