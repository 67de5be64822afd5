"""What every command needs: finding the application, and printing safely."""

import importlib
import json
import os
import sys
from typing import Any

import click
from pydantic_core import to_jsonable_python

from dostavka import tracebacks
from dostavka.errors import ConfigurationError, DostavkaError, printable, summary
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
    service = load(app)
    if not isinstance(service, Service):
        raise ConfigurationError(f"{app} is a {type(service).__name__}; name a dostavka.Service")
    return service


def say(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def emit_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=to_jsonable_python))
