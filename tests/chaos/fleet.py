"""The application's processes, each with its own way to the servers, restarted as a supervisor would."""

import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

from tests.waiting import until

ROOT = Path(__file__).resolve().parents[2]
APP = "tests.chaos.app:service"
MOST_WORKERS = 8
COMMANDS = {
    "writer": ["tests.chaos.writer"],
    "relay": ["dostavka", "run", APP, "--only", "relay"],
    "worker": ["dostavka", "run", APP, "--only", "handlers"],
}


def spawn(arguments, settings, output):
    return subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | {"CHAOS_SETTINGS": json.dumps(settings)},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
    )


class Member:
    """A place for one process. A worker's is empty while the fleet is scaled down."""

    def __init__(self, role, number, settings, site, folder):
        self.role = role
        self.name = f"{role}{number}"
        self.log = folder / f"{self.name}.log"
        database, database_proxies = site.way_to_database(settings["service"])
        brokers, broker_proxies = site.way_to_broker(first=number)
        self.proxies = {"database": database_proxies, "broker": broker_proxies}
        self.settings = settings | {"name": self.name, "database": database, "broker": brokers or None}
        self.process = None
        self._lock = threading.RLock()

    def start(self):
        with self._lock, self.log.open("ab") as log:
            self._log_from = log.tell()
            self.process = spawn(COMMANDS[self.role], self.settings, log)

    @property
    def has_started(self):
        return b"is running" in self.log.read_bytes()[self._log_from :]

    def signal(self, number):
        with self._lock:
            self.process.send_signal(number)

    def restart(self, number):
        """End the process with a signal and start another."""
        with self._lock:
            self.stop(number)
            self.start()

    def stop(self, number):
        with self._lock:
            process, self.process = self.process, None
            if process is None:
                return
            process.send_signal(number)
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                raise RuntimeError(f"{self.name} was still running a minute after {number.name}") from None

    def supervise(self):
        """Restart it if it has exited. It may refuse to start during an outage; any other exit is returned."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self.process is None or (code := self.process.poll()) is None:
                return None
            problem = f"{self.name} exited by itself with status {code}" if self.has_started else None
            self.start()
            return problem
        finally:
            self._lock.release()


class Fleet:
    """All the processes, and what an operator does to them: setup, deploys and scaling."""

    def __init__(self, plan, site, folder):
        self._site = site
        self._folder = folder
        self._common = {
            name: getattr(plan, name) for name in ("stack", "seed", "keys", "batch", "sabotage")
        } | {
            "namespace": site.namespace,
            "quota": str(folder / "quota"),
            "writes_notes": "deploy" in plan.kinds,
            "handles_notes": True,
        }
        self._first_workers = plan.workers
        self.workers = self._places("worker", max(plan.workers, MOST_WORKERS), "consumer")
        self.relays = self._places("relay", plan.relays, "producer")
        self.writers = self._places("writer", plan.writers, "producer")
        self.members = [*self.workers, *self.relays, *self.writers]
        self.handles_notes = True
        """Which of the consumer's two releases is deployed."""

    def _places(self, role, count, service):
        settings = self._common | {"service": service}
        return [Member(role, number, settings, self._site, self._folder) for number in range(count)]

    @property
    def running(self):
        return [member for member in self.members if member.process]

    def start(self):
        self.set_up("consumer")
        self.set_up("producer")
        if broker := self._site.servers.get("broker"):
            broker.save_queues()
        for member in [*self.workers[: self._first_workers], *self.relays, *self.writers]:
            member.start()

    def set_up(self, service, handles_notes=True):
        """Run `dostavka setup` until it succeeds, as a deploy job would. Another fault may be in force."""
        settings = self._common | {
            "service": service,
            "database": self._site.urls[service],
            "broker": self._site.brokers or None,
            "handles_notes": handles_notes,
        }
        path = self._folder / "setup.log"

        def succeeds():
            with path.open("ab", buffering=0) as log:
                log.write(f"setup of {service}, handles_notes={handles_notes}\n".encode())
                with spawn(["dostavka", "setup", APP], settings, log) as setup:
                    try:
                        return setup.wait(120) == 0
                    finally:
                        setup.kill()

        until(succeeds, 180, lambda: f"dostavka setup failed: {path.read_text()[-2000:]}")

    def deploy(self, old_setup_at=None):
        """Replace the workers, one by one, with the other release.

        An old pod that restarts meanwhile runs its own `setup`. That comes at `old_setup_at`, from 0 (before
        the first worker is replaced) to 1 (after the last).
        """
        old, new = self.handles_notes, not self.handles_notes
        self.handles_notes = new
        steps = [partial(self._replace, worker) for worker in self.workers if worker.process]
        if old_setup_at is not None:
            steps.insert(round(old_setup_at * len(steps)), partial(self.set_up, "consumer", old))
        self.set_up("consumer", new)
        for step in steps:
            step()

    def scale(self, count):
        for worker in self.workers[count:]:
            worker.stop(signal.SIGTERM)
        added = [worker for worker in self.workers[:count] if worker.process is None]
        for worker in added:
            worker.settings["handles_notes"] = self.handles_notes
            worker.start()
        self._wait_for(added)

    def _replace(self, worker):
        worker.settings["handles_notes"] = self.handles_notes
        worker.restart(signal.SIGTERM)
        self._wait_for([worker])

    def _wait_for(self, workers):
        def have_started():
            # One may refuse to start during an outage, and a run that has halted supervises nothing.
            if problem := "; ".join(filter(None, [worker.supervise() for worker in workers])):
                raise RuntimeError(problem)
            return all(worker.has_started for worker in workers)

        until(have_started, 180, "a new worker did not start")

    def close(self):
        for member in self.members:
            member.stop(signal.SIGKILL)
