"""The three services as child processes, each with a log file."""

import socket
import subprocess
import sys
from pathlib import Path


class Processes:
    def __init__(self, logs: Path, environment: dict[str, str] | None = None) -> None:
        self.logs = logs
        self.environment = environment
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.url = ""

    def start(self, name: str) -> int:
        if name == "editorial":
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            self.url = f"http://127.0.0.1:{port}"
            command = ["uvicorn", f"{__package__}.editorial:app", "--host=127.0.0.1", f"--port={port}"]
        else:
            command = ["dostavka", "run", f"{__package__}.{name}:service"]
        with (self.logs / f"{name}.log").open("a") as log:
            self.running[name] = subprocess.Popen(
                [sys.executable, "-m", *command], stdout=log, stderr=log, env=self.environment
            )
        return self.running[name].pid

    def kill(self, name: str) -> int:
        """SIGKILL: the process gets no chance to tidy up."""
        process = self.running.pop(name)
        process.kill()
        process.wait()
        return process.pid

    def stop(self) -> None:
        for process in self.running.values():
            process.terminate()
        while self.running:
            self.running.popitem()[1].wait()
