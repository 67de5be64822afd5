"""What every throw-away server has: a folder, a loopback port and a process."""

import atexit
import contextlib
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.waiting import until

from .packages import ensure, run

USER = "dostavka"
PASSWORD = "never-print-7f3k9q"  # In every URL, so that a test can look for it in any output.

_ports_taken = set()


def free_port():
    """Pick below the range of outgoing connections, which could take the port while its server is down."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _ports_taken:
                _ports_taken.add(port)
                return port


def with_descendants(pid):
    table = run(ensure("procps"), "-A", "-o", "pid=", "-o", "ppid=")
    parents = dict(map(int, line.split()) for line in table.splitlines())
    family = [pid]
    for member in family:
        family.extend(child for child, parent in parents.items() if parent == member)
    return family


class Disposable:
    """A `with` block calls `start`, then `close`, even if starting fails."""

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()


class Server(Disposable):
    """After `stop` or `crash`, `start` brings back the same port and data. `close` deletes the data."""

    stop_signal = signal.SIGTERM
    refuses_root = False

    def __init__(self):
        self.port = free_port()
        self.folder = None
        self.process = None

    def prepare(self):
        """Fill the new folder, before the first start."""

    def command(self):
        raise NotImplementedError

    def environment(self):
        return {}

    def probe(self):
        """Raise unless the server is ready for clients."""
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return (self.folder / "output.log").read_text(errors="replace")

    def start(self):
        self.launch()
        self.wait_until_ready()
        return self

    def launch(self):
        """Start without waiting, so that several servers can boot side by side."""
        if self.running:
            return
        if self.folder is None:
            self.folder = Path(tempfile.mkdtemp(prefix=f"dostavka-{type(self).__name__.lower()}-"))
            atexit.register(self.close)
            if account := self._account():
                os.chown(self.folder, account["user"], account["group"])
            self.prepare()
        with open(self.folder / "output.log", "ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._process_options(),
            )

    def wait_until_ready(self):
        last_error = None

        def failure():
            return f"{type(self).__name__} did not start ({last_error!r}):\n{self.log[-3000:]}"

        def ready():
            nonlocal last_error
            if not self.running:
                raise RuntimeError(failure())
            try:
                self.probe()
            except Exception as error:
                last_error = error
                return False
            return True

        until(ready, timeout=150, message=failure)

    def stop(self):
        if self.running:
            self.process.send_signal(self.stop_signal)
            try:
                self.process.wait(60)
            except subprocess.TimeoutExpired:
                self.crash()

    def crash(self):
        """SIGKILL the server and its children, which may have left its process group."""
        if self.running:
            self.process.send_signal(signal.SIGSTOP)  # No new children while they are being listed.
            for pid in with_descendants(self.process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()
            until(self._port_is_closed, message=f"port {self.port} is still open")

    def close(self):
        self.crash()
        if self.folder is not None:
            atexit.unregister(self.close)
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None

    def run(self, *command):
        """Run one of the server's tools with its account, folder and environment."""
        return run(*command, **self._process_options())

    def write(self, name, text):
        path = self.folder / name
        path.write_text(text)
        owner = self.folder.stat()
        os.chown(path, owner.st_uid, owner.st_gid)
        return path

    def _port_is_closed(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0

    def _process_options(self):
        return {"cwd": self.folder, "env": os.environ | self.environment(), **self._account()}

    def _account(self):
        if not (self.refuses_root and os.geteuid() == 0):
            return {}
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
