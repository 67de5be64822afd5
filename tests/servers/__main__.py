"""`python -m tests.servers -- COMMAND` runs a command with one set of servers for all its processes.

Without a command it prints the variables to export, and serves until it is interrupted.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

from . import chosen

# The slowest to boot comes first.
SERVERS = {
    "DOSTAVKA_TEST_RABBITMQ": "rabbitmq",
    "DOSTAVKA_TEST_POSTGRES": "postgres",
    "DOSTAVKA_TEST_MYSQL": "mysql",
}
MEMORY = "/dev/shm"
ROOM_NEEDED = 4 * 2**30


def keep_temporary_files_in_memory():
    """Tests create and delete thousands of databases. No test needs them to outlive the machine."""
    if "TMPDIR" in os.environ or not os.path.isdir(MEMORY):
        return
    # A container's is often tiny, and may refuse to run the programs that some tests install.
    memory = os.statvfs(MEMORY)
    if memory.f_bavail * memory.f_frsize > ROOM_NEEDED and not memory.f_flag & os.ST_NOEXEC:
        os.environ["TMPDIR"] = tempfile.tempdir = MEMORY


def main(command):
    keep_temporary_files_in_memory()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        servers = {
            variable: chosen(name)() for variable, name in SERVERS.items() if not os.environ.get(variable)
        }
        for server in servers.values():
            stack.callback(server.close)
            server.launch()
        for variable, server in servers.items():
            server.wait_until_ready()
            os.environ[variable] = server.url
        if not command:
            print(*(f"export {variable}='{server.url}'" for variable, server in servers.items()), sep="\n")
            sys.stdout.flush()
            signal.pause()
        # Ctrl-C reaches the command too, and it needs the servers until it has cleaned up.
        signal.signal(signal.SIGINT, lambda *_: None)
        child = stack.enter_context(subprocess.Popen(command))
        stack.callback(child.terminate)
        return child.wait()


if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(main(arguments[1:] if arguments[:1] == ["--"] else arguments))
