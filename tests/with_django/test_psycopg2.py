"""Django chooses its PostgreSQL driver once for a process, so psycopg2's turn comes in a second one."""

import os
import subprocess
import sys

import pytest

QUICK = ["tests/conformance/test_commands.py", "tests/with_django/test_handlers.py"]
WHOLE = ["tests/conformance", "tests/isolation", "tests/with_django", "tests/testing_kit"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "paths", [QUICK, pytest.param(WHOLE, marks=pytest.mark.chaos)], ids=["quick", "whole"]
)
def test_django_on_psycopg2(paths, pytestconfig):
    chosen = "django_postgresql or (with_django and postgresql)"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "", "-k", chosen, *paths],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"DOSTAVKA_TEST_DJANGO_PSYCOPG2": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
