"""The list of stacks. A new one needs a line here and a module in `benchmarks.stacks`."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from . import environments

RIVALS = ("faststream", "dbos", "procrastinate", "celery")


@dataclass(frozen=True)
class Stack:
    title: str
    module: str
    events: int  # A backlog that takes this stack four or five seconds on two cores.
    options: dict = field(default_factory=dict)
    ordered: bool = True  # If not, disorder is reported and is no failure.
    broker: bool = True  # If not, both services share one database.
    relay: bool = True  # If not, it is a job queue, and the clock starts at its first effect.
    database: str = "postgresql"
    publishes: bool = False  # If so, the handler's own events are checked too.
    remote_events: int | None = None  # In place of `events`, for a stack that a remote database slows much.

    @property
    def is_dostavka(self) -> bool:
        return self.title.startswith("Dostavka")

    def python(self) -> Path | str:
        return environments.python_of(self.module) if self.module in RIVALS else sys.executable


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
    "dbos": Stack("DBOS, a partition for each key", "dbos", 1000, {"workers": 32}, broker=False, relay=False),
    "procrastinate": Stack(
        "Procrastinate, a lock for each key", "procrastinate", 2000, {"workers": 4}, broker=False, relay=False
    ),
    "celery": Stack("Celery behind an outbox, in order", "celery", 3000, remote_events=1500),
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
    "dostavka-failing": Stack("Dostavka, one in ten fails once", "library", 9000, {"handler": "failing"}),
    "dostavka-mariadb": Stack("Dostavka, Core handler on MariaDB", "library", 6000, database="mysql"),
    "dostavka-no-database": Stack("Dostavka, handler with no statement", "no_database", 30_000),
    "dostavka-batch": Stack("Dostavka, batch handler", "library", 50_000, {"handler": "batch"}),
    "dostavka-database": Stack("Dostavka, PostgreSQL as transport", "library", 14_000, broker=False),
    "dostavka-sqlite": Stack(
        "Dostavka, SQLite as transport", "library", 10_000, broker=False, database="sqlite"
    ),
    "dostavka-processor": Stack("Dostavka, stateful processor", "processor", 30_000),
    "dostavka-middleware": Stack("Dostavka, three empty middlewares", "library", 14_000, {"middlewares": 3}),
    "dostavka-limit": Stack(
        "Dostavka, a limit that does not bind", "library", 14_000, {"handler": "limited"}
    ),
    "dostavka-step": Stack("Dostavka, one step", "library", 6000, {"handler": "stepping"}),
    "dostavka-telemetry": Stack("Dostavka, metrics and every span", "observed", 9000),
    "limit": Stack("Limit: raw frames, no inbox", "limit", 100_000),
}


def writing_stack(framework: str, event: str) -> Stack:
    module = "writing_django" if framework == "django" else "writing_sqlalchemy"
    return Stack(f"{framework}, {event}", module, 0, {"event": event, "async": framework == "async"})


FRAMEWORKS = ("blocking", "async", "django")
WRITING = {
    f"{framework}-{event}": writing_stack(framework, event)
    for framework in FRAMEWORKS
    for event in ("insert", "publish", "hook")
}
STACKS |= WRITING
