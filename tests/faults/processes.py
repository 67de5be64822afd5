"""Real `dostavka` processes, running `tests.faults.app`."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

from tests.waiting import until

APP = "tests.faults.app:service"
ROOT = Path(__file__).resolve().parents[2]


class App:
    def __init__(self, world, name, folder, settings):
        self._world = world
        self._folder = folder
        service = {"database": world.url(name), "broker": world.broker, "namespace": world.namespace}
        self._settings = settings | {"name": name, "service": service | settings.get("service", {})}

    def python(self, *arguments, **settings):
        environment = os.environ | {"FAULT_APP": json.dumps(self._settings | settings)}
        child = Child(arguments, environment, self._folder / f"{secrets.token_hex(4)}.log")
        self._world.cleanup.callback(child.kill)
        return child

    def run(self, **settings):
        return self.python("-m", "dostavka", "run", APP, **settings)

    def command(self, words, *arguments):
        """Run a command such as "dead list" to its end."""
        child = self.python("-m", "dostavka", *words.split(), APP, *arguments)
        child.wait(90)
        return child

    def report(self, words, *arguments):
        child = self.command(words, *arguments, "--json")
        assert child.returncode == 0, child.output
        return json.loads(child.output)


class Child(subprocess.Popen):
    def __init__(self, arguments, environment, log):
        self._log = log
        with log.open("wb") as file:
            super().__init__(
                [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        until(lambda: self.output.count(text) >= times, 90, lambda: self.output)

    def wait_killed(self):
        until(lambda: self.poll() is not None, 90, lambda: self.output)
        assert self.returncode == -signal.SIGKILL, self.output

    def wait_frozen(self):
        until(lambda: os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG), 90, lambda: self.output)

    @contextlib.contextmanager
    def awaited(self):
        """If what the block waits for does not come, show where this process's threads are."""
        try:
            yield
        except AssertionError as error:
            self.send_signal(signal.SIGUSR1)
            with contextlib.suppress(AssertionError):  # a stopped process says nothing
                until(lambda: "run_until_signal" in self.output, 5)
            error.add_note(self.output)
            raise

    def stop(self):
        """SIGTERM, which must end it cleanly."""
        self.terminate()
        assert self.wait(60) == 0, self.output

    def kill(self):
        super().kill()
        self.wait()
