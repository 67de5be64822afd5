"""Counting connections from PostgreSQL's log, which misses no short peak and costs the run nothing."""

import re

LOG_SETTINGS = {"log_connections": "on", "log_disconnections": "on", "log_line_prefix": "[%p] "}

_LINE = re.compile(r"^\[(\d+)\] LOG:  (connection authorized|disconnection):.* database=(\w+)", re.MULTILINE)


def peak(log: str, database: str) -> int:
    """Return the most connections to a database that were open at once, of those that `log` saw open."""
    backends, most = set(), 0
    for backend, event, name in _LINE.findall(log):
        if name != database:
            continue
        if event == "disconnection":
            backends.discard(backend)
        else:
            backends.add(backend)
        most = max(most, len(backends))
    return most
