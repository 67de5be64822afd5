"""Both type checkers report an application's mistakes, and nothing in its correct code."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import dostavka

APPLICATION = Path(__file__).parent / "typed" / "application.py"
SOURCES = Path(dostavka.__file__).parents[1]
WRONG = {
    number for number, line in enumerate(APPLICATION.read_text().splitlines(), 1) if line.endswith("# wrong")
}


def check(*command, **variables):
    done = subprocess.run(
        [sys.executable, "-m", *command], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def test_mypy(request):
    cache = request.config.rootpath / ".mypy_cache"  # `make lint` has filled it
    output = check("mypy", "--strict", "--cache-dir", cache, APPLICATION, MYPYPATH=str(SOURCES))
    assert {int(line) for line in re.findall(r"application\.py:(\d+): error", output)} == WRONG, output


def test_pyright(tmp_path):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(SOURCES)]}))
    # With --outputjson and this variable, its launcher does not look for a newer release.
    output = check(
        *("pyright", "--outputjson", "--project", tmp_path, "--pythonpath", sys.executable, APPLICATION),
        PYRIGHT_PYTHON_IGNORE_WARNINGS="1",
    )
    found = json.loads(output)["generalDiagnostics"]
    assert {one["range"]["start"]["line"] + 1 for one in found} == WRONG, "\n".join(
        f"{one['range']['start']['line'] + 1}: {one['message']}" for one in found
    )
