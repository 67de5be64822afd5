"""Waiting on a condition, which tests do in place of sleeping."""

import time


def until(condition, timeout=30, message=None):
    """Return the first truthy `condition()`. `message` may be a function, called only on failure."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() >= deadline:
            detail = message() if callable(message) else message
            raise AssertionError(f"Gave up after {timeout} s: {detail or f'still {value!r}'}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
