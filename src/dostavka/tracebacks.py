"""Whole tracebacks in the log, for development.

An error's text can quote a message, so the log usually has only the error's class and line.
"""

import logging
import traceback

from dostavka.errors import clean, printable

_LONGEST = 32_000

log = logging.getLogger("dostavka.tracebacks")
log.setLevel(logging.CRITICAL)  # so that turning all logging up does not turn this on


def turn_on() -> None:
    log.setLevel(logging.ERROR)


def show(error: BaseException) -> None:
    """Log an error's text and stack, if that is turned on."""
    if log.isEnabledFor(logging.ERROR):
        text = "".join(traceback.format_exception(error)).rstrip()
        log.error("%s", printable(clean(text, _LONGEST)))
