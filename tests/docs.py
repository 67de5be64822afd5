"""Turns a page of the manual into the files that it shows, so that tests run what users read."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
_FILE = re.compile(r"^```\w*\n# (\S+\.\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Page:
    """Each code block that starts with `# NAME.EXT` goes into that file; blocks of one name are joined."""

    def __init__(self, name, folder, **variables):
        self.folder = folder
        self.env = os.environ | {key: str(value) for key, value in variables.items()}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        self.files = {}
        for file, code in _FILE.findall((DOCS / name).read_text()):
            self.files[file] = self.files.get(file, "") + code + "\n"
        assert self.files, f"{name} shows no file"
        for file, code in self.files.items():
            self.write(file, code)

    def write(self, file, code):
        (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / file).write_text(code)

    def run(self, *command, status=0):
        """Run a command among the files. The result has `stdout` and `stderr`."""
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    @contextlib.contextmanager
    def start(self, *command):
        """Run a command until the block ends, then send it SIGTERM."""
        with subprocess.Popen(command, cwd=self.folder, env=self.env) as process:
            try:
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(60)
                finally:
                    process.kill()
