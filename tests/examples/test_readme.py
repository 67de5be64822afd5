"""The README's file runs for someone who has only installed the package."""

import os
import re
import sys

import pytest

from tests.examples.checkout import ROOT, clone, keep_bytecode, run


def first_file():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def test_the_quickstart_is_the_readmes_file():
    assert (ROOT / "examples/quickstart.py").read_text() == first_file()


@pytest.mark.timeout(600)
def test_it_runs_outside_the_checkout_from_a_git_url(tmp_path, monkeypatch):
    keep_bytecode(monkeypatch)
    checkout, python = clone(tmp_path), tmp_path / "venv/bin/python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    run(*install, "-c", checkout / "constraints.txt", f"git+{checkout.as_uri()}", env=environment)
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "quickstart.py").write_text(first_file())

    for order in (1, 2):
        assert run(python, "quickstart.py", cwd=folder, env=environment) == f"Order {order} is packed.\n"
    assert "setup" in run(python.with_name("dostavka"), "--help", cwd=folder, env=environment)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    assert (site / "dostavka/py.typed").exists()
    for optional in ("pika", "psycopg", "rich"):
        assert not (site / optional).exists()
