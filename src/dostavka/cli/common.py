"""What every command needs: finding the application, and printing safely."""

import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import click
from pydantic_core import to_jsonable_python

from dostavka import tracebacks
from dostavka.declarations.signatures import is_async, require_arguments
from dostavka.errors import ConfigurationError, DostavkaError, origin, printable, summary
from dostavka.service import Service

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def load(reference: str, example: str = "shop.app:service") -> Any:
    """The object that `module:attribute` names, found from the current directory."""
    module, _, path = reference.partition(":")
    if not module or not path or module.startswith("."):
        raise ConfigurationError(f"{reference!r} must be module:attribute, as in {example}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module.removesuffix(".py").replace("/", "."))
    except DostavkaError:
        raise
    except Exception as error:
        tracebacks.show(error)
        raise ConfigurationError(
            f"cannot import {module}: {summary(error)}; run from the folder where `python -c 'import {module}'` works"
        ) from error
    for name in path.split("."):
        if not hasattr(found, name):
            services = [key for key, value in vars(found).items() if isinstance(value, Service)]
            hint = f"did you mean {module}:{services[0]}?" if services else "check the name after the colon"
            raise ConfigurationError(f"{module} has no attribute {path}; {hint}")
        found = getattr(found, name)
    return found


def load_service(app: str) -> Service:
    """The service that `module:attribute` names, or that it returns if it is a factory."""
    found = load(app.removesuffix("()"))
    if inspect.isroutine(inspect.unwrap(found)) or isinstance(found, functools.partial):
        found, verb = _call_factory(app, found), "returns"
    else:
        verb = "is"
    if not isinstance(found, Service):
        raise ConfigurationError(
            f"{app} {verb} a {type(found).__name__}; name a dostavka.Service, or a function that returns one"
        )
    return found


def _call_factory(app: str, factory: Callable[..., object]) -> object:
    require_arguments(factory)
    if is_async(factory):
        raise ConfigurationError(f"{app} is async; declare it with plain def, and await things in on_startup")
    try:
        return factory()
    except DostavkaError:
        raise
    except Exception as error:
        tracebacks.show(error)
        raise ConfigurationError(f"{app} raised {summary(error)} ({origin(error)})") from error


def say(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def emit_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=to_jsonable_python))
