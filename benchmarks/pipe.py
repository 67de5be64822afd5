"""`dostavka pipe` on the example processors, against version 0.1.0, which comes from the repository's history."""

import compileall
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.upgrade.release import released_source

from .processes import ROOT, RunFailed, stolen_seconds

PROCESSORS = ("pickup_feed", "awaiting_reply", "packed_per_store")


def write_events(path: Path, count: int) -> None:
    """Orders that are placed, offered a substitute, answered and packed, a few hundred at a time."""
    chance, start = random.Random(0), datetime(2026, 3, 2, tzinfo=UTC)
    events = []
    for order in range(count // 4):
        at = start + timedelta(seconds=order)
        answer = chance.choice(["substitution_accepted", "substitution_rejected"])
        for kind, data in [
            ("order_placed", {"items": 3}),
            ("substitution_offered", {"item": "rye bread", "substitute": "spelt bread"}),
            (answer, {"item": "rye bread"}),
            ("order_packed", {}),
        ]:
            at += timedelta(seconds=chance.expovariate(1 / 200))
            names = {"order_id": f"order-{order}", "store_id": f"store-{order % 50}"}
            events.append({"event_type": kind, **names, "occurred_at": at.isoformat(), "data": data})
    events.sort(key=lambda event: event["occurred_at"])
    path.write_text("".join(json.dumps({"event_id": f"e{n}"} | one) + "\n" for n, one in enumerate(events)))


def measure(processor: str, count: int):
    """Yield a label and a result for the release and for this checkout. Start-up is on the clock."""
    # Both start from bytecode, as an installed package does, even where Python is told not to write any.
    compileall.compile_dir(ROOT / "src", quiet=1)
    with tempfile.TemporaryDirectory() as name:
        folder, outputs = Path(name), []
        write_events(events := folder / "events.jsonl", count)
        for label, source in (f"{processor}, 0.1.0", released_source()), (processor, ROOT / "src"):
            stolen, began = stolen_seconds(), time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-m", "dostavka", "pipe", f"examples.orders.app:{processor}", events],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": str(source)},
                capture_output=True,
            )
            seconds = time.perf_counter() - began
            if done.returncode:
                raise RunFailed(f"pipe failed\n{done.stderr[-1000:].decode()}")
            outputs.append(done.stdout)
            yield (
                label,
                {"value": count / seconds, "stolen": (stolen_seconds() - stolen) / seconds, "cpu": {}},
            )
        if outputs[0] != outputs[1]:
            raise RunFailed("the two versions gave different results")
