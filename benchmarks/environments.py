"""The rivals' own environments. `pins/NAME.txt` lists every package of one."""

import subprocess
import sys
from pathlib import Path

from .processes import CACHE, ROOT, RunFailed

PINS = ROOT / "benchmarks" / "pins"


def pinned(name: str) -> dict[str, str]:
    """Return the version of each package in an environment."""
    return dict(line.split("==") for line in (PINS / f"{name}.txt").read_text().split())


def python_of(name: str) -> Path:
    """Build an environment, unless it already has these pins and the same Python as ours."""
    folder, wanted = CACHE / name, PINS / f"{name}.txt"
    python, installed = folder / "bin" / "python", folder / "pins.txt"
    # Builds of one Python version differ in speed by a fifth.
    contents = f"{sys.version}\n{wanted.read_text()}"
    if not (python.exists() and installed.exists() and installed.read_text() == contents):
        print(f"Building an environment for {name}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "venv", "--clear", folder],
            [python, "-m", "pip", "install", "--quiet", "--requirement", wanted],
        ):
            step = subprocess.run(command, capture_output=True, text=True)
            if step.returncode:
                raise RunFailed(f"cannot build the environment for {name}\n{step.stderr[-1000:]}")
        installed.write_text(contents)
    return python
