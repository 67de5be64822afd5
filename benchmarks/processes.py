"""Child processes, and what /proc says about them and about the servers."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.servers import PASSWORD

from .job import Job

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".bench"  # Not under .cache, which `make docs` empties.


class RunFailed(Exception):
    """A run gave no figure that can be trusted."""


def cpu_seconds(pids: list[int]) -> list[float]:
    """For each process, count its own time and that of its descendants, running or ended."""
    ticks, children = {}, defaultdict(list)
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            pid, fields = int(path.parent.name), path.read_bytes().rpartition(b")")[2].split()
            ticks[pid] = sum(map(int, fields[11:15]))
            children[int(fields[1])].append(pid)

    def family(pid):
        return ticks[pid] + sum(map(family, children[pid]))

    return [family(pid) / os.sysconf("SC_CLK_TCK") for pid in pids]


class Child:
    def __init__(self, python: Path | str, role: str, job: Job):
        self.role = role
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.child", role],
            cwd=ROOT,
            env=job.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        self.pid = self.process.pid
        self._asked_to_stop = False

    def wait_until_loaded(self) -> None:
        if not self.process.stdout.readline():
            raise self.failure("did not start")

    def go(self) -> None:
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def finish(self) -> None:
        if self.process.wait():
            raise self.failure("failed")

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"ended with status {self.process.returncode}")

    def megabytes(self, field: str = "VmRSS") -> float:
        found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        if not found:
            raise self.failure("ended")
        return round(int(found[1]) * 1024 / 1e6, 1)

    def failure(self, what: str) -> RunFailed:
        self.log.seek(0)
        output = self.log.read()[-3000:].decode(errors="replace").replace(PASSWORD, "***")
        return RunFailed(f"the {self.role} process {what}\n{output}".strip())

    def ask_to_stop(self) -> None:
        if not self._asked_to_stop:  # A second signal would cut a clean stop short.
            self._asked_to_stop = True
            self.process.terminate()

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self.process.communicate(timeout=20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.communicate()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_) -> None:
        if not self.process.stdout.closed:
            self.stop()
        self.log.close()


PY_SPY = Path(sys.executable).with_name("py-spy")


@contextlib.contextmanager
def profiled(child: Child, name: str):
    """Record the threads that are not waiting, as folded stacks that speedscope and flamegraph.pl read."""
    path = CACHE / "profiles" / f"{re.sub(r'[^a-z0-9]+', '-', name)}-{child.role}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    options = ["--format=raw", "--threads", "--nonblocking", f"--pid={child.pid}", f"--output={path}"]
    path.unlink(missing_ok=True)
    spy = subprocess.Popen([PY_SPY, "record", *options], stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        spy.send_signal(signal.SIGINT)
        spy.wait()
        print(
            f"  profile: {path.relative_to(ROOT) if path.exists() else 'py-spy wrote none'}", file=sys.stderr
        )


def stolen_seconds() -> float:
    """The processor time that a virtual machine's host has withheld so far, for each core."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / os.cpu_count()
