"""The application's processes, each with its own way to the servers, restarted as a supervisor would."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from tests.servers import Proxy

ROOT = Path(__file__).resolve().parents[2]
APP = "tests.chaos.app:service"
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
    def __init__(self, role, name, settings, folder):
        self.role = role
        self.name = name
        self.log = folder / f"{name}.log"
        self.proxies = {
            server: Proxy.to(url)
            for server in ("database", "broker")
            if (url := settings[server]) and not url.startswith("sqlite")
        }
        through = {server: proxy.through(settings[server]) for server, proxy in self.proxies.items()}
        self._settings = settings | through | {"name": name}
        self._lock = threading.RLock()
        self.start()

    def start(self):
        with self._lock, self.log.open("ab") as log:
            self._log_from = log.tell()
            self.process = spawn(COMMANDS[self.role], self._settings, log)

    @property
    def has_started(self):
        return b"is running" in self.log.read_bytes()[self._log_from :]

    def signal(self, number):
        with self._lock:
            self.process.send_signal(number)

    def restart(self, number):
        """End the process with a signal and start another. False if it would not end."""
        with self._lock:
            ended = self.end(number)
            self.start()
            return ended

    def end(self, number):
        self.process.send_signal(number)
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.end(signal.SIGKILL)
            return False
        return True

    def supervise(self):
        """Restart it if it has exited. It may refuse to start during an outage; any other exit is returned."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if (code := self.process.poll()) is None:
                return None
            problem = f"{self.name} exited by itself with status {code}" if self.has_started else None
            self.start()
            return problem
        finally:
            self._lock.release()

    def close(self):
        with self._lock:
            self.end(signal.SIGKILL)
        for proxy in self.proxies.values():
            proxy.close()
