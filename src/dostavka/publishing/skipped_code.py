"""Tells whether code that a bulk operation skips, such as a `save` override, would have recorded a message.

Running the code to find out would repeat its other effects, and refusing every override would stop bulk
operations on classes that only fill in a slug. So this reads the names that the compiled code uses.
"""

import contextlib
import functools
import inspect
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def calls_record(code: object, entity_class: type) -> bool:
    """Whether a function uses the name `record`, itself or through the application's functions that it names."""
    return any(_calls_record(function, entity_class) for function in _functions_in(code))


@functools.cache
def _calls_record(start: FunctionType, entity_class: type) -> bool:
    pending = [start]
    seen = set(pending)
    while pending:
        current = pending.pop()
        # A decorator's wrapper has the function that it wraps in its closure.
        named = list(_closure_of(current))
        if _is_applications(current, entity_class):
            names = set(_names_in(current.__code__))
            if "record" in names:
                return True
            named += [current.__globals__[name] for name in names if name in current.__globals__]
            owners = [entity_class, *(one for one in named if issubclass(type(one), ModuleType | type))]
            named += [inspect.getattr_static(owner, name, None) for owner in owners for name in names]
        found = {function for value in named for function in _functions_in(value)}
        pending += found - seen
        seen |= found
    return False


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """The value if it is a plain function, or the one behind a method or a partial."""
    kind = type(value)  # `isinstance` would make a lazy object load itself
    if kind is FunctionType:
        yield value
    elif kind is functools.partial:
        yield from _functions_in(value.func)
    elif kind in (MethodType, classmethod, staticmethod):
        yield from _functions_in(value.__func__)


def _closure_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function or a comprehension
            yield from _names_in(constant)


def _is_applications(function: FunctionType, entity_class: type) -> bool:
    # Not `__module__`, which a decorator copies from the function that it wraps.
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package == entity_class.__module__.partition(".")[0]:
        return True
    return package != "dostavka" and not function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
