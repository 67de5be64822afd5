"""Runs a service as a process of its own."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from dostavka import forks
from dostavka.runtime.runtime import Runtime

log = logging.getLogger("dostavka")


def run_until_signal(runtime: Runtime, started: Callable[[Runtime], object] = id) -> None:
    """Stop cleanly on SIGTERM or SIGINT. After a handler overruns its time limit, start afresh in place."""
    signals: list[int] = []

    def note(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    forks.in_child(partial(_restore, before))
    gc.freeze()  # the modules live for ever, so the collector need not walk them again
    try:
        with runtime.start():
            started(runtime)
            while not signals and not runtime.stuck.wait(0.2):
                pass
    finally:
        _restore(before)
    if not signals:
        log.warning("restarting the process, to end the thread of a handler that overran its time limit")
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _restore(handlers: dict[signal.Signals, Any]) -> None:
    while handlers:
        signal.signal(*handlers.popitem())
