"""Tells which failures have one cause, from their errors and tracebacks."""

import os
import re
from functools import lru_cache

from dostavka.store.records import Reason

_FRAME = re.compile(r'  File "([^"\n]+)", line (\d+), in (.+)')

# The traceback may come from another machine, so libraries are known by the shape of their paths.
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python[\d.]+t?[/\\]|^<")
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

# What differs from message to message in one fault's error: quoted values, and words with a digit.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|(?<![\w-])(?=[\w-]*\d)[\w-]+""")


def raised_at(traceback: str | None) -> str | None:
    """The last line of the application's code in a traceback, as "shop/stock.py:42 in reserve".

    A library raises all its errors of one kind from the same line, which would tell none of them apart.
    Its line is used only if the application is itself installed as a library.
    """
    frames = [frame for frame in _FRAME.findall(traceback or "") if not frame[0].startswith(_OWN_FOLDER)]
    if not frames:
        return None
    own_frames = [frame for frame in frames if not _is_library(frame[0])]
    file, line, function = (own_frames or frames)[-1]
    return f"{file}:{line} in {function}"


@lru_cache(1000)  # a hundred thousand tracebacks name the same few files
def _is_library(file: str) -> bool:
    return _LIBRARY.search(file) is not None


def cause(reason: str, error: str, place: str | None) -> tuple[str, str]:
    """A value that is equal for errors of one type that were raised at one place.

    Some failures have no traceback, such as a crash or a message that cannot be read. Those are
    compared by their text, without the values in it.
    """
    error_type, colon, text = error.partition(":")
    if place is not None:
        # The text of a rejection is the handler's own, and does not begin with a type.
        return "" if reason == Reason.REJECTED else error_type, place
    if colon and " " not in error_type:
        return error_type, _PARTICULARS.sub("*", text)
    return "", _PARTICULARS.sub("*", error)
