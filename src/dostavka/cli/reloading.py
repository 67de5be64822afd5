"""`dostavka run --reload`: runs the same command in a child process, and restarts that when code changes."""

import logging
import os
import shlex
import sys

from dostavka.errors import printable, require

log = logging.getLogger("dostavka")

_SECONDS_TO_STOP = 5
"""For running handlers to finish. A process that is killed loses nothing either."""


def run_and_reload() -> None:
    """Return on Ctrl-C or SIGTERM. A child that fails, as on a syntax error, starts again at the next change."""
    watchfiles = require("watchfiles", "reload")
    arguments = ["--tracebacks" if word == "--reload" else word for word in sys.orig_argv[1:]]
    log.info("watching the Python files under %s", printable(os.getcwd()))
    watchfiles.run_process(
        os.getcwd(),
        target=shlex.join([sys.executable, *arguments]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        callback=_say_what_changed,
        sigint_timeout=_SECONDS_TO_STOP,
    )


def _say_what_changed(changes: set[tuple[object, str]]) -> None:
    names = sorted({os.path.relpath(path) for _, path in changes})
    log.info("restarting, because %s changed", printable(", ".join(names)))
