"""What the harness tells a child process, and the events that every stack carries."""

import json
import os
import random
import string
import sys
import uuid
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice

VARIABLE = "BENCHMARK_JOB"
TYPE = "order.changed"
BARE_BYTES = 260  # Of a CloudEvent with an empty note.


@dataclass(frozen=True)
class Job:
    module: str
    producer_url: str
    consumer_url: str
    broker_url: str | None
    namespace: str
    keys: int
    options: dict = field(default_factory=dict)
    start: int = 0
    stop: int = 0

    @classmethod
    def current(cls) -> "Job":
        return cls(**json.loads(os.environ[VARIABLE]))

    def environment(self) -> dict[str, str]:
        return os.environ | {VARIABLE: json.dumps(asdict(self))}

    @property
    def queue(self) -> str:
        return f"{self.namespace}.consumer"

    def event(self, index: int) -> tuple[str, int]:
        """Return a key and the event's number within it, from 1. Keys take turns."""
        return f"k{index % self.keys:05}", index // self.keys + 1

    def chunks(self, size: int = 5000):
        events = map(self.event, range(self.start, self.stop))
        while chunk := list(islice(events, size)):
            yield chunk

    @cached_property
    def note(self) -> str:
        """Text that pads an event to the job's size. It is random, so that the database cannot compress it."""
        length = self.options.get("bytes", 300) - BARE_BYTES
        return "".join(random.Random(0).choices(string.ascii_letters, k=length))

    def cloud_event(self, key: str, number: int) -> dict:
        """What a hand-written outbox stores: the same fields as Dostavka sends."""
        return {
            "specversion": "1.0",
            "id": str(uuid.uuid4()),
            "source": "producer",
            "type": TYPE,
            "time": datetime.now(UTC).isoformat(),
            "datacontenttype": "application/json",
            "partitionkey": key,
            "data": {"key": key, "number": number, "note": self.note},
        }


def plain(url: str) -> str:
    """Turn a SQLAlchemy URL into one that a driver accepts."""
    return url.replace("+psycopg", "")


def wait_for_start() -> None:
    """Tell the harness that this process is loaded, and wait for its signal."""
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit("the harness has gone")
