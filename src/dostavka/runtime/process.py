"""Runs a service as a process of its own."""

import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from dostavka import forks
from dostavka.runtime.runtime import STOP_SECONDS, Runtime

log = logging.getLogger("dostavka")


def run_until_signal(runtimes: Sequence[Runtime]) -> None:
    """Stop cleanly on SIGTERM or SIGINT. After a handler overruns its time limit, start afresh in place."""
    signals: list[int] = []

    def note(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    forks.in_child(partial(_restore, before))
    gc.freeze()  # the modules live for ever, so the collector need not walk them again
    try:
        for runtime in runtimes:
            runtime.start()
        while not signals and not any(runtime.stuck.is_set() for runtime in runtimes):
            time.sleep(0.1)
    finally:
        _stop_together(runtimes)
        _restore(before)
    if not signals:
        log.warning("restarting the process, to end the thread of a handler that overran its time limit")
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _stop_together(runtimes: Sequence[Runtime]) -> None:
    """Within the time that one may take, since that is what a supervisor allows the process."""
    deadline = time.monotonic() + STOP_SECONDS
    for runtime in runtimes:
        if runtime.engine is not None:
            runtime.engine.stop_starting_jobs()
    for runtime in reversed(runtimes):
        runtime.stop(max(0.0, deadline - time.monotonic()))


def _restore(handlers: dict[signal.Signals, Any]) -> None:
    while handlers:
        signal.signal(*handlers.popitem())
