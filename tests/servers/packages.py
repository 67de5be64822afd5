"""Finding the programs that tests need, and installing them on Debian and Ubuntu."""

import contextlib
import fcntl
import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

# A package's main program and where to look besides PATH. Other packages are named after their program.
PROGRAMS = {
    "postgresql": ("postgres", ["/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin"]),
    # The script on Debian's PATH is a wrapper that switches to the system's broker account.
    "rabbitmq-server": ("rabbitmq-server", ["/usr/lib/rabbitmq/bin"]),
    "mariadb-server": ("mariadbd", []),
    "procps": ("ps", []),
}
POLICY = "/usr/sbin/policy-rc.d"


def ensure(package):
    """Return the path of a Debian package's main program, installing the package if it is missing."""
    if not find(package):
        with only_one("install"):
            if not find(package):
                install(package)
    if program := find(package):
        return program
    raise RuntimeError(f"{package} was installed, but its program is not on PATH.")


def find(package):
    program, patterns = PROGRAMS.get(package, (package, []))
    folders = [folder for pattern in patterns for folder in sorted(glob.glob(pattern), reverse=True)]
    found = shutil.which(program, path=os.pathsep.join([*folders, *os.get_exec_path(), "/usr/sbin"]))
    return found and Path(found)


def install(package):
    if not shutil.which("apt-get"):
        raise RuntimeError(f"The tests need {package}. Install it and put its programs on PATH.")
    print(f"The tests need {package}: installing it with apt-get.", file=sys.stderr, flush=True)
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    run(*as_root(), *apt, "update")
    with services_kept_stopped():
        run(*as_root(), *apt, "install", "-y", "--no-install-recommends", package)
    if Path("/run/systemd/system").exists() and Path(f"/lib/systemd/system/{package}.service").exists():
        run(*as_root(), "systemctl", "disable", "--now", package)


@contextlib.contextmanager
def services_kept_stopped():
    """Debian starts a service on installation unless policy-rc.d answers 101. An existing policy stays."""
    if os.path.lexists(POLICY):
        yield
        return
    run(*as_root(), "install", "-m", "755", "/dev/stdin", POLICY, input="#!/bin/sh\nexit 101\n")
    try:
        yield
    finally:
        run(*as_root(), "rm", POLICY)


def as_root():
    return [] if os.geteuid() == 0 else ["sudo"]


def cache_folder():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dostavka-tests"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def only_one(name):
    """Keep parallel test processes from doing the same installation at once."""
    with open(cache_folder() / f"{name}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def run(*command, **options):
    """Return a command's output, or raise with everything it printed."""
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout
