"""Servers from other releases of Debian, unpacked once into a cache folder. Nothing is installed."""

import shutil
import sys
import tempfile
from pathlib import Path

from .packages import as_root, only_one, run


def unpacked(root, suite, packages, finish=lambda root: None):
    """Return `root`, which holds the packages and all that they depend on. `finish` completes a new one."""
    with only_one(root.name):
        if not root.exists():
            print(f"The tests need {packages[0]} from {suite}: unpacking it in {root}.", file=sys.stderr)
            root.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root.parent) as name:
                draft = Path(name) / "root"
                draft.mkdir()
                for archive in download(suite, packages, Path(name)):
                    run("dpkg-deb", "--extract", archive, draft)
                finish(draft)
                shutil.move(draft, root)
    return root


def download(suite, packages, folder):
    """With apt's lists and cache in `folder`, so that the system's own are not touched."""
    for part in ("lists/partial", "cache/archives/partial"):
        (folder / part).mkdir(parents=True)
    (folder / "status").touch()
    (folder / "sources.list").write_text(f"deb {mirror()} {suite} main\n")
    settings = {
        "Dir::Etc::sourcelist": folder / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::State::lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder / "cache",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "-y", "--download-only", "--no-install-recommends", *packages)
    return list(folder.glob("cache/archives/*.deb"))


def mirror():
    def configured():
        return run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()

    if not configured():
        run(*as_root(), "apt-get", "-qq", "update")
    if mirrors := configured():
        return mirrors[0]
    raise RuntimeError("This server comes from apt's Debian mirror, and there is none. Run this on Debian.")


def loader(root):
    """The words that start a program with the libraries of `root`, whose C library may be newer than ours."""
    folders = [*root.glob("usr/lib/*-linux-gnu"), *root.glob("lib/*-linux-gnu")]
    program = next(found for folder in folders for found in folder.glob("ld-linux-*"))
    return [program, "--library-path", ":".join(map(str, folders))]
