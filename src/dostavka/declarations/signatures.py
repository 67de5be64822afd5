"""What kind of function a user has handed over, and whether the library can call it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_args, get_origin

from dostavka.errors import ConfigurationError


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", function))


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling it gives something to await, or to use in `async with` or `async for`.

    It looks through partials, objects with a `__call__`, and decorators that use `functools.wraps`.
    """
    return any(
        inspect.iscoroutinefunction(one) or inspect.isasyncgenfunction(one) for one in _layers(function)
    )


def _layers(function: Any) -> Iterator[Any]:
    """A callable and all that it wraps, outermost first."""
    while True:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            yield type(function).__call__
            return


def require_manager_factory(function: Callable[..., Any]) -> None:
    """Refuse a generator function, whose body nothing would run."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        decorator = "asynccontextmanager" if is_async(function) else "contextmanager"
        raise ConfigurationError(
            f"{name_of(function)} yields; put @contextlib.{decorator} directly above its def"
        )


def require_arguments(function: Callable[..., Any], *names: str) -> None:
    """Refuse a function that cannot be called with just these arguments, or that expects more to be filled in."""
    if not callable(function):
        raise ConfigurationError(f"expected a function, not {type(function).__name__}")
    try:
        signature = _signature_of(function)
    except ValueError:  # a function written in C need not have one
        return
    example = f"as in def {getattr(function, '__name__', 'handle').replace('<lambda>', 'handle')}({', '.join(names)})"
    for parameter in signature.parameters.values():
        if marker := _injection_marker(function, parameter):
            raise ConfigurationError(
                f"{name_of(function)} asks for {parameter.name} through {marker}, which only its own framework"
                f" fills in; remove that, {example}, and get the value from the context or a middleware"
            )
    try:
        signature.bind(*names)
    except TypeError as error:
        count = ("no arguments", "one argument", "two arguments")[len(names)]
        raise ConfigurationError(f"{name_of(function)} must take {count}, {example}: {error}") from None


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except Exception:  # an annotation names something that is imported only for type checkers
        return inspect.signature(function)


def _injection_marker(function: Callable[..., Any], parameter: inspect.Parameter) -> str | None:
    """The name of a default or annotation such as `Depends(...)`. The function would get the marker itself."""
    candidates = [parameter.default]
    if get_origin(parameter.annotation) is Annotated:
        candidates += get_args(parameter.annotation)[1:]
    # FastAPI fills in parameters only for its routes. Other injectors work through a decorator.
    is_decorated = hasattr(function, "__wrapped__")
    for kind in map(type, candidates):
        if kind.__module__ == "fastapi.params":
            return f"FastAPI's {kind.__name__}"
        if kind.__name__ in ("Depends", "Dependant", "Dependency", "Provide") and not is_decorated:
            return kind.__name__
    return None
