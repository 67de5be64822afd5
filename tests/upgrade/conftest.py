import compileall
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers.packages import run

RELEASE = "1c6da1f"  # version 1 of the tables
HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """`released(world, action)` runs `app.py` on the released code, which comes from the repository's history."""
    folder = tmp_path_factory.mktemp("released")
    run("git", "archive", "--output", folder / "src.tar", RELEASE, "src", cwd=HERE.parents[1])
    run("tar", "-xf", "src.tar", cwd=folder)
    compileall.compile_dir(folder / "src", quiet=1)

    def run_app(world, action):
        arguments = [action, world.url("shop"), world.namespace, *filter(None, [world.broker])]
        done = subprocess.run(
            [sys.executable, HERE / "app.py", *arguments],
            env=os.environ | {"PYTHONPATH": str(folder / "src")},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(str(folder)), "the program did not import the released code"

    return run_app
