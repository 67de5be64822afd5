"""The released code, from the repository's history, for the upgrade tests and the benchmarks."""

import atexit
import compileall
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.servers.packages import run

RELEASE = "1c6da1f"  # version 0.1.0, with version 1 of the tables


@cache
def released_source():
    """The folder to put on PYTHONPATH. It is unpacked once, and removed when this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="dostavka-released-"))
    atexit.register(shutil.rmtree, folder)
    run("git", "archive", "--output", folder / "src.tar", RELEASE, "src", cwd=Path(__file__).parents[2])
    run("tar", "-xf", "src.tar", cwd=folder)
    compileall.compile_dir(folder / "src", quiet=1)
    return folder / "src"
