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
    events: int  # A backlog that takes this stack about five seconds on two cores.
    options: dict = field(default_factory=dict)
    ordered: bool = True  # If not, disorder is reported and is no failure.
    broker: bool = True  # If not, both services share one database.
    sqlite: bool = False

    @property
    def is_dostavka(self) -> bool:
        return self.title.startswith("Dostavka")

    def python(self) -> Path | str:
        return faststream_python() if self.module == "faststream" else sys.executable


STACKS = {
    "faststream": Stack(
        "faststream-outbox, in order",
        "faststream",
        3000,
        {"workers": 1, "fetch": 200, "flush": 100, "prefetch": 1, "connections": 1},
    ),
    "faststream-fast": Stack(
        "faststream-outbox, fastest, unordered",
        "faststream",
        6000,
        {"workers": 32, "fetch": 500, "flush": 100, "prefetch": 200, "connections": 8},
        ordered=False,
    ),
    "textbook": Stack("Textbook: psycopg and pika", "textbook", 6000),
    "dostavka": Stack("Dostavka, per-message handler", "library", 25_000),
    "dostavka-batch": Stack("Dostavka, batch handler", "library", 60_000, {"batch": True}),
    "dostavka-database": Stack("Dostavka, PostgreSQL as transport", "library", 25_000, broker=False),
    "dostavka-sqlite": Stack("Dostavka, SQLite as transport", "library", 20_000, broker=False, sqlite=True),
    "dostavka-processor": Stack("Dostavka, stateful processor", "processor", 40_000),
    "dostavka-unobserved": Stack("Dostavka, telemetry compiled out", "unobserved", 25_000),
    "dostavka-telemetry": Stack("Dostavka, metrics and every span", "observed", 15_000),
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
