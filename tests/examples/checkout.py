"""A clean clone of the working tree, and commands run as a user would run them."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def keep_bytecode(monkeypatch):
    """Have commands in a new environment compile each library once, whatever the developer's shell says."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def clone(folder):
    """Through a repository of its own, so that it has uncommitted work too, and nothing that git ignores."""
    origin = folder / "origin"
    shutil.copytree(ROOT, origin, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", origin)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=origin)
    run("git", "clone", origin, folder / "clone")
    return folder / "clone"
