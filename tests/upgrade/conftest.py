import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.upgrade.release import released_source

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def released():
    """`released(world, action)` runs `app.py` on the released code, which comes from the repository's history."""
    folder = released_source()

    def run_app(world, action):
        arguments = [action, world.url("shop"), world.namespace, *filter(None, [world.broker])]
        done = subprocess.run(
            [sys.executable, HERE / "app.py", *arguments],
            env=os.environ | {"PYTHONPATH": str(folder)},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(str(folder)), "the program did not import the released code"

    return run_app
